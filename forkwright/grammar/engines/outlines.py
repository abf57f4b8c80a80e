"""The adapter for outlines-core, which builds a whole finite automaton over tokens at compile time."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Self

import outlines_core

from forkwright.grammar.engines.base import GrammarSource, find_forced_tokens
from forkwright.grammar.masks import mask_of
from forkwright.grammar.patterns import literal
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import ConstraintError, GrammarError
from forkwright.protocol.step import Mask


class OutlinesEngine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        tokens: dict[bytes, list[int]] = {}
        for token, piece in enumerate(vocabulary.text_bytes):
            if piece:
                tokens.setdefault(piece, []).append(token)
        self._tokens = outlines_core.Vocabulary(vocabulary.end_tokens[0], tokens)

    def compile(self, source: GrammarSource) -> "OutlinesMatcher":
        try:
            # Without the anchor, the automaton stops at the first alternative that matches. With it,
            # the pattern must not match the empty text, so an "a" is prepended and consumed below.
            index = outlines_core.Index(f"a(?:{_regex(source)})$", self._tokens)
        except (TypeError, ValueError) as error:
            raise GrammarError(str(error)) from error

        @lru_cache(256)
        def mask_at(state: int) -> Mask:
            mask = mask_of(index.get_allowed_tokens(state) or (), self._vocabulary.size)
            return mask | self._vocabulary.end_mask if index.is_final_state(state) else mask

        start = index.get_next_state(index.get_initial_state(), self._vocabulary.byte_tokens[ord("a")])
        return OutlinesMatcher(index, mask_at, self._vocabulary, [start])


class OutlinesMatcher:
    def __init__(
        self, index: Any, mask_at: Callable[[int], Mask], vocabulary: Vocabulary, states: list[int]
    ) -> None:
        self._index = index
        self._mask_at = mask_at
        self._vocabulary = vocabulary
        self._states = states

    def mask(self) -> Mask:
        return self._mask_at(self._states[-1])

    def accepts(self, tokens: Sequence[int]) -> bool:
        return len(self._follow(tokens)) == len(tokens)

    def advance(self, tokens: Sequence[int]) -> None:
        states = self._follow(tokens)
        if len(states) < len(tokens):
            raise ConstraintError("the grammar does not allow the token")
        self._states += states

    def rollback(self, count: int) -> None:
        del self._states[len(self._states) - count :]

    def can_end(self) -> bool:
        return bool(self._index.is_final_state(self._states[-1]))

    def forced_tokens(self) -> list[int]:
        return find_forced_tokens(self, self._vocabulary)

    def fork(self) -> Self:
        return type(self)(self._index, self._mask_at, self._vocabulary, self._states.copy())

    def _follow(self, tokens: Sequence[int]) -> list[int]:
        """The automaton's state after each token, up to the first token that it rejects."""
        states = self._states[-1:]
        for token in tokens:
            if (state := self._index.get_next_state(states[-1], token)) is None:
                break
            states.append(state)
        return states[1:]


def _regex(source: GrammarSource) -> str:
    if source.kind == "regex":
        return source.text
    value = outlines_core.json_schema.build_regex_from_schema(source.text, "[ ]?")
    return f"{literal(source.before)}(?:{value}){literal(source.after)}"
