"""A compiled constraint."""

from functools import lru_cache

from forkwright.grammar.engines.base import Matcher
from forkwright.grammar.guide import Guide
from forkwright.grammar.healing import heal
from forkwright.grammar.history import MatcherHistory
from forkwright.grammar.masks import allows
from forkwright.grammar.reader import Reader
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import ConstraintError


class Grammar:
    """It never changes, so any number of generations and threads can share it."""

    def __init__(self, matcher: Matcher, reader: Reader, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._reader = reader
        self._vocabulary = vocabulary
        self._healing = lru_cache(8)(lambda token: heal(token, matcher.fork(), vocabulary))

    def guide(self, healed: int | None = None, close_within: int | None = None) -> Guide:
        """A guide for one generation.

        `healed` is the prompt's last token, taken out of the context so that the first token can extend it.
        With `close_within`, the value is steered to a valid ending within that many tokens.
        """
        healing = None if healed is None else self._healing(healed)
        return Guide(
            MatcherHistory(self._matcher.fork(), self._reader, self._vocabulary, healing), close_within
        )

    def accepts(self, text: str, checks: bool = True) -> bool:
        """Whether generation could write this text: through masks and checks, or through masks alone."""
        reader = self._reader if checks else self._reader.without_checks()
        guide = Guide(MatcherHistory(self._matcher.fork(), reader, self._vocabulary))
        try:
            return _replay(guide, text.encode(), self._vocabulary)
        except (ConstraintError, UnicodeEncodeError):
            return False


def _replay(guide: Guide, data: bytes, vocabulary: Vocabulary) -> bool:
    """Takes the longest token that the mask allows, each time."""
    at = 0
    while at < len(data) and not guide.finished:
        mask = guide.mask()
        token = next((token for token in vocabulary.prefixes(data, at) if allows(mask, token)), None)
        if token is None or guide.advance(token):
            return False
        at += len(vocabulary.token_bytes[token])
    end = vocabulary.end_tokens[0]
    return at == len(data) and (guide.finished or (allows(guide.mask(), end) and not guide.advance(end)))
