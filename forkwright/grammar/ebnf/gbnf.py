"""Reads GBNF, llama.cpp's grammar format, and the spellings that xgrammar adds to it.

llama.cpp ends a rule at most line breaks, and xgrammar only at the next rule. The second reading is used,
since it gives the same rules wherever the first succeeds.
"""

import re

from forkwright.grammar.ebnf.rules import (
    NO_TOKENS,
    CharacterClass,
    Item,
    RuleBuilder,
    RuleError,
    Rules,
    error_at,
    parse_count,
    pruned,
)
from forkwright.protocol.errors import GrammarError

_TOKEN = re.compile(
    r"""(?: \s | \#[^\r\n]* )*+
    (?: (?P<definition> (?P<defined> [\w.-]++ ) (?P<attributes> \[[\w ,=".+-]{1,200}\] )? \s*+ ::= )
      | (?P<name> [\w.-]+ )
      | (?P<string> " (?: [^"\\] | \\. )*+ " )
      | (?P<set> \[ (?: [^\]\\] | \\. )*+ \] )
      | (?P<counts> \{ \s*+ (?P<least> \d+ ) \s*+
            (?: (?P<comma> , ) \s*+ (?: (?P<most> \d+ ) | -1 )? \s*+ )? \} )
      | (?P<mark> \(= | . | \Z ) )""",
    re.ASCII | re.DOTALL | re.VERBOSE,
)
_CHARACTER = r"\\x[0-9A-Fa-f]{1,2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|."
_CHARACTERS = re.compile(_CHARACTER, re.DOTALL)
_RANGES = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = dict(zip("tnrabfve0", "\t\n\r\a\b\f\v\x1b\0", strict=True)) | {
    c: c for c in "\\\"'[]-^$.*+?(){}|/"
}
_ANY_CHARACTER = CharacterClass.of([], negated=True)
_TEXT_MACROS = {"Regex", "Substring", "TagDispatch"}
_TOKEN_MACROS = {"Token", "ExcludeToken", "TokenTagDispatch"}
_FAULTS = {
    '"': "the string is not closed",
    "[": "the character class is not closed",
    "{": "expected a repetition such as {2}, {2,} or {2,5}",
    "<": NO_TOKENS,
    "!": NO_TOKENS,
}


def read_gbnf(text: str) -> Rules | None:
    """Parse a grammar, or raise `GrammarError`.

    Returns None if it uses xgrammar's macros or rule attributes, which only xgrammar can read.
    """
    return _GbnfReader(text).read()


class _GbnfReader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._builder = RuleBuilder("root")
        self._names: set[str] = set()
        self._unclosed: list[re.Match[str]] = []
        self._position = 0

    def read(self) -> Rules | None:
        try:
            if self._scan_names():
                return None
            for token in _TOKEN.finditer(self._text):
                self._read_token(token)
        except RuleError as error:
            raise error_at(self._text, self._position, "GBNF", error) from None
        if "root" not in self._names:
            raise GrammarError("the GBNF grammar has no rule named root")
        return pruned(self._builder.rules)

    def _scan_names(self) -> bool:
        """Collect the names of the rules, and return whether the grammar needs xgrammar's own parser."""
        macros: dict[str, int] = {}
        has_attributes = False
        for token in _TOKEN.finditer(self._text):
            if token["defined"]:
                self._names.add(token["defined"])
                has_attributes |= bool(token["attributes"])
            elif token["name"] in _TEXT_MACROS or token["name"] in _TOKEN_MACROS:
                macros.setdefault(token["name"], token.start("name"))
            elif token["mark"] in _FAULTS:
                self._position = token.start("mark")
                raise RuleError(_FAULTS[token["mark"]])
        needs_xgrammar = has_attributes or bool(macros.keys() - self._names)
        if needs_xgrammar and (by_token := macros.keys() & _TOKEN_MACROS):
            self._position = min(macros[name] for name in by_token)
            raise RuleError(NO_TOKENS)
        return needs_xgrammar

    def _read_token(self, token: re.Match[str]) -> None:
        kind = str(token.lastgroup)
        self._position = token.start(kind)
        match kind:
            case "definition":
                self._end_rule()
                self._builder.define(token["defined"])
            case "name":
                self._read_name(token[kind])
            case "string":
                self._builder.add(Item(_string(token[kind][1:-1])))
            case "set":
                self._builder.add(Item(_character_class(token[kind][1:-1])))
            case "counts":
                most = token["most"] if token["comma"] else token["least"]
                self._builder.repeat(parse_count(token["least"]), parse_count(most) if most else None)
            case _:
                self._read_mark(token)

    def _read_name(self, word: str) -> None:
        """A dot is any character, unless it is part of a rule's name, as xgrammar allows."""
        for name in [word] if word in self._names else re.findall(r"\.|[^.]+", word):
            if name in self._names:
                self._builder.refer(name)
            elif name == ".":
                self._builder.add(Item(_ANY_CHARACTER))
            else:
                raise RuleError(f"the rule {name!r:.60} is not defined")

    def _read_mark(self, token: re.Match[str]) -> None:
        match mark := token["mark"]:
            case "|":
                self._builder.add_alternative()
            case "?" | "*" | "+":
                self._builder.apply_operator(mark)
            case "(" | "(=":
                self._builder.open_group()
                self._unclosed.append(token)
            case ")":
                self._builder.close_group()
                if self._unclosed.pop()["mark"] == "(=":  # xgrammar's hint of what follows a rule.
                    self._builder.repeat(0, 0)
            case "":
                self._end_rule()
            case _:
                raise RuleError(f"unexpected {mark!r}")

    def _end_rule(self) -> None:
        if self._unclosed:
            self._position = self._unclosed[-1].start("mark")
            raise RuleError("the parenthesis is not closed")


def _string(body: str) -> str:
    codes = [_code_point(character) for character in _CHARACTERS.findall(body)]
    try:  # The round trip joins surrogate pairs.
        return "".join(map(chr, codes)).encode("utf-16", "surrogatepass").decode("utf-16")
    except (ValueError, OverflowError):
        raise RuleError("the string holds an escape that is no Unicode character") from None


def _character_class(body: str) -> CharacterClass | str:
    if not body:
        return ""  # llama.cpp skips an empty class.
    negated = body.startswith("^")
    ranges = _RANGES.findall(body, pos=negated)
    return CharacterClass.of(
        ((_code_point(first), _code_point(last or first)) for first, last in ranges), negated
    )


def _code_point(character: str) -> int:
    if len(character) == 1:
        return ord(character)
    if len(character) > 2:
        return int(character[2:], 16)
    if character[1] in "xuU":
        raise RuleError(f"the escape {character} has too few hex digits")
    if character[1] not in _ESCAPES:
        raise RuleError(f"unknown escape {character}")
    return ord(_ESCAPES[character[1]])
