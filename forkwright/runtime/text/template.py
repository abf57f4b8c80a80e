"""A model's chat template, and the turns that are still open, which templates know nothing of."""

from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from forkwright.protocol.errors import InputError
from forkwright.runtime.text.markup import CUT, Markup
from forkwright.runtime.text.transcript import Transcript

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def render(self, transcript: Transcript, markup: Markup) -> str:
        messages: list[Message] = []
        loose: list[tuple[int, str]] = []
        for turn in transcript.turns:
            if turn.role:
                messages.append({"role": turn.role, "content": markup.write(turn.pieces)})
            else:
                loose.append((len(messages), markup.write(turn.pieces)))
        rendered = self._left_open(messages) if transcript.open_role else self._apply(messages)
        for count, text in reversed(loose):
            before = self._apply(messages[:count])
            if not rendered.startswith(before):
                raise InputError("This model's chat template has no place for text between two turns")
            rendered = before + text + rendered[len(before) :]
        return rendered

    def _left_open(self, messages: list[Message]) -> str:
        *earlier, last = messages
        if earlier and last["role"] == "assistant":
            opening = self._apply(earlier, add_generation_prompt=True)
        else:
            opening = self._apply([*earlier, last | {"content": CUT}]).partition(CUT)[0]
        return opening + str(last["content"])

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


def _without_system_role(messages: list[Message]) -> list[Message]:
    """For templates that have no system role: its text opens the first user turn."""
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [system | {"role": "user"}, *rest]
