"""Describes how a model writes a block of tool calls."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from forkwright.grammar.patterns import literal

ID = "{id}"
"""Stands for a call's id in the text around a tool's name. The model chooses it, and it is discarded."""
WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
"""JSON's words and Python's, each with its JSON."""


class CallLayout(NamedTuple):
    """Calls that are JSON objects, with a name and arguments.

    A block is `before`, the JSON, then `after`. The JSON is one call if `most` is None, and otherwise an
    array of 1 to `most` calls.
    """

    before: str = ""
    after: str = ""
    arguments_key: str = "arguments"
    most: int | None = None
    may_state_type: bool = False
    """Whether a call may start with `"type": "function"`."""


class Notation(Struct, frozen=True):
    """How values are written. Numbers and brackets are always JSON's."""

    commas: tuple[str, ...] = (", ", ",")
    colons: tuple[str, ...] = (": ", ":")
    has_python_words: bool = False
    has_python_strings: bool = False
    raw_quote: str = ""
    """If set, strings stand between two of these with no escapes, and keys have no quotes."""


JSON = Notation()
PYTHON = Notation(has_python_words=True, has_python_strings=True)
"""Python's literals as well as JSON's, since a template may write a list with `tojson` or without."""


class Wrapper(NamedTuple):
    opening: str
    closing: str


class Keywords(Struct, frozen=True):
    """Arguments that are written one by one: `before_key`, the key, then the value in a wrapper."""

    before_key: str
    value: Wrapper
    texts: tuple[Wrapper, ...] = ()
    """The wrappers for a string that is written as it is, with no quotes or escapes."""
    separators: tuple[str, ...] = ("",)

    @property
    def after_key(self) -> str:
        """The character that ends a key."""
        return self.value.opening[0]


class CallSyntax(Struct, frozen=True, kw_only=True):
    """Calls in any other syntax. Each tuple lists alternatives.

    A block is `before`, one call (or 1 to `most`, with separators), then `after`. A call is the tool's name
    with the text around it, the arguments, then an ending. The lexer is greedy and never backtracks, so where
    two parts may both come next, neither may be the start of the other.
    """

    before: str = ""
    before_name: tuple[str, ...] = ("",)
    after_name: tuple[str, ...] = ("",)
    keywords: Keywords | None = None
    """None if the arguments are one object in the notation."""
    notation: Notation = JSON
    endings: tuple[str, ...] = ("",)
    separators: tuple[str, ...] = ("",)
    after: str = ""
    most: int | None = None

    def markers(self) -> list[str]:
        """All of its fixed texts, in which control tokens may occur."""
        texts = [
            self.before,
            *self.before_name,
            *self.after_name,
            *self.endings,
            *self.separators,
            self.after,
        ]
        if keywords := self.keywords:
            texts += [keywords.before_key, *keywords.value, *(text for one in keywords.texts for text in one)]
        return [*texts, self.notation.raw_quote]


def any_of(texts: Iterable[str], has_id: bool = False) -> str:
    """A regex for one of the texts, longest first, that both Python and llguidance read."""
    parts = (text.split(ID) if has_id else [text] for text in sorted(texts, key=len, reverse=True))
    return f"(?:{'|'.join('[0-9A-Za-z]{1,32}'.join(map(literal, each)) for each in parts)})"
