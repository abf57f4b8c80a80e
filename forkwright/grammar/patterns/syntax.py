"""Parses a regular expression with Python's parser, after rewriting other dialects' spellings for it."""

import contextlib
import re
from collections.abc import Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

import regex

from forkwright.protocol.errors import GrammarError

MAX_PATTERN_LENGTH = 20_000

_HIGH = r"\\u[Dd][89ABab][0-9A-Fa-f]{2}"
_LOW = r"\\u[Dd][C-Fc-f][0-9A-Fa-f]{2}"
_ESCAPE = rf"""
    {_HIGH}{_LOW} | \\[ux]\{{[0-9A-Fa-f]+\}} | \\c[A-Za-z] | \\[pP](?: \{{[\w=]+\}} | [A-Z] )
  | \\x[0-9A-Fa-f]{{2}} | \\u[0-9A-Fa-f]{{4}} | \\U[0-9A-Fa-f]{{8}} | \\N\{{[\w -]+\}}
  | \\[0-7]{{1,3}} | \\."""
_POSIX_CLASS = r"\[:[a-z]+:\]"
_MEMBER = rf"{_ESCAPE} | {_POSIX_CLASS} | ."
_RANGE = re.compile(f"({_MEMBER}) (?: - ({_MEMBER}) )?", re.DOTALL | re.VERBOSE)
_SET_OF_CHARACTERS = re.compile(rf"\\[dswDSWpP]|{_POSIX_CLASS}")
_TOKEN = rf"""
    (?P<astral> (?P<high> {_HIGH} ) \[ (?P<lows> (?: {_LOW} (?: -{_LOW} )? )++ ) \]
              | \[ (?P<highs> (?: {_HIGH} (?: -{_HIGH} )? )++ ) \] \[ \\u[Dd][Cc]00-\\u[Dd][Ff]{{3}} \] )
    # Python reads on after "[]" and "[^]", which is meant only if another "]" closes the class.
  | (?P<empty> \[\^?\] (?! \[ | (?: [^\[\]\\] | \\. )*+ \[?\] ) )
  | (?P<set> \[ (?P<negation> \^?+ )
        (?P<members> \]?+ (?: {_POSIX_CLASS} | \\. | [^\]] )*+ ) (?P<close> \]? ) )
  | (?P<reference> \\k<\w+> )
  | (?P<end> \\z )
  | (?P<escape> {_ESCAPE} )
  | (?P<name> \(\?<(?=\w) )
  | (?P<flags> \A\^\(\?[aims]+\) )
  | (?P<braces> \{{ (?: [\d,\s] | \#[^\n{{]*+\n )*+ \}} )
  | \(\?\#[^)]*+"""
_TOKENS = re.compile(_TOKEN, re.DOTALL | re.VERBOSE)
_VERBOSE_TOKENS = re.compile(rf"{_TOKEN} | \#[^\n]*", re.DOTALL | re.VERBOSE)
_VERBOSE_FLAG = re.compile(r"\(\?[aimsu]*x[aimsux]*([-:)])")
_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": r"\x21-\x7e",
    "lower": "a-z",
    "print": r"\x20-\x7e",
    "punct": r"\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e",
    "space": r" \t-\r",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_FIRST_PLACEHOLDER = 0x10F000

Node = tuple[Any, Any]
"""An operation and its argument, in the tree that Python's parser returns."""


class ParsedPattern(NamedTuple):
    nodes: list[Node]
    flags: int
    properties: dict[int, str]
    """Python has no `\\p{...}`, so each one is a private-use character in the tree, and a key here."""


@contextlib.contextmanager
def reporting_errors(pattern: str) -> Iterator[None]:
    """Convert the errors of parsing or compiling `pattern` into `GrammarError`."""
    try:
        yield
    except GrammarError:
        raise
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise GrammarError(f"{pattern[:80]!r} is not a valid regular expression: {error}") from None


