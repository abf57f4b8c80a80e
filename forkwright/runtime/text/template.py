"""Applies the model's chat template to complete turns, working around the roles that it refuses."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from forkwright.protocol.errors import InputError
from forkwright.runtime.text.arguments import TemplateArguments
from forkwright.runtime.text.dialect import Message, ToolDialect
from forkwright.runtime.text.markup import ControlTokens, Markup
from forkwright.runtime.text.reasoning import ReasoningFormat
from forkwright.runtime.text.transcript import Transcript, Turn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", control_tokens: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._control_tokens = control_tokens
        self._keeps_system = True
        self.reply_space = ""
        """The space that starts a reply, if the generation prompt lacks it."""
        with suppress(InputError):
            self._probe()
        self.dialect = ToolDialect.probe(self._apply)
        self.reasoning = ReasoningFormat.probe(str(tokenizer.chat_template), self._apply)
        self._arguments = TemplateArguments(tokenizer, self.reasoning, self._apply)

    def render(self, transcript: Transcript, turns: Sequence[Turn], markup: Markup, **options: Any) -> str:
        """Render `turns`, with the transcript's tools and template arguments."""
        options |= self.dialect.options(transcript.tools, markup) | self._arguments.of(transcript, markup)
        if self.reasoning and not self.reasoning.is_kept:
            turns = [replace(turn, verbatim=()) if not turn.tool_calls else turn for turn in turns]
        messages = self.dialect.messages([turn for turn in turns if turn.role], transcript.tools, markup)
        rendered = self._apply(messages, list(transcript.template_arguments), **options)
        return self._control_tokens.without_backslashes(rendered) if markup.has_escaped else rendered

    def _probe(self) -> None:
        """Detect whether the template drops system turns, and whether its generation prompt lacks a space."""
        question = [{"role": "user", "content": "Hello"}]
        self._keeps_system = "Probe" in self._apply([{"role": "system", "content": "Probe"}, *question])
        answered = self._apply([*question, {"role": "assistant", "content": "Probe"}])
        if answered.startswith(self._apply(question, add_generation_prompt=True) + " Probe"):
            self.reply_space = " "

    def _apply(self, messages: list[Message], given: Sequence[str] = (), /, **options: Any) -> str:
        """`given` names the options that come from the request, for the error message."""
        if not messages:
            return ""
        if not self._tokenizer.chat_template:
            raise InputError("This model has no chat template: give it plain text, without roles")
        for variant in self._message_variants(messages):
            try:
                return str(self._tokenizer.apply_chat_template(variant, tokenize=False, **options))
            except Exception as error:  # A template is a program, so bad input can make it raise anything.
                reason = str(error) or type(error).__name__
        arguments = f" with the arguments {', '.join(given):.200}" if given else ""
        reason = self._control_tokens.unescape(reason[:500]).encode(errors="ignore").decode()
        raise InputError(f"The model's chat template refuses these messages{arguments}: {reason}")

    def _message_variants(self, messages: list[Message]) -> Iterator[list[Message]]:
        """Versions of the messages to try in order, for templates that restrict roles.

        Many require alternating roles, or allow a system turn only first, or not at all.
        """
        if self._keeps_system:
            yield messages
            yield _merged(messages[:1] + _without_system_role(messages[1:]))
        yield _merged(_without_system_role(messages))


def _without_system_role(messages: list[Message]) -> list[Message]:
    return [message | {"role": "user"} if message["role"] == "system" else message for message in messages]


def _merged(messages: list[Message]) -> list[Message]:
    """Merge consecutive messages of the same role into one, separated by blank lines."""
    runs = [messages[:1]]
    for message in messages[1:]:
        last = runs[-1][-1]
        if last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [reduce(or_, run) | {"content": "\n\n".join(each["content"] for each in run)} for run in runs]
