"""Checks a request's arguments to the chat template, and derives those that control reasoning."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from forkwright.hub.tokenizer_data import TokenizerData
from forkwright.protocol.errors import InputError
from forkwright.protocol.transcript import Transcript
from forkwright.runtime.text.jinja import sandbox
from forkwright.runtime.text.markup import Markup
from forkwright.runtime.text.reasoning import ReasoningFormat

MAX_VALUES = 1024
MAX_CHARACTERS = 16_384
MAX_DEPTH = 8

_ALWAYS_RESERVED = {"self", "messages", "conversations"}
_USUAL_EFFORT = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}
"""For each reasoning effort, the nearest of the three that most templates know."""


class TemplateArguments:
    def __init__(
        self, tokenizer: TokenizerData, reasoning: ReasoningFormat | None, render: Callable[..., str]
    ) -> None:
        self._reserved = {*tokenizer.reserved_names, *sandbox().globals, *_ALWAYS_RESERVED}
        self._switches = ("enable_thinking", "thinking") if reasoning else ("enable_thinking",)
        self._efforts = _accepted_efforts(str(tokenizer.chat_template), render)

    def of(self, transcript: Transcript, markup: Markup) -> dict[str, Any]:
        given = transcript.template_arguments
        if reserved := self._reserved.intersection(given):
            raise InputError(f"The chat template's argument {min(reserved)!r} cannot be set by a request")
        derived: dict[str, Any] = {}
        if transcript.enable_thinking is not None:
            derived |= dict.fromkeys(self._switches, transcript.enable_thinking)
        if transcript.reasoning_effort in self._efforts:
            derived["reasoning_effort"] = self._efforts[transcript.reasoning_effort]
        return derived | dict(markup.escape(given))


def check_size(arguments: dict[str, Any]) -> None:
    values = list(islice(_values(arguments, 0), MAX_VALUES + 1))
    if len(values) > MAX_VALUES:
        raise InputError(f"The chat template's arguments have more than {MAX_VALUES} names and values")
    if sum(len(str(value)) for value in values if not isinstance(value, dict | list)) > MAX_CHARACTERS:
        raise InputError(f"The chat template's arguments have more than {MAX_CHARACTERS} characters")


def _values(container: dict[str, Any] | list[Any], depth: int) -> Iterator[object]:
    """Every key and value, nested ones too."""
    if depth > MAX_DEPTH:
        raise InputError(f"The chat template's arguments are nested more than {MAX_DEPTH} deep")
    if isinstance(container, dict):
        yield from container
    for value in container.values() if isinstance(container, dict) else container:
        yield value
        if isinstance(value, dict | list):
            yield from _values(value, depth + 1)


def _accepted_efforts(source: str, render: Callable[..., str]) -> dict[str, str]:
    """What to call each effort: its own name if the template has it, else the usual one, unless refused."""
    accepted = {}
    for effort, usual in _USUAL_EFFORT.items() if "reasoning_effort" in source else ():
        name = effort if f"'{effort}'" in source or f'"{effort}"' in source else usual
        with suppress(InputError):
            render([{"role": "user", "content": "Hello"}], add_generation_prompt=True, reasoning_effort=name)
            accepted[effort] = name
    return accepted
