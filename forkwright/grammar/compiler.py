"""From a constraint to a grammar."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from forkwright.grammar.engines.base import Matcher, Source
from forkwright.grammar.engines.llguidance import LLGuidanceEngine
from forkwright.grammar.guide import Guide
from forkwright.grammar.vocabulary import Vocabulary


class Grammar:
    def __init__(self, matcher: Matcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    def guide(self, healed: int | None = None, close_within: int | None = None) -> Guide:
        return Guide(self._matcher.fork(), self._vocabulary, healed)

    def accepts(self, text: str, checks: bool = True) -> bool:
        return self._matcher.fork().accepts([*self._vocabulary.encode(text), self._vocabulary.end_tokens[0]])


class Compiler:
    def __init__(self, vocabulary: Vocabulary, engine: str = "auto") -> None:
        self._vocabulary = vocabulary

    @classmethod
    def for_model(cls, name: str) -> Self:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name)
        return cls(Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id]))

    def json_schema(self, schema: dict[str, Any] | bool) -> Grammar:
        return self._compile(Source("json_schema", json.dumps({} if schema is True else schema)))

    def regex(self, pattern: str) -> Grammar:
        return self._compile(Source("regex", pattern))

    def ebnf(self, text: str) -> Grammar:
        return self._compile(Source("ebnf", text))

    def choice(self, options: Sequence[str]) -> Grammar:
        return self.regex("|".join(map(re.escape, options)))

    def close(self) -> None:
        vars(self).pop("_engine", None)

    def _compile(self, source: Source) -> Grammar:
        return Grammar(self._engine.compile(source), self._vocabulary)

    @cached_property
    def _engine(self) -> LLGuidanceEngine:
        return LLGuidanceEngine(self._vocabulary)
