"""A compiled constraint, which creates a guide for each generation."""

import copy
from functools import cached_property, lru_cache

from forkwright.grammar.engines.base import Matcher
from forkwright.grammar.guide import Guide
from forkwright.grammar.healing import heal
from forkwright.grammar.history import MatcherHistory
from forkwright.grammar.masks import allows
from forkwright.grammar.quotes import OpenQuote, Source
from forkwright.grammar.reader import Reader, Violation
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.grammar.work import WorkBudgetExceeded
from forkwright.protocol.errors import ConstraintError


class Grammar:
    """A compiled constraint, as returned by `Compiler`. It is immutable, so threads can share it."""

    def __init__(
        self,
        matcher: Matcher,
        reader: Reader,
        vocabulary: Vocabulary,
        prefill: bytes = b"",
        source: Source | None = None,
    ) -> None:
        self._matcher = matcher
        self.reader = reader
        self._vocabulary = vocabulary
        self._prefill = prefill
        self._source = source
        self._healing = lru_cache(8)(lambda token: heal(token, matcher.fork(), vocabulary))

    @cached_property
    def has_quotes(self) -> bool:
        """Internal to the runtime."""
        return self.reader.has_quotes()

    def quoting(self, source: Source) -> "Grammar":
        """Internal to the runtime: this grammar, with its quotes kept to `source`."""
        if self.has_quotes:
            source.mask(OpenQuote(b""), self._vocabulary)  # The slowest mask, kept off the engine's thread.
        grammar = copy.copy(self)
        grammar.reader, grammar._source = self.reader.with_source(source), source if self.has_quotes else None
        return grammar

    def guide(self, healed: int | None = None, close_within: int | None = None) -> Guide:
        """Internal to the runtime: create the guide for one generation.

        `healed` is the prompt's last token, if token healing removed it so that the first generated token can
        extend it. With `close_within`, the value is steered to a valid ending within that many tokens.
        """
        healing = None if healed is None else self._healing(healed)
        history = MatcherHistory(
            self._matcher.fork(), self.reader, self._vocabulary, healing, self._prefill, self._source
        )
        return Guide(history, close_within)

    def after(self, prefill: str) -> "Grammar | None":
        """Internal to the runtime: the grammar of what may follow `prefill`. None if nothing may."""
        matcher, text = self._matcher.fork(), prefill.encode()
        tokens = self._vocabulary.tokenize_greedily(text)
        try:
            if tokens is None or not matcher.accepts(tokens):
                return None
            matcher.advance(tokens)
            return Grammar(matcher, self.reader.read(text, 0), self._vocabulary, text, self._source)
        except (ConstraintError, Violation, WorkBudgetExceeded):
            return None

    def accepts(self, text: str, checks: bool = True) -> bool:
        """Return whether a generation under this grammar could produce exactly `text` as its whole output.

        This is stricter than validation: JSON must also have the whitespace of `json.dumps`, and required
        keys in the schema's order. With `checks=False` only the token masks apply, so text can pass that
        breaks a keyword which masks cannot enforce, such as `uniqueItems`.
        """
        reader = self.reader if checks else self.reader.without_checks()
        guide = Guide(MatcherHistory(self._matcher.fork(), reader, self._vocabulary))
        try:
            return _replay(guide, text.encode(), self._vocabulary)
        except (ConstraintError, UnicodeEncodeError):
            return False


def _replay(guide: Guide, data: bytes, vocabulary: Vocabulary) -> bool:
    """Whether the guide accepts `data` when it is fed the longest allowed token at each step."""
    at = 0
    while at < len(data) and not guide.finished:
        mask = guide.mask()
        token = next((token for token in vocabulary.prefixes(data, at) if allows(mask, token)), None)
        if token is None or guide.advance(token):
            return False
        at += len(vocabulary.token_bytes[token])
    end = vocabulary.end_tokens[0]
    return at == len(data) and (guide.finished or (allows(guide.mask(), end) and not guide.advance(end)))
