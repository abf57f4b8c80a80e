import json

import jsonschema
import pytest

from forkwright.grammar.masks import allows, tokens_of
from forkwright.grammar.schema.reader import JsonReader
from forkwright.protocol.errors import ConstraintError

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


NOTE = record(customer_name=STRING, count=INTEGER, tags=array(STRING), mood={"enum": ["calm", "cross"]})


@pytest.fixture
def after(compiler, vocabulary):
    def after(schema, *pieces):
        guide = compiler.json_schema(schema).guide()
        for token in (token for piece in pieces for token in vocabulary.encode(piece)):
            assert allows(guide.mask(), token)
            assert not guide.advance(token)
        return guide

    return after


@pytest.fixture
def allowed(vocabulary):
    return lambda guide: {vocabulary.token_bytes[token] for token in tokens_of(guide.mask())}


@pytest.mark.parametrize("engine", ["llguidance", "xgrammar"])
@pytest.mark.parametrize("name", ["Ana", "", "$5", "(é)"])
def test_forced_tokens_are_the_tokenizers_own(compilers, vocabulary, engine, name):
    tokens = vocabulary.encode(
        json.dumps({"customer_name": name, "count": -3, "tags": ["a"], "mood": "calm"}, ensure_ascii=False)
    )
    guide, forced_count = compilers(engine).json_schema(NOTE).guide(), 0
    for index, token in enumerate(tokens):
        forced = guide.fork().fast_forward(99)
        assert forced == tokens[index : index + len(forced)]
        assert allows(guide.mask(), token)
        assert not guide.advance(token)
        forced_count += bool(forced)
    assert guide.finished
    assert forced_count >= 8


def test_a_lone_space_is_allowed_only_before_a_number(after, allowed):
    assert b" " not in allowed(after(record(a=STRING), '{"a":'))
    assert b" " in allowed(after(record(a=INTEGER), '{"a":'))


@pytest.mark.parametrize(
    ("schema", "before", "bare", "quoted"),
    [
        (record(a=array(STRING)), '{"a":', " [", b' ["'),
        ({"type": "object"}, "", "{", b'{"'),
        (array(STRING), "[", "\n", b'["'),
        (array(STRING, minItems=1), "", "[", b'["'),
    ],
)
def test_a_bare_bracket_is_taken_again_with_its_quote(
    after, allowed, vocabulary, schema, before, bare, quoted
):
    guide = after(schema, before)
    assert bare.encode() in allowed(guide)
    assert guide.advance(*vocabulary.encode(bare)) == 1 + bare.isspace()
    assert all(piece.startswith(quoted) for piece in allowed(guide))


def test_an_array_is_empty_only_if_the_model_means_it(after, allowed, vocabulary):
    assert after(array(INTEGER), "[]").finished
    assert after(record(a=array(INTEGER)), '{"a":', " []", "}").finished
    assert b"]" not in allowed(after(record(a=array(INTEGER)), '{"a":', " ["))
    guide = after(array(INTEGER), "[")
    assert guide.advance(*vocabulary.encode("\n")) == 1
    assert not {b"]", b"\n"} & allowed(guide)


@pytest.mark.parametrize(
    ("schema", "likes"),
    [
        (array({"enum": [0, 1, 2]}, minItems=3, uniqueItems=True), ["0"]),
        (array(STRING, minItems=3, maxItems=3, uniqueItems=True), ['"', ' "']),
        (array({"enum": [0, 1]}, contains={"const": 0}, maxContains=1, minItems=4, maxItems=4), ["0"]),
        (array(STRING | {"maxLength": 2}, contains={"const": "qz"}, maxItems=2), ["a"]),
        (record(n=INTEGER), ["9"]),
        (record(n=INTEGER | {"multipleOf": 10007, "minimum": 1}), ["1"]),
        (record(n={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}), ["0"]),
        (array(array(INTEGER, maxItems=1), maxItems=1), ["\n", " "]),
        (array(STRING, maxItems=0), ["\n"]),
        (record(open={"type": "boolean"}), [" ", "\n", "\t"]),
        (STRING | {"format": "time"}, [".", "0"]),
        (STRING | {"pattern": r"^\d+7$"}, ["9"]),
        (record(x={"type": "number"}, y={"type": "number"}, z={"type": "number"}), ["9", "."]),
        (record(note=STRING), [" ", '"']),
        (STRING | {"not": {"const": ""}, "maxLength": 2}, ['"']),
    ],
)
@pytest.mark.parametrize("fast_forward", [True, False])
def test_a_stubborn_model_still_ends_on_a_valid_value(compiler, generate, schema, likes, fast_forward):
    guide = compiler.json_schema(schema).guide()
    text = generate(guide, likes, budget=160, fast_forward=fast_forward)
    assert guide.finished
    jsonschema.validate(
        json.loads(text), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
    )


