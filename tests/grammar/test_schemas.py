import json

import pytest

from forkwright.grammar import GrammarError

DRAFT4 = "http://json-schema.org/draft-04/schema#"
DRAFT7 = "http://json-schema.org/draft-07/schema#"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
TREE = {"type": "object", "properties": {"next": {"$ref": "#"}}, "additionalProperties": False}

MASKED = {
    "allOf": ({"allOf": [INTEGER | {"maximum": 41}, {"minimum": 40}]}, [40, 41], [39, 42, 40.5]),
    "not": (INTEGER | {"minimum": 0, "maximum": 1, "not": {"enum": [0]}}, [1], [0]),
    "oneOf": ({"oneOf": [INTEGER | {"minimum": 0, "maximum": 2}, {"enum": [2, 7]}]}, [1, 7], [2]),
    "dependencies": (
        {"$schema": DRAFT7, "properties": {"a": {}, "b": {}}, "dependencies": {"a": ["b"]}},
        [{"a": 1, "b": 1}, {"b": 1}],
        [{"a": 1}],
    ),
    "draft 4 bounds": ({"$schema": DRAFT4, **INTEGER, "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "tuple": ({"items": [INTEGER], "additionalItems": False}, [[1], []], [["a"], [1, 1]]),
    "recursion": (TREE, [{"next": {"next": {}}}], [{"next": 1}]),
    "unanchored": (STRING | {"pattern": "^bin-[0-9]"}, ["bin-1", "bin-1 x"], ["bin-", "a bin-1"]),
    "pattern and length": (STRING | {"pattern": "^[a-z]+$", "maxLength": 4}, ["abcd"], ["abcde", "A"]),
    "characters, not bytes": (STRING | {"maxLength": 2}, ["🦔é", '"\n'], ["abc"]),
    "huge maxLength": (STRING | {"maxLength": 2**40}, ["", "abc"], [1]),
    "escapes": ({"enum": ['a"b\\c\n', "é🦔"]}, ['a"b\\c\n', "é🦔"], ["a"]),
    "empty object": ({"type": "object", "additionalProperties": False}, [{}], [{"a": 1}]),
    "64 bits": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1], [2**63]),
    "long minimum": (INTEGER | {"minimum": 10**30}, [10**30], []),
    "contains": ({"contains": {"const": 7}, "maxItems": 3}, [[7], [0, 0, 7]], [[0, 0, 0], []]),
    "unevaluated": (
        {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
        [{"a": 1}],
        [{"b": 1}],
    ),
    "listed fractions": ({"enum": [0, 0.5, 1, -2.0]}, [0, 0.0, 0.5, 1, 1.0, -2, -2.0], [1.5, -1.5, 0.4, 2.0]),
    "listed integers": (INTEGER | {"enum": [1.0, 2]}, [1, 2, 1.0], [1.5]),
    "starts of bounds": ({"minimum": -9.99, "maximum": 2.05}, [-9.9, 2.0, 2.05], [-10.0, 2.1]),
    "parts in any order": (
        {"allOf": [{"properties": {"a": INTEGER}}, {"properties": {"b": INTEGER}}], "required": ["a", "b"]},
        [{"a": 1, "b": 2}, {"b": 2, "a": 1}],
        [{"b": 2}],
    ),
    "hyphen beside a class": (
        STRING | {"pattern": r"^[\w-.]+@[+-\d]$"},
        ["a-b.c@-", "a@1"],
        ["a,b@1", "a@,"],
    ),
    "posix class": (STRING | {"pattern": "^[[:upper:][:digit:]]+$"}, ["A1"], ["a", ":]"]),
    "uuid4": (STRING | {"format": "uuid4"}, ["9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"], ["1"]),
    "email": (STRING | {"format": "email"}, ["a" * 64 + "@b.org"], ["a" * 65 + "@b.org"]),
    "long digits": (STRING | {"pattern": r"^\d+-\d{30}$"}, ["1-" + "9" * 30], ["9" * 41 + "-" + "9" * 30]),
    "tracking number": (STRING | {"pattern": "^[0-9]+$"}, ["9400111899223197428490"], ["9a"]),
    "posix punctuation": (STRING | {"pattern": "^[[:punct:][:cntrl:]]+$"}, ["!/:@[`{~\n"], ["a", " ", "0"]),
    "unknown format": (STRING | {"format": "shoe-size"}, ["x"], [1]),
    "many optional": ({"properties": {f"p{i}": INTEGER for i in range(600)}}, [{"p599": 1}], [{"p0": ""}]),
}
CHECKED = {
    "if": (
        {"if": {"properties": {"k": {"const": 1}}}, "then": {"required": ["a"]}, "else": {"required": ["b"]}},
        [{"k": 1, "a": 0}, {"k": 2, "b": 0}],
        [{"k": 1, "b": 0}, {"k": 2, "a": 0}],
    ),
    "uniqueItems": ({"uniqueItems": True}, [[1, True], [[1], [2]]], [[1, 1.0], [{"a": 1}, {"a": 1}]]),
    "multipleOf": (INTEGER | {"multipleOf": 10007}, [20014, -10007, 0], [20015]),
    "prices": ({"multipleOf": 0.01}, [19.99, 0.07, 5], [19.995]),
    "counts": (
        {"minProperties": 1, "maxProperties": 1, "properties": {"a": {}}},
        [{"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "calendar": (STRING | {"format": "date"}, ["2024-02-29"], ["2023-02-29"]),
    "look-ahead": (STRING | {"pattern": r"^(?=.*\d)\w+$"}, ["a1"], ["ab"]),
    "open bound": ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.25}, [0.25, 0.001], [0, 0.3]),
}


@pytest.mark.parametrize("name", MASKED | CHECKED)
def test_keywords_hold_both_ways(compiler, name):
    schema, valid, invalid = (MASKED | CHECKED)[name]
    grammar = compiler.json_schema(schema)
    texts = [json.dumps(value, ensure_ascii=False) for value in valid + invalid]
    assert [text for text in texts if grammar.accepts(text, checks=name in CHECKED)] == texts[: len(valid)]


@pytest.mark.parametrize(
    ("inner", "is_open"),
    [
        ({"properties": {"a": {}}}, False),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, False),
        ({"type": "object"}, True),
        ({"type": "object", "properties": {}}, True),
        ({"properties": {"a": {}}, "additionalProperties": INTEGER}, True),
        ({"properties": {"a": {}}, "minProperties": 2}, True),
    ],
)
def test_undeclared_properties_can_be_left_out(compiler, inner, is_open):
    schema, text = {"items": inner}, '[{"a": 1, "x": 2}]'
    assert compiler.json_schema(schema).accepts(text)
    assert compiler.json_schema(schema, declared_only=True).accepts(text) == is_open


def test_many_optional_properties_come_in_any_order_but_once(compiler, generate):
    members = {name: {"const": index} for index, name in enumerate(["a", "ab", 'q"é', *"cdefgh"])}
    grammar = compiler.json_schema({"type": "object", "properties": members, "additionalProperties": False})
    assert grammar.accepts('{"h": 8, "q\\"é": 2, "a": 0}')
    assert not grammar.accepts('{"h": 0}')
    assert not grammar.accepts('{"h": 8, "h": 8}')
    pairs = json.loads(generate(grammar.guide(), likes=['{"', "a", ","]), object_pairs_hook=list)
    assert sorted(name for name, _ in pairs) == sorted(members)


@pytest.mark.parametrize(
    "text", ['{"a":1}', '{"a": 1 }', " {}", '{"a": 1, "a": 2}', '"\t"', '"\\ud800"', "1e999", "9" * 41, "NaN"]
)
def test_any_json_is_sound_and_has_one_layout(compiler, text):
    assert not compiler.json_schema(True).accepts(text)


@pytest.mark.parametrize(
    ("member", "keyword"),
    [
        ({"type": "whole"}, "type"),
        (INTEGER | {"minimum": 8, "maximum": 2}, "maximum"),
        (STRING | {"pattern": "^a{5}$", "maxLength": 2}, "maxLength"),
        ({"type": "array", "items": {"type": "boolean"}, "minItems": 3, "uniqueItems": True}, "uniqueItems"),
        ({"maxLength": -1}, "maxLength"),
        ({"pattern": "("}, "pattern"),
        ({"$ref": "#/nowhere"}, "$ref"),
        ({"$ref": "urn:elsewhere"}, "$ref"),
        ({"$ref": "#/properties/a~1b"}, "$ref"),
        ({"items": 3}, "items"),
        ({"enum": [float("nan")]}, "enum"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(compiler, member, keyword):
    with pytest.raises(GrammarError) as refusal:
        compiler.json_schema({"type": "object", "properties": {"a/b": member}, "required": ["a/b"]})
    assert (refusal.value.keyword, refusal.value.pointer) == (keyword, f"/properties/a~1b/{keyword}")


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (False, "no value"),
        ("{}", "object or a boolean"),
        ({"const": {1, 2}}, "not JSON"),
        ({"const": "\ud800"}, "surrogate"),
        (nested(200), "too deep"),
        ({"enum": list(range(200_000))}, "too large"),
        ({"description": "x" * 2_000_000}, "too large"),
        (STRING | {"format": "date", "maxLength": 4}, "no valid value"),
        ({"type": "number", "minimum": 0.5, "maximum": 1, "multipleOf": 5}, "no valid value"),
        (TREE | {"required": ["next"]}, "no valid value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused(compiler, schema, message):
    with pytest.raises(GrammarError, match=message):
        compiler.json_schema(schema)
