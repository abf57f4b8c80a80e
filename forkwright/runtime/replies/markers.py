"""The tokens and the text with which one model marks the parts of a reply."""

from forkwright.grammar.calls import CallLayout
from forkwright.grammar.masks import mask_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.runtime.text.call_formats import CallFormat

_THOUGHT_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_PROMPT_TAIL = 6
"""Tokens. A template opens or closes a thought at the very end of its prompt, with only line breaks after."""


class ReplyMarkers:
    def __init__(self, vocabulary: Vocabulary, calls: CallFormat) -> None:
        self.vocabulary = vocabulary
        self.calls = calls
        self.call_opening = self._token(calls.opening)
        self.call_closing = self._token(calls.closing)
        stand_in = calls.stand_in if self.call_opening is not None else None
        self.trigger = (stand_in or calls.opening or '{"name":').encode()
        """What turns free text into a call."""
        self.line_breaks = [token for text in ("\n", "\n\n") if (token := self._token(text)) is not None]
        pairs = (
            [token for text in pair if (token := self._token(text)) is not None] for pair in _THOUGHT_MARKS
        )
        self.thought = next((pair for pair in pairs if len(pair) == 2), [])
        """The opening and the closing token, if the model reasons."""
        self.any_token = mask_of(range(vocabulary.size), vocabulary.size)
        self.in_thought = self.any_token & ~vocabulary.end_mask

    def layout(self, most_calls: int) -> CallLayout:
        """A marker that is no token of its own is part of the grammar, so that tokens may span its edge."""
        calls = self.calls
        before = (calls.opening if self.call_opening is None else "") + calls.before
        after = calls.after + (calls.closing if self.call_closing is None else "")
        return CallLayout(before, after, calls.arguments_key, most_calls if calls.is_listed else None)

    def spelling(self, token: int) -> bytes:
        """A token's bytes, even for a call's opening that is a control token."""
        return self.trigger if token == self.call_opening else self.vocabulary.token_bytes[token]

    def last_thought_mark(self, prompt: list[int]) -> int | None:
        """The mark with which the template has already opened, or closed, this reply's thought."""
        for token in reversed(prompt[-_PROMPT_TAIL:]):
            if token in self.thought:
                return token
            if not self.vocabulary.token_bytes[token].isspace():
                break
        return None

    def _token(self, text: str) -> int | None:
        if text in self.vocabulary.control_tokens:
            return self.vocabulary.control_tokens[text]
        tokens = self.vocabulary.spell(text.encode()) or ()
        return tokens[0] if len(tokens) == 1 else None