def parse(pattern: str) -> ParsedPattern:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise GrammarError(f"the pattern is longer than {MAX_PATTERN_LENGTH} characters")
    dialect = _DialectRewriter(pattern)
    tree = _parser.parse(dialect.into_python())
    return ParsedPattern(
        list(tree), tree.state.flags, {code: name for name, code in dialect.placeholders.items()}
    )


class _DialectRewriter:
    def __init__(self, pattern: str) -> None:
        self.placeholders: dict[str, int] = {}
        self._pattern = pattern
        self._verbose_scopes = _VERBOSE_FLAG.findall(pattern)

    def into_python(self) -> str:
        return (_VERBOSE_TOKENS if ")" in self._verbose_scopes else _TOKENS).sub(self._token, self._pattern)

    def _token(self, found: re.Match[str]) -> str:
        match found.lastgroup:
            case "astral":
                return _astral_class(found)
            case "empty":
                return r"[\s\S]" if "^" in found[0] else r"[^\s\S]"
            case "set":
                return f"[{found['negation']}{_RANGE.sub(self._range, found['members'])}{found['close']}"
            case "reference":
                return f"(?P={found[0][3:-1]})"
            case "end":
                return r"\Z"
            case "escape":
                return self._escape(found[0])
            case "name":
                return "(?P<"
            case "flags":
                return f"{found[0][1:]}^"
            case "braces" if (
                self._verbose_scopes and re.search(r"\d", found[0]) and re.search(r"\s", found[0])
            ):
                raise GrammarError(
                    f"in verbose mode {found[0]!r:.40} is a repetition to some engines and text to others: "
                    "remove its spaces, or escape its braces"
                )
        return found[0]

    def _range(self, found: re.Match[str]) -> str:
        """Rewrite a class's member or range. Next to a set, as in `[\\w-.]`, the hyphen is literal."""
        ends = [end for end in found.groups() if end]
        hyphen = r"\-" if any(map(_SET_OF_CHARACTERS.match, ends)) else "-"
        return hyphen.join(map(self._member, ends))

    def _member(self, member: str) -> str:
        if len(member) == 1:
            return re.escape(member)
        if member.startswith("\\"):
            return self._escape(member)
        if member[2:-2] not in _POSIX:
            raise re.error(f"the class {member} is not supported")
        return _POSIX[member[2:-2]]

    def _escape(self, escape: str) -> str:
        if len(escape) == 2:
            return escape
        if escape[1] in "pP":
            name = escape if "{" in escape else f"{escape[:2]}{{{escape[2]}}}"
            return chr(self.placeholders.setdefault(name, _FIRST_PLACEHOLDER + len(self.placeholders)))
        if escape[1] == "c":
            return _code_point(ord(escape[2]) % 32)
        if escape[1:3] in ("u{", "x{"):
            return _code_point(int(escape[3:-1], 16))
        if escape[1] == "u" and len(escape) > 6:
            return _surrogate_pair(escape[:6], escape[6:])
        return escape


def _astral_class(found: re.Match[str]) -> str:
    """Rewrite a high and a low surrogate, one of them a class, as a class of the characters they encode."""
    if high := found["high"]:
        ranges = [(high, first, high, last or first) for first, last in _ranges(found["lows"])]
    else:
        ranges = [(first, r"\udc00", last or first, r"\udfff") for first, last in _ranges(found["highs"])]
    return f"[{''.join(f'{_surrogate_pair(*ends[:2])}-{_surrogate_pair(*ends[2:])}' for ends in ranges)}]"


def _ranges(surrogates: str) -> list[tuple[str, str]]:
    return re.findall(r"(\\u\w{4})(?:-(\\u\w{4}))?", surrogates)


def _surrogate_pair(high: str, low: str) -> str:
    return _code_point(ord(bytes.fromhex(high[2:] + low[2:]).decode("utf-16-be")))


def _code_point(code: int) -> str:
    if code > 0x10FFFF:
        raise re.error("a code point is above 10FFFF")
    return f"\\U{code:08x}"
