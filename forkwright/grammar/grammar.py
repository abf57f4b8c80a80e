"""A compiled constraint."""

from functools import lru_cache
from itertools import accumulate, chain

from forkwright.grammar.engines.base import Matcher
from forkwright.grammar.guide import Guide, Healing
from forkwright.grammar.masks import allows, mask_of, tokens_of
from forkwright.grammar.reader import Reader
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import ConstraintError


class Grammar:
    """It never changes, so any number of generations and threads can share it."""

    def __init__(self, matcher: Matcher, reader: Reader, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._reader = reader
        self._vocabulary = vocabulary
        self._healing = lru_cache(8)(lambda token: _heal(token, matcher.fork(), vocabulary))

    def guide(self, healed: int | None = None, close_within: int | None = None) -> Guide:
        """A guide for one generation.

        `healed` is the prompt's last token, taken out of the context so that the first token can extend it.
        With `close_within`, the value is steered to a valid ending within that many tokens.
        """
        healing = None if healed is None else self._healing(healed)
        return Guide(self._matcher.fork(), self._reader, self._vocabulary, healing, close_within)

    def accepts(self, text: str, checks: bool = True) -> bool:
        """Whether generation could write this text: through masks and checks, or through masks alone."""
        reader = self._reader if checks else self._reader.without_checks()
        guide = Guide(self._matcher.fork(), reader, self._vocabulary, None, None)
        try:
            return _replay(guide, text.encode(), self._vocabulary)
        except (ConstraintError, UnicodeEncodeError):
            return False


def _replay(guide: Guide, data: bytes, vocabulary: Vocabulary) -> bool:
    """Takes the tokenizer's own token where the mask allows it, and else the longest that it does."""
    tokens = vocabulary.spell(data) or ()
    own = dict(
        zip(accumulate((len(vocabulary.token_bytes[t]) for t in tokens), initial=0), tokens, strict=False)
    )
    at = 0
    while at < len(data) and not guide.finished:
        mask = guide.mask()
        options = chain([own[at]] if at in own else [], vocabulary.prefixes(data, at))
        token = next((token for token in options if allows(mask, token)), None)
        if token is None or guide.advance(token):
            return False
        at += len(vocabulary.token_bytes[token])
    end = vocabulary.end_tokens[0]
    return at == len(data) and (guide.finished or (allows(guide.mask(), end) and not guide.advance(end)))


def _heal(healed: int, matcher: Matcher, vocabulary: Vocabulary) -> Healing:
    owed = vocabulary.token_bytes[healed]
    allowed = [healed]
    for byte, token in enumerate(vocabulary.byte_tokens):
        start = owed + bytes([byte])
        if owed and token >= 0 and matcher.accepts([token]):
            for longer in tokens_of(vocabulary.starting_with(start)).tolist():
                rest = vocabulary.spell_bytewise(vocabulary.text_bytes[longer][len(owed) :])
                allowed += [longer] if rest and matcher.accepts(rest) else []
    return Healing(healed, owed, mask_of(allowed, vocabulary.size))
