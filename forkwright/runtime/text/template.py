"""Applies the model's chat template to complete turns, working around the roles that it refuses."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.tokenizer_data import TokenizerData
from forkwright.protocol.errors import InputError
from forkwright.protocol.transcript import Transcript, Turn
from forkwright.runtime.text.arguments import TemplateArguments
from forkwright.runtime.text.dialect import ToolDialect
from forkwright.runtime.text.formats import BUILT_IN
from forkwright.runtime.text.jinja import JinjaTemplate
from forkwright.runtime.text.markup import IMAGE, ControlTokens, Markup
from forkwright.runtime.text.messages import (
    Message,
    alternating,
    is_system,
    with_one_system,
    without_system_role,
)
from forkwright.runtime.text.reasoning import ReasoningFormat

logger = logging.getLogger("forkwright")


class ChatTemplate:
    def __init__(self, tokenizer: TokenizerData, vocabulary: Vocabulary) -> None:
        source = self._source = str(tokenizer.chat_template)
        self._jinja = JinjaTemplate(tokenizer) if tokenizer.chat_template else None
        self.control_tokens = ControlTokens(vocabulary.control_tokens, source)
        self._sample = ""
        """A short conversation, which shows the markers that the template assembles from parts."""
        self._keeps_system = self._keeps_later_systems = self._keeps_system_after_reply = True
        self._needs_parts = False
        """Whether content must be a list of parts. Some multimodal templates drop a string."""
        self.reply_space = ""
        """The space that starts a reply, if the generation prompt lacks it."""
        with suppress(InputError):
            self._probe()
        self.dialect = ToolDialect.probe(self._apply)
        form = self.dialect.format
        self._is_warning_due = form is BUILT_IN and bool(re.search(r"\btool(?:s|_calls)\b", source))
        self.reasoning = form.reasoning or ReasoningFormat.probe(source, self._apply)
        own = [form.opening, form.closing] * (form is not BUILT_IN)
        tags = self.reasoning or ReasoningFormat.of_tokens(vocabulary.added_tokens)
        own += [tags.opening, tags.closing] if tags else []
        self.control_tokens.add_unmarked(vocabulary.added_tokens, source + self._sample, own)
        self._arguments = TemplateArguments(tokenizer, self.reasoning, self._apply)

    def render(self, transcript: Transcript, turns: Sequence[Turn], markup: Markup, **options: Any) -> str:
        """Render `turns`, with the transcript's tools and template arguments."""
        if transcript.tools and self._is_warning_due:
            self._is_warning_due = False
            logger.warning(
                "This model's chat template speaks of tools, but in no format that Forkwright knows. "
                "The built-in format is used, which the model may follow less well than its own."
            )
        options |= self._arguments.of(transcript, markup)
        if time := transcript.time:
            options["strftime_now"] = lambda format: time.strftime(format)
        if self.reasoning and not self.reasoning.is_kept:
            turns = [replace(turn, verbatim=()) if not turn.tool_calls else turn for turn in turns]
        messages = self.dialect.messages([turn for turn in turns if turn.role], transcript.tools, markup)
        for tools in self.dialect.options(transcript.tools, markup):
            try:
                rendered = self._apply(messages, list(transcript.template_arguments), **(tools | options))
                return self.control_tokens.without_backslashes(rendered) if markup.has_escaped else rendered
            except InputError as error:
                refusal = error
        raise refusal

    def image_text(self) -> str | None:
        """What it writes for a user's image. That serves where it takes no parts, as in a tool's result."""
        with suppress(InputError):
            rendered = self._apply([{"role": "user", "content": f"Before{IMAGE}After"}])
            return rendered.partition("Before")[2].partition("After")[0]
        return None

    def _with_parts(self, message: Message) -> Message:
        content = message.get("content")
        has_images = message["role"] == "user" and isinstance(content, str) and IMAGE in content
        if not (has_images or (self._needs_parts and isinstance(content, str))):
            return message
        texts = filter(None, re.split(f"({IMAGE})", str(content)))
        parts = [{"type": "image"} if text == IMAGE else {"type": "text", "text": text} for text in texts]
        return message | {"content": parts or [{"type": "text", "text": ""}]}

    def _probe(self) -> None:
        """Detect whether the template drops system turns, and whether its generation prompt lacks a space."""
        question = [{"role": "user", "content": "Hello"}]
        self._needs_parts = "image" in self._source and "Hello" not in self._apply(question)
        self._sample = self._apply(
            [{"role": "system", "content": "Probe"}, *question], add_generation_prompt=True
        )
        self._keeps_system = "Probe" in self._sample
        answered = self._apply([*question, {"role": "assistant", "content": "Probe"}])
        if answered.startswith(self._apply(question, add_generation_prompt=True) + " Probe"):
            self.reply_space = " "
        self._probe_systems([*question, {"role": "assistant", "content": "Hi"}])

    def _probe_systems(self, exchange: list[Message]) -> None:
        """Some templates read only the first system turn, and some write it only before a last question."""
        systems = [{"role": "system", "content": f"Probe{number}"} for number in range(3)]
        self._keeps_system_after_reply = "Probe" in self._apply([systems[0], *exchange])
        rendered = self._apply([*systems[:2], *exchange, systems[2]])
        self._keeps_later_systems = all(each["content"] in rendered for each in systems)

    def _apply(self, messages: list[Message], given: Sequence[str] = (), /, **options: Any) -> str:
        """`given` names the options that come from the request, for the error message."""
        if not messages:
            return ""
        if not self._jinja:
            raise InputError("This model has no chat template: give it plain text, without roles")
        for variant in self._message_variants(messages):
            try:
                return self._jinja.render(list(map(self._with_parts, variant)), **options)
            except Exception as error:  # A template is a program, so bad input can make it raise anything.
                reason = str(error) or type(error).__name__
        arguments = f" with the arguments {', '.join(given):.200}" if given else ""
        reason = self.control_tokens.unescape(reason[:500]).encode(errors="ignore").decode()
        raise InputError(f"The model's chat template refuses these messages{arguments}: {reason}")

    def _message_variants(self, messages: list[Message]) -> Iterator[list[Message]]:
        """Versions of the messages to try in order, for templates that restrict roles.

        Many require alternating roles, or allow a system turn only first, or not at all.
        """
        is_system_shown = self._keeps_system_after_reply or messages[-1]["role"] == "user"
        keeps_system = self._keeps_system and (is_system_shown or not is_system(messages[0]))
        if keeps_system and (self._keeps_later_systems or not any(map(is_system, messages[1:]))):
            yield messages
        for arrange in (with_one_system, without_system_role) if keeps_system else (without_system_role,):
            yield (arranged := arrange(messages))
            if (strict := alternating(arranged)) and strict != arranged:
                yield strict
