"""What every grammar engine offers."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, Self

from forkwright.grammar.masks import first_token, is_empty
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import GrammarError
from forkwright.protocol.step import Mask

ITEM_SEPARATOR = ", "
KEY_SEPARATOR = ": "
"""JSON has the white space of `json.dumps` and no other, so it cannot run away, and more text is forced."""

NO_TEXT = "the constraint admits no text that this model can write"

_FORCED_BYTES = 256


class FinalRefusal(GrammarError):
    """No other compilation is worth the wait: this one crashed, ran out of time or found no valid text."""


class GrammarSource(NamedTuple):
    """A constraint as an engine reads it."""

    kind: Literal["json_schema", "regex", "ebnf"]
    text: str
    before: str = ""
    after: str = ""
    """Literals around a schema's JSON."""


class Matcher(Protocol):
    """A position in a grammar. It takes text tokens only; an engine's failure is a `ConstraintError`."""

    def mask(self) -> Mask:
        """A new mask of what may come next, with the end tokens where the text may end."""

    def accepts(self, tokens: Sequence[int]) -> bool:
        """Whether the bytes of these tokens may come next."""

    def advance(self, tokens: Sequence[int]) -> None: ...

    def roll_back(self, count: int) -> None: ...

    def can_end(self) -> bool: ...

    def forced_tokens(self) -> list[int]:
        """What must come next, without the trailing bytes that could merge with what follows."""

    def fork(self) -> Self: ...


class GrammarEngine(Protocol):
    def __init__(self, vocabulary: Vocabulary) -> None: ...

    def compile(self, source: GrammarSource) -> Matcher:
        """A matcher at the start of the grammar, or `GrammarError`."""


def find_forced_tokens(matcher: Matcher, vocabulary: Vocabulary) -> list[int]:
    """For engines that cannot say: the forced text's tokens, until a longer one could replace one."""
    forced = _forced_bytes(matcher, vocabulary)
    tokens, start = list(vocabulary.spell(forced) or ()), 0
    for index, token in enumerate(tokens):
        if vocabulary.has_longer(forced[start:]):
            return tokens[:index]
        start += len(vocabulary.token_bytes[token])
    return tokens


def _forced_bytes(matcher: Matcher, vocabulary: Vocabulary) -> bytes:
    forced = b""
    while len(forced) < _FORCED_BYTES and not matcher.can_end() and not is_empty(mask := matcher.mask()):
        byte = vocabulary.token_bytes[first_token(mask)][:1]
        token = vocabulary.byte_tokens[byte[0]]
        if token < 0 or not is_empty(mask & ~vocabulary.starting_with(byte)):
            break
        matcher.advance([token])
        forced += byte
    matcher.roll_back(len(forced))
    return forced