def test_rollbacks_are_limited(compiler, generate):
    with pytest.raises(ConstraintError, match="no rewind mends it") as failure:
        generate(compiler.regex("(?!.)[a-z]{3}").guide())
    assert failure.value.text


def test_what_may_be_rolled_back_is_not_settled(after, vocabulary):
    schema = record(a=STRING, b=array(INTEGER, uniqueItems=True))
    guide = after(schema, '{"a": "x", "b": [1, 2, 3')
    assert guide.settled == len(vocabulary.encode('{"a": "x", "b'))


@pytest.mark.parametrize("budget", [24, 25, 31, 48])
def test_a_budget_closes_a_value_that_would_run_on(compiler, generate, budget):
    guide = compiler.json_schema(NOTE).guide(close_within=budget)
    jsonschema.validate(json.loads(generate(guide, [" and", ' "'], budget=budget)), NOTE)
    assert guide.finished
    assert guide.steered


def test_an_ample_budget_changes_nothing(compiler, generate):
    grammar = compiler.json_schema(NOTE)
    guide = grammar.guide(close_within=500)
    assert generate(guide, budget=500) == generate(grammar.guide(), budget=500)
    assert not guide.steered


def test_a_fork_is_independent(after, vocabulary):
    guide = after(array(INTEGER, uniqueItems=True), "[1, ")
    clone = guide.fork()
    assert [clone.advance(token) for token in vocabulary.encode("1]")] == [0, 1]
    assert [guide.advance(token) for token in vocabulary.encode("2]")] == [0, 0]
    assert (guide.finished, clone.finished) == (True, False)


def test_a_healed_token_is_no_part_of_the_value(compiler, vocabulary, allowed):
    guide = compiler.choice(["hot", "cold"]).guide(healed=vocabulary.encode(" ")[0])
    assert {b" ", b" hot", b" cold"} <= allowed(guide)
    assert not {b"hot", b" dog"} & allowed(guide)
    guide.advance(*vocabulary.encode(" hot"))
    assert guide.finished


def test_skipping_a_free_strings_tokens_changes_no_mask(compiler, vocabulary, monkeypatch):
    free, short = {"type": "string"}, {"type": "string", "maxLength": 24}
    members = {"a": free, "b": short, "c": {"anyOf": [free, {"type": "null"}]}, "d": {"items": free}}
    grammar = compiler.json_schema({"properties": members, "required": list(members)})
    text = 'café  au   [lait] 日本語 \U0001f600 "so" 12\n{then} some more'
    value = {"a": text, "b": "twenty-four letters long", "c": text, "d": [text, "", "x y"]}
    written = json.dumps(value, ensure_ascii=False).replace("then", "\\u00abba \\ud83d\\ude00 ab")

    def masks(tokens):
        guide, seen = grammar.guide(), []
        for token in tokens:
            seen.append((guide.mask().tobytes(), guide.settled, guide.fork().fast_forward(99)))
            assert not guide.advance(token)
        return seen, sum(not step.consumed for step in guide._history.steps[1:])

    for tokens in (vocabulary.tokenize(written.encode()), vocabulary.tokenize_greedily(written.encode())):
        seen, skipped = masks(tokens)
        with monkeypatch.context() as patch:
            patch.setattr(JsonReader, "in_free_string", lambda reader, text: False)
            assert masks(tokens) == (seen, 0)
        assert skipped > 20
