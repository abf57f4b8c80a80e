"""The adapter for XGrammar, an Earley parser over characters that precomputes most of each mask."""

import re
import time
from collections.abc import Sequence
from typing import Any, Self

import xgrammar

from forkwright.grammar.engines.base import ITEM_SEPARATOR, KEY_SEPARATOR, GrammarSource, find_forced_tokens
from forkwright.grammar.masks import empty_mask
from forkwright.grammar.patterns import literal
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import ConstraintError, GrammarError
from forkwright.protocol.step import Mask

_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+ ")
_RESERVE_SECONDS = 1.0
_SECONDS_PER_MASK = 0.02
"""Each mask may take this long, and any excess is drawn from `_RESERVE_SECONDS`.

xgrammar does not limit its own work, and an ambiguous grammar makes each mask slower than the last.
"""


class XGrammarEngine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        tokenizer = xgrammar.TokenizerInfo(vocabulary.text_bytes, stop_token_ids=list(vocabulary.end_tokens))
        self._compiler = xgrammar.GrammarCompiler(
            tokenizer, max_threads=1, cache_enabled=False, enable_dynamic_compilation=True
        )

    def compile(self, source: GrammarSource) -> "XGrammarMatcher":
        try:
            compiled = self._compiler.compile_grammar(_grammar(source))
        except (RuntimeError, ValueError) as error:
            raise GrammarError(_LOG_PREFIX.sub("", str(error)).strip()) from error
        return XGrammarMatcher(xgrammar.GrammarMatcher(compiled), self._vocabulary)


class XGrammarMatcher:
    def __init__(self, matcher: Any, vocabulary: Vocabulary, seconds: float = _RESERVE_SECONDS) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._seconds = seconds

    def mask(self) -> Mask:
        mask, start = empty_mask(self._vocabulary.size), time.thread_time()
        self._matcher.fill_next_token_bitmask(mask[None])
        mask[-1] &= -1 if self._vocabulary.size % 32 == 0 else (1 << self._vocabulary.size % 32) - 1
        left = self._seconds + _SECONDS_PER_MASK - (time.thread_time() - start)
        if left < 0:
            raise ConstraintError("the grammar is too ambiguous: its masks take too long")
        self._seconds = min(left, _RESERVE_SECONDS)
        return mask

    def accepts(self, tokens: Sequence[int]) -> bool:
        accepted = bool(self._matcher.accept_string(self._vocabulary.join(tokens)))
        self._matcher.rollback(int(accepted))
        return accepted

    def advance(self, tokens: Sequence[int]) -> None:
        if not all(map(self._matcher.accept_token, tokens)):
            raise ConstraintError("the grammar does not allow the token")

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def can_end(self) -> bool:
        return bool(self._matcher.is_completed())

    def forced_tokens(self) -> list[int]:
        return find_forced_tokens(self, self._vocabulary)

    def fork(self) -> Self:
        return type(self)(self._matcher.fork(), self._vocabulary, self._seconds)


def _literal(text: str) -> list[Any]:
    return [xgrammar.Grammar.from_regex(literal(text))] if text else []


def _grammar(source: GrammarSource) -> Any:
    if source.kind == "regex":
        return xgrammar.Grammar.from_regex(source.text)
    if source.kind == "json_schema":
        value = xgrammar.Grammar.from_json_schema(
            source.text, any_whitespace=False, separators=(ITEM_SEPARATOR, KEY_SEPARATOR), strict_mode=False
        )
        return xgrammar.Grammar.concat(*_literal(source.before), value, *_literal(source.after))
    # xgrammar computes wrong masks if the root rule refers to itself, so wrap it in a new root.
    return xgrammar.Grammar.concat(xgrammar.Grammar.from_ebnf(source.text))
