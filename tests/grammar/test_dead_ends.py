"""A mask never offers a key or a comma that no valid value can follow."""

import pytest

import forkwright as fw

INTEGER = {"type": "integer"}


def string(*patterns, **keywords):
    return {"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns], **keywords}


def closed(properties, **keywords):
    return {"type": "object", "properties": properties, "additionalProperties": False, **keywords}


@pytest.mark.parametrize(
    "empty",
    [
        string("^a+$", "^b+$"),
        string(r"\.png$", r"\.jpg$"),
        string("^(ab)+$", minLength=3, maxLength=3),
        string("^[a-z]+$", format="date"),
    ],
)
def test_a_string_that_contradicts_itself_is_not_offered(compiler, empty):
    grammar = compiler.json_schema(closed({"x": INTEGER, "y": empty}))
    assert grammar.after('{"x"')
    assert not grammar.after('{"y')
    with pytest.raises(fw.GrammarError, match="leaves no valid value"):
        compiler.json_schema(empty)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (string("^a", "b$"), "ab"),
        (string("^(?i:A)$", "^a$"), "a"),
        (string("^(a?)*$", "^(aa)+$", minLength=3), "aaaa"),
        (string(r"^\p{Lu}+$", "É", minLength=2), "AÉ"),
        (string("^[ab]+$", "b", minLength=300), "b" * 300),
    ],
    ids=range(5),
)
def test_patterns_with_a_common_match_keep_it(compiler, schema, value):
    assert compiler.json_schema(schema).accepts(f'"{value}"')


@pytest.mark.parametrize(("pattern", "has_others"), [("^a$", False), ("^[ab]$", False), ("^[abc]$", True)])
def test_a_key_pattern_offers_more_keys_only_if_it_has_some(compiler, pattern, has_others):
    schema = closed({"a": INTEGER, "b": INTEGER}, patternProperties={pattern: {"minimum": 1}})
    grammar = compiler.json_schema(schema)
    assert bool(grammar.after('{"a": 1, "b": 2,')) == has_others
    assert grammar.accepts('{"a": 1, "b": 2}')
    assert not grammar.accepts('{"a": 0}')
