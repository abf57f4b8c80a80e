"""Renders a transcript with the model's chat template, including a last turn that is still open."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from forkwright.protocol.errors import InputError
from forkwright.runtime.text.dialect import Message, ToolDialect
from forkwright.runtime.text.markup import Markup
from forkwright.runtime.text.transcript import CUT, Text, Transcript, Turn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._keeps_system, self._reply_space = True, ""
        with suppress(InputError):
            self._probe()
        self.dialect = ToolDialect.probe(self._apply)

    def render(self, transcript: Transcript, markup: Markup) -> str:
        options = self.dialect.options(transcript.tools, markup)
        if transcript.enable_thinking is not None:
            options["enable_thinking"] = transcript.enable_thinking

        def closed(turns: Sequence[Turn], **more: Any) -> str:
            messages = self.dialect.messages([turn for turn in turns if turn.role], transcript.tools, markup)
            return markup.restore_marks(self._apply(messages, **options, **more))

        turns = transcript.turns
        if not transcript.open_role:
            rendered = closed(turns)
        elif transcript.open_role == "assistant" and any(turn.role for turn in turns[:-1]):
            pieces = turns[-1].pieces
            is_word = pieces and isinstance(pieces[0], Text) and not pieces[0].text[0].isspace()
            rendered = closed(turns[:-1], add_generation_prompt=True) + (self._reply_space if is_word else "")
            rendered += markup.write(pieces)
        else:
            rendered = closed(transcript.cut_open_turn().turns).partition(CUT)[0]
            rendered += markup.write(turns[-1].pieces)
        for index in reversed([index for index, turn in enumerate(turns) if not turn.role]):
            rendered = _inserted(markup.write(turns[index].pieces), closed(turns[:index]), rendered)
        return rendered

    def _probe(self) -> None:
        """Detect whether the template drops system turns, and whether its generation prompt lacks a space."""
        question = [{"role": "user", "content": "Hello"}]
        self._keeps_system = "Probe" in self._apply([{"role": "system", "content": "Probe"}, *question])
        answered = self._apply([*question, {"role": "assistant", "content": "Probe"}])
        if answered.startswith(self._apply(question, add_generation_prompt=True) + " Probe"):
            self._reply_space = " "

    def _apply(self, messages: list[Message], **options: Any) -> str:
        if not messages:
            return ""
        if not self._tokenizer.chat_template:
            raise InputError("This model has no chat template: give it plain text, without roles")
        for variant in self._message_variants(messages):
            try:
                return str(self._tokenizer.apply_chat_template(variant, tokenize=False, **options))
            except (TemplateError, TypeError) as error:
                reason = f"The model's chat template refuses these messages: {error}"
        raise InputError(reason)

    def _message_variants(self, messages: list[Message]) -> Iterator[list[Message]]:
        """Versions of the messages to try in order, for templates that restrict roles.

        Many require alternating roles, or allow a system turn only first, or not at all.
        """
        if self._keeps_system:
            yield messages
            yield _merged(messages[:1] + _without_system_role(messages[1:]))
        yield _merged(_without_system_role(messages))


def _inserted(text: str, before: str, rendered: str) -> str:
    if not rendered.startswith(before):
        raise InputError("This model's chat template has no place for text between two turns")
    return before + text + rendered[len(before) :]


def _without_system_role(messages: list[Message]) -> list[Message]:
    return [message | {"role": "user"} if message["role"] == "system" else message for message in messages]


def _merged(messages: list[Message]) -> list[Message]:
    """Merge consecutive messages of the same role into one, separated by blank lines."""
    merged = messages[:1]
    for message in messages[1:]:
        last = merged[-1]
        if last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            merged[-1] = last | message | {"content": f"{last['content']}\n\n{message['content']}"}
        else:
            merged.append(message)
    return merged
