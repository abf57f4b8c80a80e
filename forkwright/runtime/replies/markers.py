"""Finds the tokens and text that delimit the parts of a reply for one model."""

import regex
from msgspec.structs import replace

from forkwright.grammar.calls import CallLayout, CallSyntax
from forkwright.grammar.masks import mask_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.runtime.replies.stages import ReplyPart, Trigger
from forkwright.runtime.text.formats import ReplyFormat
from forkwright.runtime.text.reasoning import ReasoningFormat

_PROMPT_TAIL = 12
"""How many of the prompt's last tokens to search for a reasoning tag. Only line breaks follow such a tag."""


class ReplyMarkers:
    def __init__(self, vocabulary: Vocabulary, form: ReplyFormat, reasoning: ReasoningFormat | None) -> None:
        self.format = form
        self.reasoning = reasoning
        self._added = vocabulary.added_tokens
        self.vocabulary = vocabulary
        self.call_opening = self._token(form.opening)
        self.call_closing = self._token(form.closing)
        self.line_breaks = [token for text in ("\n", "\n\n") if (token := self._token(text)) is not None]
        ends = (self._added[text] for text in form.turn_ends if text in self._added)
        self.turn_ends = list(dict.fromkeys([*vocabulary.end_tokens, *ends]))
        self.any_token = mask_of(range(vocabulary.size), vocabulary.size)
        syntax = self.layout(1)
        self.call_vocabulary = (
            vocabulary.showing(tuple(syntax.markers())) if isinstance(syntax, CallSyntax) else vocabulary
        )
        """The one in which the call grammar's control tokens have their text."""

    def layout(self, most_calls: int) -> CallLayout | CallSyntax:
        """The layout for the call grammar.

        A marker that is not a single token becomes part of the grammar, so that a token may span its
        boundary.
        """
        form, calls = self.format, self.format.calls
        before = (form.opening if self.call_opening is None else "") + calls.before
        after = calls.after + (form.closing if self.call_closing is None else "")
        most = calls.most and most_calls
        if isinstance(calls, CallLayout):
            return calls._replace(before=before, after=after, most=most)
        return replace(calls, before=before, after=after, most=most)

    def tokens(self, marker: str) -> tuple[int, ...]:
        """The marker as a template would write it, with its control tokens."""
        return self.vocabulary.tokenize_with_controls(marker)

    def trigger(self, marker: str, part: ReplyPart | None, only_first: bool = False) -> Trigger:
        """A marker that starts with an added token is known by that token, so that text may quote it."""
        first = self.tokens(marker)[0]
        if first in self._added.values():
            return Trigger(part, first, None, only_first)
        return Trigger(part, None, regex.compile(regex.escape(marker.encode())), only_first)

    def call_trigger(self, part: ReplyPart | None) -> Trigger:
        form = self.format
        pattern = form.trigger or regex.escape(form.opening)
        return Trigger(
            part, self.call_opening, regex.compile(pattern.encode()) if pattern else None, not form.opening
        )

    def ends_with(self, prompt: list[int], marker: str) -> bool:
        return self.vocabulary.display_text(prompt[-_PROMPT_TAIL:]).rstrip().endswith(marker.rstrip())

    def _token(self, text: str) -> int | None:
        tokens = self.tokens(text)
        return tokens[0] if len(tokens) == 1 else None
