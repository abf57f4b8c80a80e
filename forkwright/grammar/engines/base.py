"""What every grammar engine offers."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, Self

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask

ITEM_SEPARATOR = ", "
KEY_SEPARATOR = ": "
"""JSON has the white space of `json.dumps` and no other, so it cannot run away, and more text is forced."""


class Source(NamedTuple):
    """A constraint as an engine reads it."""

    kind: Literal["json_schema", "regex", "ebnf"]
    text: str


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


class Engine(Protocol):
    def __init__(self, vocabulary: Vocabulary) -> None: ...

    def compile(self, source: Source) -> Matcher:
        """A matcher at the start of the grammar, or `GrammarError`."""


def unmergeable_tokens(forced: bytes, vocabulary: Vocabulary) -> list[int]:
    """The tokens of forced text, up to the first that a longer token could replace."""
    tokens = list(vocabulary.spell(forced) or ())
    start = 0
    for index, token in enumerate(tokens):
        if vocabulary.has_longer(forced[start:]):
            return tokens[:index]
        start += len(vocabulary.token_bytes[token])
    return tokens
