"""The interface that each grammar engine's adapter implements."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, Self

from forkwright.grammar.masks import first_token, is_empty
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import GrammarError
from forkwright.protocol.step import Mask

ITEM_SEPARATOR = ", "
KEY_SEPARATOR = ": "
"""The separators of `json.dumps`. Fixing them prevents endless whitespace and forces more tokens."""

NO_TEXT = "the constraint admits no text that this model can write"

_MAX_FORCED_BYTES = 256


class FatalCompileError(GrammarError):
    """A compilation crashed, timed out or admits no text, so no fallback engine or plan is tried."""


class GrammarSource(NamedTuple):
    """The input to an engine's compiler."""

    kind: Literal["json_schema", "regex", "ebnf", "lark"]
    text: str
    before: str = ""
    after: str = ""
    """`before` and `after` are literal text around the JSON, for `json_schema` only."""
    may_hang: bool = False
    """Whether it has parts whose compilation llguidance does not bound, such as intersections of automata."""


class Matcher(Protocol):
    """An engine's parse state in a grammar.

    It consumes text tokens only, never end tokens. A failure inside the engine raises `ConstraintError`.
    """

    def mask(self) -> Mask:
        """The bitmask of allowed next tokens. It includes the end tokens if the text may end here."""

    def accepts(self, tokens: Sequence[int]) -> bool:
        """Whether the bytes of these tokens may come next. The state does not change."""

    def advance(self, tokens: Sequence[int]) -> None: ...

    def rollback(self, count: int) -> None: ...

    def can_end(self) -> bool: ...

    def forced_tokens(self) -> list[int]:
        """The tokens to fast-forward, less any trailing bytes that could merge with what follows."""

    def fork(self) -> Self: ...


class GrammarEngine(Protocol):
    def __init__(self, vocabulary: Vocabulary) -> None: ...

    def compile(self, source: GrammarSource) -> Matcher:
        """Return a matcher at the start of the grammar, or raise `GrammarError`."""


def find_forced_tokens(
    matcher: Matcher, vocabulary: Vocabulary, next_mask: Callable[[], Mask] | None = None
) -> list[int]:
    """Compute fast-forward tokens for an engine that has no such call.

    Tokenizes the forced bytes, and stops at the first token that a longer token could replace. `next_mask`
    stands in for the matcher's own masks.
    """
    forced = _forced_bytes(matcher, vocabulary, next_mask or matcher.mask)
    tokens, start = list(vocabulary.tokenize(forced) or ()), 0
    for index, token in enumerate(tokens):
        if vocabulary.has_longer(forced[start:]):
            return tokens[:index]
        start += len(vocabulary.token_bytes[token])
    return tokens


def _forced_bytes(matcher: Matcher, vocabulary: Vocabulary, next_mask: Callable[[], Mask]) -> bytes:
    """The bytes that every continuation starts with. The matcher is rolled back afterwards."""
    forced = b""
    while len(forced) < _MAX_FORCED_BYTES and not matcher.can_end() and not is_empty(mask := next_mask()):
        byte = vocabulary.token_bytes[first_token(mask)][:1]
        token = vocabulary.byte_tokens[byte[0]]
        if token < 0 or not is_empty(mask & ~vocabulary.starting_with(byte)):
            break
        matcher.advance([token])
        forced += byte
    matcher.rollback(len(forced))
    return forced
