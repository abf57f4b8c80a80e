"""The adapter for llguidance, an Earley parser over lazily built lexers that limits its own work."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from forkwright.grammar.engines.base import GrammarSource
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import ConstraintError, GrammarError
from forkwright.protocol.step import Mask

_ROW_ITEMS = 32_000
"""The limit on Earley items in a row. An optional property uses four, so the default fails at 500 of them."""


class LLGuidanceEngine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = LLTokenizer(
            TokenizerWrapper(_Tokenizer(vocabulary)),
            eos_token=list(vocabulary.end_tokens),
            slices=LLTokenizer.json_slices(),
        )
        self._words = len(vocabulary.end_mask)

    def compile(self, source: GrammarSource) -> "LLGuidanceMatcher":
        limits = LLParserLimits(
            max_items_in_row=_ROW_ITEMS, step_max_items=4 * _ROW_ITEMS, verbose_errors=False
        )
        matcher = LLMatcher(self._tokenizer, _grammar(source), log_level=0, limits=limits)
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return LLGuidanceMatcher(matcher, self._words)


class LLGuidanceMatcher:
    def __init__(self, matcher: LLMatcher, words: int) -> None:
        self._matcher = matcher
        self._words = words

    def mask(self) -> Mask:
        bits = self._matcher.compute_bitmask()
        self._raise_any_error()
        return np.frombuffer(bits, np.int32, self._words)

    def accepts(self, tokens: Sequence[int]) -> bool:
        return self._matcher.validate_tokens(list(tokens)) == len(tokens)

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))
        self._raise_any_error()

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)
        self._raise_any_error()

    def can_end(self) -> bool:
        return self._matcher.is_accepting()

    def forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def fork(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._words)

    def _raise_any_error(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0]
            if reason == "NoExtensionBias":
                raise ConstraintError("none of this model's tokens can continue the text")
            raise ConstraintError(f"llguidance gave up: {reason}")


class _Tokenizer:
    """Adapts a `Vocabulary` to the interface that llguidance's `TokenizerWrapper` expects."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = vocabulary.end_tokens[0]
        self.special_token_ids = [token for token, piece in enumerate(vocabulary.text_bytes) if not piece]
        self.tokens = [piece or b"<|%d|>" % token for token, piece in enumerate(vocabulary.text_bytes)]

    def __call__(self, text: bytes | str) -> list[int]:
        return list(self._vocabulary.tokenize(text.encode() if isinstance(text, str) else text) or ())


def _grammar(source: GrammarSource) -> str:
    if source.kind == "regex":
        return LLMatcher.grammar_from_regex(source.text)
    return LLMatcher.grammar_from_lark(source.text)
