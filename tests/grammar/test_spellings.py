"""Every usual spelling of a valid value is reachable, and no spelling lets an invalid value through."""

import json
import random
from fractions import Fraction
from itertools import permutations

import pytest

from forkwright.grammar.calls import CallLayout
from forkwright.grammar.masks import allows, first_token, tokens_of
from forkwright.grammar.schema.formats import FORMAT_EXAMPLES
from forkwright.protocol.tools import ToolSpec

DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
INTEGER, NUMBER, STRING = {"type": "integer"}, {"type": "number"}, {"type": "string"}
PERCENT = INTEGER | {"minimum": 0, "maximum": 100}
CHANCE = NUMBER | {"minimum": 0, "maximum": 1}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


SPELLINGS = {
    "minimum": (NUMBER | {"minimum": 0}, ["2.5e-05", "1E+3", "6.02e23", "-0.0"], ["-1e-9"]),
    "both bounds": (CHANCE, ["2.5e-05", "1e0", "85e-2", "1.000000e+00"], ["2.5", "1e1", "1.1e0"]),
    "open bound": (NUMBER | {"exclusiveMinimum": 0}, ["1e-300"], ["0e5", "1e-400"]),
    "step": (NUMBER | {"multipleOf": 0.01}, ["1.999e1", "1e-2"], ["1e-3"]),
    "integer": (INTEGER, ["1.0", "-3.00", "1e3", "2.5E+2", "1e+22"], ["1.5", "1.25e1", "1e-1"]),
    "bounded integer": (PERCENT, ["100.0", "1e2", "3.7e1", "0.0"], ["101.0", "1e3", "3.7"]),
    "draft 4": (DRAFT4 | INTEGER, ["1"], ["1.0", "1e0"]),
    "listed numbers": ({"enum": [2.5e-05, 300]}, ["2.5e-05", "0.000025", "300.0", "3e2"], ["2.5", "3e1"]),
    "long integer": (INTEGER, [str(2**128 - 1), "15511210043330985984000000"], ["1" * 41]),
    "long plain number": (
        {"type": "number", "minimum": 0},
        ["602214076000000000000000", "0.00000000000000000000000000167"],
        ["0." + "3" * 22],
    ),
    "large listed integer": (INTEGER | {"enum": [6.02e23]}, ["6.02e+23", "602e021"], ["6.02e22"]),
    "string": (STRING, [r'"Montr\u00e9al"', r'"\ud83c\uDF75 \u0041\/"'], [r'"\ud83c"', r'"\udf75\ud83c"']),
    "length": (STRING | {"minLength": 2, "maxLength": 2}, [r'"\ud83c\udf75\u00E9"'], [r'"\ud83c\udf75"']),
    "pattern": (
        STRING | {"pattern": "^[à-ÿ🍵]+$"},
        [r'"\u00e9\ud83c\udf75"'],
        [r'"\u0100"', r'"\ud83c\udf76"'],
    ),
    "negated class": (STRING | {"pattern": "^[^é]$"}, [r'"\u00e8"'], [r'"\u00e9"']),
    "format": (STRING | {"format": "iri"}, [r'"http:\/\/a.org/caf\u00e9"'], [r'"\u00e9"']),
    "enum": ({"enum": ["Montréal", "🍵"]}, [r'"Montr\u00e9al"', r'"\ud83c\udf75"'], [r'"Montr\u00e8al"']),
    "special in HTML": ({"const": "R&D/a"}, [r'"R\u0026D\/a"', '"R&D/a"'], [r'"R\u0027D/a"']),
    "key": (record(é=INTEGER), [r'{"\u00e9": 1}'], [r'{"\u00e8": 1}']),
    "key in an open object": (
        {"properties": {"é": INTEGER, "a": INTEGER}},
        [r'{"\u00e9": 1, "\u00e8": ""}'],
        [r'{"\u00e9": ""}', r'{"\u0061": ""}', r'{"é": 1, "\u00e9": 1}'],
    ),
    "nullable": (STRING | {"nullable": True, "enum": ["a"]}, ["null", '"a"'], ['"b"']),
    "not nullable": (STRING | {"nullable": False}, ['"a"'], ["null"]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_exactly_the_spellings_of_valid_values_are_accepted(compiler, name):
    schema, valid, invalid = SPELLINGS[name]
    assert list(filter(compiler.json_schema(schema).accepts, valid + invalid)) == valid


@pytest.mark.parametrize("seed", range(20))
def test_the_mask_of_a_range_of_integers_is_exact(compiler, seed):
    rng = random.Random(seed)
    low, high = sorted(rng.randint(-(10**digits), 10**digits) for digits in rng.choices(range(6), k=2))
    grammar = compiler.json_schema(INTEGER | {"minimum": low, "maximum": high})
    for value in (low - 1, low, rng.randint(low, high), high, high + 1, low + 0.5):
        for text in (f"{value}", f"{value:.1f}", f"{value:e}"):
            is_valid = low <= Fraction(text) <= high and Fraction(text).denominator == 1
            assert grammar.accepts(text, checks=False) == is_valid, text


def test_optional_keys_come_anywhere_and_required_keys_in_order(compiler):
    grammar = compiler.json_schema({"properties": {name: {} for name in "abcd"}, "required": ["d", "b"]})
    for order in ("".join(names) for count in range(5) for names in permutations("abcd", count)):
        is_valid = 0 <= order.find("b") < order.find("d")
        assert grammar.accepts(json.dumps(dict.fromkeys(order))) == is_valid, order


def test_a_key_that_only_some_cases_require_comes_anywhere(compiler):
    schema = {
        "properties": {name: {} for name in "abc"},
        "required": ["c"],
        "dependentRequired": {"a": ["b"]},
    }
    grammar = compiler.json_schema(schema)
    assert all(grammar.accepts(json.dumps(dict.fromkeys(names))) for names in permutations("abc"))
    assert not grammar.accepts('{"c": 1, "a": 1}')


@pytest.mark.parametrize("name", FORMAT_EXAMPLES)
def test_a_format_needs_no_other_engine(compilers, name):
    assert (
        compilers("llguidance").json_schema(STRING | {"format": name}).accepts(f'"{FORMAT_EXAMPLES[name]}"')
    )


def accepts_call(compiler, parameters, arguments):
    grammar = compiler.calls([ToolSpec("read", "", parameters)], CallLayout("", "", "arguments", None))
    return grammar.accepts(json.dumps({"name": "read", "arguments": arguments}))


def test_optional_arguments_come_anywhere(compiler):
    parameters = {"properties": {"path": STRING, "offset": INTEGER, "limit": INTEGER}, "required": ["path"]}
    for pairs in permutations({"path": "a", "limit": 5, "offset": 9}.items()):
        assert accepts_call(compiler, parameters, dict(pairs))


@pytest.mark.parametrize(
    ("parameters", "is_required"),
    [
        ({"properties": {"a": INTEGER}, "required": None}, False),
        ({"properties": {"a": INTEGER}, "required": True}, False),
        ({"properties": {"a": INTEGER | {"required": False}}}, False),
        ({"properties": {"a": INTEGER | {"required": True}}}, True),
        ({"properties": {"a": INTEGER}, "required": "a"}, True),
        ({"properties": {"a": INTEGER, "required": ["a"]}}, True),
        ({"type": "OBJECT", "properties": {"a": {"type": "int", "minimum": "1", "enum": []}}}, False),
        ({"properties": {"a": "integer"}, "additionalProperties": None}, False),
    ],
)
def test_a_tools_schema_may_be_written_loosely(compiler, parameters, is_required):
    assert accepts_call(compiler, parameters, {"a": 1})
    assert not accepts_call(compiler, parameters, {"a": "x"})
    assert accepts_call(compiler, parameters, {}) != is_required


@pytest.fixture
def write(vocabulary):
    """Drives a guide with a model that means `text`, and ends the value wherever it is overruled."""

    def write(guide, text):
        tokens = []
        while not guide.finished:
            written = vocabulary.join(tokens).decode()
            meant = vocabulary.encode(text[len(written) :])[:1] if text.startswith(written) else []
            options = meant + [vocabulary.byte_tokens[byte] for byte in b"}0123456789"]
            tokens.append(next(token for token in options if allows(guide.mask(), token)))
            rolled_back = guide.advance(tokens[-1])
            del tokens[len(tokens) - rolled_back :]
        return vocabulary.join(tokens).decode()

    return write


@pytest.mark.parametrize("budget", [None, 40])
@pytest.mark.parametrize(
    ("schema", "meant", "written"),
    [
        (CHANCE, "2.5e-05", "2.5e-05"),
        (CHANCE, "85", "0"),
        (NUMBER | {"maximum": 0.5}, "0.9", "0.0"),
        (INTEGER, "3.7", "3"),
        (PERCENT, "3.7", "3"),
        (PERCENT, "12.5", "12"),
        (PERCENT, "12.0", "12.0"),
        (INTEGER, "12.0\n", "12"),
        (INTEGER | {"minimum": 10}, "5.5", "50"),
        (INTEGER | {"multipleOf": 5}, "15.25", "15"),
    ],
)
def test_a_model_is_not_forced_to_add_an_exponent(compiler, write, schema, meant, written, budget):
    guide = compiler.json_schema(record(n=schema)).guide(close_within=budget)
    assert write(guide, f'{{"n": {meant}}}') == f'{{"n": {written}}}'


@pytest.mark.parametrize(
    ("schema", "prefill", "forced"),
    [
        (record(days=INTEGER | {"minimum": 0, "maximum": 7}, city=STRING), '{"days": 3', ', "city":'),
        (record(size={"enum": [128, 256]}), '{"size": 2', "56}"),
        (record(姓名=STRING, città={"const": "東京"}, n=INTEGER), '{"姓名": "a",', ' "città": "東京", "n":'),
        (record(a={"const": "R&D/b"}, b=INTEGER), '{"a":', ' "R&D/b", "b":'),
        (record(a={"enum": ["é", "\n"]}), '{"a": "', ""),
        (record(days=PERCENT, city=STRING), '{"days": 3', ""),
    ],
)
def test_other_spellings_do_not_stop_fast_forward(compiler, vocabulary, schema, prefill, forced):
    guide, tokens = compiler.json_schema(schema).after(prefill).guide(), []
    while more := guide.fast_forward(99):
        tokens += more
    assert vocabulary.join(tokens).decode() == forced


def test_a_refused_token_ends_a_number(compiler, vocabulary):
    guide = compiler.json_schema(record(n=NUMBER)).after('{"n": 12').guide()
    assert guide.advance(*vocabulary.encode("\n")) == 1
    assert vocabulary.join(tokens_of(guide.mask())) == b"}"


def test_a_settled_point_that_leads_nowhere_is_closed_within_the_budget(compiler, vocabulary):
    """`4.` may still become `4.2e1`, but `4.000` may not."""
    schema = record(m={"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 99})
    guide, tokens = compiler.json_schema(schema).guide(None, 60), []
    wanted = iter(vocabulary.encode('{"m": 4.' + "0" * 20 + " no" * 60))
    while not guide.finished:
        mask, token = guide.mask(), next(wanted)
        tokens.append(token if allows(mask, token) else first_token(mask))
        del tokens[len(tokens) - guide.advance(tokens[-1]) :]
    assert json.loads(vocabulary.join(tokens))["m"] % 7 == 0
