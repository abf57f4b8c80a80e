"""Finds the tokens and text that delimit reasoning and tool calls for one model."""

from forkwright.grammar.calls import CallLayout
from forkwright.grammar.masks import mask_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.runtime.text.call_formats import CallFormat

_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_PROMPT_TAIL = 6
"""How many of the prompt's last tokens to search for a reasoning tag. Only line breaks follow such a tag."""


class ReplyMarkers:
    def __init__(self, vocabulary: Vocabulary, calls: CallFormat) -> None:
        self.vocabulary = vocabulary
        self.calls = calls
        self.call_opening = self._token(calls.opening)
        self.call_closing = self._token(calls.closing)
        text_opening = calls.text_opening if self.call_opening is not None else None
        self.trigger = (text_opening or calls.opening or '{"name":').encode()
        """The bytes that start a tool call when they appear in free text."""
        self.line_breaks = [token for text in ("\n", "\n\n") if (token := self._token(text)) is not None]
        pairs = (
            [token for text in pair if (token := self._token(text)) is not None] for pair in _REASONING_TAGS
        )
        self.reasoning_tags = next((pair for pair in pairs if len(pair) == 2), [])
        """The tokens that open and close reasoning. Empty if the model has none."""
        self.any_token = mask_of(range(vocabulary.size), vocabulary.size)
        self.reasoning_mask = self.any_token & ~vocabulary.end_mask

    def layout(self, most_calls: int) -> CallLayout:
        """The layout for the call grammar.

        A marker that is not a single token becomes part of the grammar, so that a token may span its
        boundary.
        """
        calls = self.calls
        before = (calls.opening if self.call_opening is None else "") + calls.before
        after = calls.after + (calls.closing if self.call_closing is None else "")
        return CallLayout(before, after, calls.arguments_key, most_calls if calls.is_listed else None)

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes. The token that opens a call gives `trigger`, even if it is a control token."""
        return self.trigger if token == self.call_opening else self.vocabulary.token_bytes[token]

    def last_reasoning_tag(self, prompt: list[int]) -> int | None:
        """The reasoning tag that ends the prompt, if the chat template already opened or closed reasoning."""
        for token in reversed(prompt[-_PROMPT_TAIL:]):
            if token in self.reasoning_tags:
                return token
            if not self.vocabulary.token_bytes[token].isspace():
                break
        return None

    def _token(self, text: str) -> int | None:
        if text in self.vocabulary.control_tokens:
            return self.vocabulary.control_tokens[text]
        tokens = self.vocabulary.tokenize(text.encode()) or ()
        return tokens[0] if len(tokens) == 1 else None
