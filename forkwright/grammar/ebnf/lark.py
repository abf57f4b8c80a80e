"""Checks a Lark grammar before llguidance compiles it: its size, and the features that are refused.

llguidance reports syntax errors, so the rules are read here only as far as measuring them needs.
"""

import contextlib
import json
import re
from typing import Any

from forkwright.grammar.ebnf.rules import (
    NO_TOKENS,
    Item,
    RuleBuilder,
    RuleError,
    error_at,
    parse_count,
    shortest_lengths,
)
from forkwright.grammar.patterns.matching import measure
from forkwright.grammar.patterns.syntax import reporting_errors
from forkwright.protocol.errors import GrammarError

_STRING = r'" (?: [^"\\\n] | \\. )*+ "'
_REGEX = r"/ (?: [^/\\] | \\. )++ /"
_TOKEN = re.compile(
    rf"""(?: \s | (?: \# | // ) [^\n]* )*+
    (?: (?P<definition> [?!]{{0,2}} (?P<defined> [\w-]++ ) (?: ::_ )? (?: \.\d+ )? [ \t]*+
            (?: \[ (?P<options> (?: {_STRING} | {_REGEX} | [^\[\]"/] )*+ ) \] )? [ \t]*+ : (?!:) )
      | (?P<skipped> -> [ \t]*+ [\w-]+ | %if [^\n|]* | :: \w+ (?: \( [^()\n]*+ \) )? )
      | (?P<name> [\w-]+ )
      | (?P<string> {_STRING} i? )
      | (?P<regex> (?P<pattern> {_REGEX} ) (?P<flags> [imslux]* ) )
      | (?P<counts> \{{ [\d, \t]*+ \}} | ~ [ \t]*+ \d+ (?: [ \t]*+ \.\. [ \t]*+ \d+ )? )
      | (?P<json> % (?: json | regex | int_ranges | llguidance ) \s*+ )
      | (?P<directive> % (?: import | declare | ignore ) )
      | (?P<mark> . | \Z ) )""",
    re.ASCII | re.DOTALL | re.VERBOSE,
)
_OPTION_NAME = re.compile(rf"{_STRING} | {_REGEX} | (?P<name> \w+ )", re.DOTALL | re.VERBOSE)
_REFUSED_RULE_OPTIONS = {
    "stop": "it hides generated text; use suffix or lazy",
    "max_tokens": "it prevents rollback",
    "temperature": "it would be ignored",
}
_GRAMMAR_OPTIONS = {"no_forcing", "allow_initial_skip", "ignore_once"}
_FAULTS = {
    '"': "the string is not closed",
    "/": "the regular expression is not closed",
    "<": NO_TOKENS,
    "~": "negation is not supported, since it would match control tokens and bytes that are not UTF-8",
}


def check_lark(text: str) -> None:
    """Raise `GrammarError` if the grammar is too large or uses a feature that is refused."""
    builder, position = RuleBuilder("start"), 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        assert token
        try:
            position = _read_json(token, builder) if token["json"] else _read_token(token, builder)
        except (RuleError, GrammarError) as error:
            raise error_at(text, token.start(str(token.lastgroup)), "Lark", error) from None
    named = {item.symbol for rule in builder.rules.values() for sequence in rule for item in sequence}
    imported = {symbol: [[Item("a")]] for symbol in named if isinstance(symbol, int)}
    shortest_lengths(imported | builder.rules)


def _read_token(token: re.Match[str], builder: RuleBuilder) -> int:
    """Pass one token to the builder, and return its end."""
    match token.lastgroup:
        case "definition":
            _check_rule_options(token["options"] or "")
            builder.define(token["defined"])
        case "directive":
            builder.define(f"%{token.start()}")
        case "name":
            builder.refer(token["name"])
        case "string":
            builder.add(Item(token["string"][1:-1]))
        case "regex":
            size = _regex_size("(?x)" * ("x" in token["flags"]) + token["pattern"][1:-1])
            builder.add(Item("a", size, size))
        case "counts":
            least, *most = [digits.strip() for digits in re.split(r",|\.\.", token["counts"].strip("~{}"))]
            last = most[-1] if most else least
            builder.repeat(parse_count(least or "0"), parse_count(last) if last else None)
        case "mark":
            _read_mark(token["mark"], builder)
    return token.end()


def _read_mark(mark: str, builder: RuleBuilder) -> None:
    match mark:
        case "|":
            builder.add_alternative()
        case "?" | "*" | "+":
            builder.apply_operator(mark)
        case "(" | "[":
            builder.open_group()
        case ")":
            builder.close_group()
        case "]":
            builder.close_group()
            builder.apply_operator("?")
        case _ if mark in _FAULTS:
            raise RuleError(_FAULTS[mark])


def _read_json(token: re.Match[str], builder: RuleBuilder) -> int:
    """Skip the JSON that follows a keyword such as `%json`, and return its end."""
    keyword = token["json"].strip()
    try:
        value, end = json.JSONDecoder(object_hook=_measure_patterns).raw_decode(token.string, token.end())
    except GrammarError:
        raise
    except (ValueError, RecursionError) as error:
        raise RuleError(f"{keyword} must be followed by JSON: {error}") from None
    if keyword != "%llguidance":
        builder.add(Item("a"))
    elif isinstance(value, dict) and (refused := value.keys() - _GRAMMAR_OPTIONS):
        raise RuleError(f"the option {min(refused)!r:.60} is not supported")
    return end


def _check_rule_options(options: str) -> None:
    for name in _OPTION_NAME.findall(options):
        if name in _REFUSED_RULE_OPTIONS:
            raise RuleError(f"the option {name} is not supported: {_REFUSED_RULE_OPTIONS[name]}")


def _measure_patterns(schema: dict[str, Any]) -> dict[str, Any]:
    keyed = schema.get("patternProperties")
    for pattern in [schema.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]:
        if isinstance(pattern, str):
            _regex_size(pattern)
    return schema


def _regex_size(pattern: str) -> int:
    """Count a regex's items, or raise `GrammarError` if it is too large.

    The syntax is Rust's, where a count may hold spaces. What Python cannot parse is left to the limits of
    llguidance and of the compile worker.
    """
    unspaced = re.sub(r"\{[\d,\s]+\}", lambda counts: "".join(counts[0].split()), pattern)
    with reporting_errors(pattern), contextlib.suppress(re.error):
        return measure(unspaced).size
    return 1
