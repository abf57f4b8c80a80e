"""The interface of a format. The prompt, the masks and the parser all follow from it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic_core

from forkwright.grammar.calls import CallLayout, CallSyntax
from forkwright.protocol.tools import ToolCall
from forkwright.runtime.text.messages import Message
from forkwright.runtime.text.reasoning import ReasoningFormat


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """A block of calls is `opening`, text in the syntax of `calls`, then `closing`."""

    signature: str
    """Text that shows this format in a template's rendering of the call `probe(x="probe_argument")`."""
    opening: str = ""
    calls: CallLayout | CallSyntax
    """If its `most` is set, one block holds all calls. Otherwise each call is a block."""
    closing: str = ""
    trigger: str = ""
    """A regex for the start of a call in free text, if that is not just `opening`.

    Without an opening, it counts only at the start of a reply.
    """
    is_parallel: bool = True
    turn_ends: tuple[str, ...] = ()
    """Tokens that end a turn of calls, even if the model's configuration does not list them."""
    starts_with_newline: bool = False
    reasoning: ReasoningFormat | None = None
    """None if the template's or the vocabulary's tags delimit it."""
    id_length: int | None = None
    """The length of call ids, if the template rejects any other."""
    arrange: Callable[[list[Message]], list[Message]] = list
    """Rewrites messages that the template would render wrongly."""

    def arguments_of(self, call: ToolCall) -> Any:
        """What to give the template. One that writes arguments one by one fails on anything but an object."""
        arguments, syntax = parsed_arguments(call), self.calls
        takes_text = isinstance(syntax, CallLayout) or not (syntax.keywords or syntax.notation.raw_quote)
        return arguments if takes_text or isinstance(arguments, dict) else _partial_object(call.arguments)

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Write calls for a template that drops them. Their arguments may have been cut off."""
        layout = self.calls
        assert isinstance(layout, CallLayout)
        names = (json.dumps(call.name, ensure_ascii=False) for call in calls)
        objects = [
            f'{{"name": {name}, "{layout.arguments_key}": {call.arguments or "{}"}}}'
            for name, call in zip(names, calls, strict=True)
        ]
        bodies = [f"[{', '.join(objects)}]"] if layout.most else objects
        return "\n".join(self.opening + layout.before + body + layout.after + self.closing for body in bodies)


def parsed_arguments(call: ToolCall) -> Any:
    """The arguments as data, or as text if they were cut off."""
    try:
        return json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        return call.arguments


def _partial_object(text: str) -> dict[str, Any]:
    """The members of an object that was cut off. Any other text has none."""
    try:
        value = pydantic_core.from_json(text.encode(errors="replace"), allow_partial="trailing-strings")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
