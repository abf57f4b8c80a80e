"""A model's chat template, and the turns that are still open, which templates know nothing of."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from forkwright.protocol.errors import InputError
from forkwright.runtime.text.dialect import Dialect, Message
from forkwright.runtime.text.markup import Markup
from forkwright.runtime.text.transcript import CUT, Transcript, Turn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self.dialect = Dialect.probe(self._apply)

    def render(self, transcript: Transcript, markup: Markup) -> str:
        options = self.dialect.options(transcript.tools, markup)
        if transcript.reasons is not None:
            options["enable_thinking"] = transcript.reasons

        def closed(turns: Sequence[Turn], **more: Any) -> str:
            messages = self.dialect.messages([turn for turn in turns if turn.role], transcript.tools, markup)
            return markup.restored(self._apply(messages, **options, **more))

        turns = transcript.turns
        if not transcript.open_role:
            rendered = closed(turns)
        elif transcript.open_role == "assistant" and any(turn.role for turn in turns[:-1]):
            rendered = closed(turns[:-1], add_generation_prompt=True) + markup.write(turns[-1].pieces)
        else:
            rendered = closed(transcript.cut_open_turn().turns).partition(CUT)[0]
            rendered += markup.write(turns[-1].pieces)
        for index in reversed([index for index, turn in enumerate(turns) if not turn.role]):
            rendered = _inserted(markup.write(turns[index].pieces), closed(turns[:index]), rendered)
        return rendered

    def _apply(self, messages: list[Message], **options: Any) -> str:
        if not messages:
            return ""
        if not self._tokenizer.chat_template:
            raise InputError("This model has no chat template: give it plain text, without roles")
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (TemplateError, TypeError) as error:
            if messages[0]["role"] == "system":
                return self._apply(_without_system_role(messages), **options)
            raise InputError(f"The model's chat template refuses these messages: {error}") from None


def _inserted(text: str, before: str, rendered: str) -> str:
    if not rendered.startswith(before):
        raise InputError("This model's chat template has no place for text between two turns")
    return before + text + rendered[len(before) :]


def _without_system_role(messages: list[Message]) -> list[Message]:
    """For templates that have no system role: its text opens the first user turn."""
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [system | {"role": "user"}, *rest]
