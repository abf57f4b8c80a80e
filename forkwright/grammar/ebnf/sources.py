"""Tells GBNF from Lark, and writes a grammar in the syntax that each engine reads as intended."""

import json
import re
from collections.abc import Callable, Iterator

from forkwright.grammar.ebnf.gbnf import read_gbnf
from forkwright.grammar.ebnf.lark import check_lark
from forkwright.grammar.ebnf.loops import without_nested_loops
from forkwright.grammar.ebnf.recursion import non_recursive, without_right_recursion
from forkwright.grammar.ebnf.rules import CharacterClass, Item, Rules
from forkwright.grammar.engines.base import GrammarSource

_LARK_START = re.compile(
    r"""(?: \s | (?: \# | // ) [^\r\n]* )*+
    (?: % | [?!]* [\w.-]++ (?: ::_ )? (?: [\[{] [^\n]*? [\]}] )? [ \t]*+ : (?! [:=] ) )""",
    re.VERBOSE,
)

_Symbol = str | CharacterClass | int


def _is_lark(text: str) -> bool:
    """Whether the first statement is Lark's: a directive, or a rule defined with `:` rather than `::=`."""
    return bool(_LARK_START.match(text))


def grammar_sources(text: str, engine: str) -> Iterator[GrammarSource]:
    """A GBNF or Lark grammar translated for an engine, if it can take it. Raises `GrammarError`."""
    text = text.removeprefix("\ufeff")
    if _is_lark(text):
        check_lark(text)
        if engine == "llguidance":
            yield GrammarSource("lark", text, may_hang=True)
        return
    rules = read_gbnf(text)
    if engine == "xgrammar":
        yield GrammarSource("ebnf", text if rules is None else _xgrammar_text(rules), may_hang=True)
    elif engine == "llguidance" and rules is not None:
        yield GrammarSource("lark", _lark_text(rules), may_hang=True)


def _xgrammar_text(rules: Rules) -> str:
    """Write the rules with no negated class and no `\\x`, which xgrammar reads differently from llama.cpp."""

    def write(symbol: _Symbol) -> str:
        if isinstance(symbol, str):
            return f'"{"".join(_escape(ord(character)) for character in symbol)}"'
        return f"r{symbol}" if isinstance(symbol, int) else _class(symbol)

    return "root ::= r0\n" + "".join(f"r{rule} ::= {_body(rules[rule], write)}\n" for rule in rules)


def _lark_text(rules: Rules) -> str:
    """Write the rules so that llguidance's lexer, which is greedy, never has to choose where a terminal ends.

    A grammar without recursion becomes one terminal. In any other, each terminal is one character.
    """
    if len(non_recursive(rules)) < len(rules):
        return _lark_by_characters(without_nested_loops(without_right_recursion(rules)))
    return "start: R0\n" + "".join(f"R{rule}: {_body(rules[rule], _lark_terminal)}\n" for rule in rules)


def _lark_by_characters(rules: Rules) -> str:
    """A rule's one-character alternatives share a terminal, since each one adds to the parser's work."""
    characters = _one_character_rules(rules)

    def write(symbol: _Symbol) -> str:
        if isinstance(symbol, str):
            return f"({' '.join(map(_lark_terminal, symbol))})"
        return f"r{symbol}" if isinstance(symbol, int) else _lark_terminal(symbol)

    lines = ["start: r0"]
    for rule, alternatives in rules.items():
        single = [sequence for sequence in alternatives if _is_character(sequence, characters)]
        longer = [sequence for sequence in alternatives if not _is_character(sequence, characters)]
        lines += [f"R{rule}: {_body(single, _lark_terminal)}"] if single else []
        lines += [
            f"r{rule}: {' | '.join(filter(None, [f'R{rule}' if single else '', _body(longer, write)]))}"
        ]
    return "\n".join(lines)


def _one_character_rules(rules: Rules) -> set[int]:
    found: set[int] = set()
    for rule in non_recursive(rules):
        if all(_is_character(sequence, found) for sequence in rules[rule]):
            found.add(rule)
    return found


def _is_character(sequence: list[Item], one_character_rules: set[int]) -> bool:
    match sequence:
        case [Item(str(text), 1, 1)]:
            return len(text) == 1
        case [Item(symbol, 1, 1)]:
            return isinstance(symbol, CharacterClass) or symbol in one_character_rules
    return False


def _lark_terminal(symbol: _Symbol) -> str:
    if isinstance(symbol, str):
        return json.dumps(symbol, ensure_ascii=False).replace("\x7f", "\\u007f")
    return f"R{symbol}" if isinstance(symbol, int) else f"/{_class(symbol)}/"


def _body(alternatives: list[list[Item]], write: Callable[[_Symbol], str]) -> str:
    return " | ".join(
        " ".join(write(item.symbol) + _quantifier(item) for item in sequence) or '""'
        for sequence in alternatives
    )


def _quantifier(item: Item) -> str:
    operators = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}
    return operators.get((item.least, item.most), f"{{{item.least},{item.most or ''}}}")


def _class(characters: CharacterClass) -> str:
    return f"[{''.join(f'{_escape(first)}-{_escape(last)}' for first, last in characters.ranges)}]"


def _escape(code: int) -> str:
    return chr(code) if chr(code).isalnum() else f"\\U{code:08x}"
