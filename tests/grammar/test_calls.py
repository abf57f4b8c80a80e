import json

import jsonschema
import pytest

from forkwright.grammar import GrammarError
from forkwright.grammar.calls import CallLayout
from forkwright.grammar.masks import allows
from forkwright.protocol.tools import ToolSpec

BARE = CallLayout("", "", "arguments", None)
TAGGED = CallLayout('<tool_call "é">\n', "\n</tool_call>", "arguments", None)
LISTED = CallLayout("<calls>", "</calls>", "parameters", 2)


def tool(name, **parameters):
    return ToolSpec(name, "", parameters)


def taking(name, argument, **more):
    return tool(name, type="object", properties={"v": argument}, required=["v"], **more)


def call(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments})


TOOLS = [
    taking("paint", {"$ref": "#/$defs/Arg"}, **{"$defs": {"Arg": {"enum": ["red", "teal"]}}, "$id": "urn:a"}),
    taking("move", {"$ref": "#/$defs/Arg"}, **{"$defs": {"Arg": {"type": "integer"}}, "$id": "urn:a"}),
    taking("nest", {"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    taking("pick", {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "minItems": 2}),
    taking("repeat", {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 3}),
    taking(
        "old",
        {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 2},
        **{"$schema": "http://json-schema.org/draft-04/schema#"},
    ),
    tool("wait"),
]


@pytest.mark.parametrize("engine", ["auto", "xgrammar"])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("paint", "red", 1),
        ("move", 1, "red"),
        ("nest", {"v": None}, {"name": "wait", "arguments": {}}),
        ("pick", [1, 2], [1, 1]),
        ("repeat", [1, 1], [3]),
        ("old", 2, 1),
    ],
)
def test_each_tool_is_its_own_namespace(compilers, engine, name, good, bad):
    grammar = compilers(engine).calls(TOOLS, TAGGED)
    assert grammar.accepts(TAGGED.before + call(name, {"v": good}) + TAGGED.after)
    assert not grammar.accepts(TAGGED.before + call(name, {"v": bad}) + TAGGED.after)
    assert not grammar.accepts(TAGGED.before + call(name, {"v": good}))


def test_a_list_holds_from_one_call_to_the_most(compiler):
    grammar, one = compiler.calls(TOOLS, LISTED), call("wait", {}, "parameters")
    accepted = [grammar.accepts(f"<calls>[{', '.join([one] * count)}]</calls>") for count in range(4)]
    assert accepted == [False, True, True, False]
    assert grammar is compiler.calls(TOOLS, LISTED)


@pytest.mark.parametrize(
    ("parameters", "is_open"),
    [
        ({}, False),
        ({"type": "object"}, False),
        ({"properties": {"a": {}}}, False),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": {}}}}}, False),
        ({"properties": {"a": {}}, "additionalProperties": True}, True),
        ({"patternProperties": {"^x": {}}}, True),
        ({"minProperties": 1}, True),
        ({"required": ["x"]}, True),
    ],
)
def test_undeclared_arguments_are_allowed_only_if_the_schema_asks(compiler, parameters, is_open):
    grammar = compiler.calls([tool("f", **parameters)], BARE)
    assert grammar.accepts(call("f", {"x": 1})) == is_open
    assert grammar.accepts(call("f", {})) == parameters.keys().isdisjoint({"minProperties", "required"})
    assert not grammar.accepts(call("f", 1))


def test_a_token_may_span_a_literal_and_the_json(compiler, vocabulary):
    guide = compiler.calls(TOOLS, BARE._replace(before="call(", after=")")).guide()
    tokens = vocabulary.encode('call({"name": "wait", "arguments": {}})')
    assert b'({"' in [vocabulary.join([token]) for token in tokens]
    for token in tokens:
        assert allows(guide.mask(), token)
        guide.advance(token)
    assert guide.finished


@pytest.mark.parametrize("seed", range(12))
def test_walks_close_within_the_budget(compiler, generate, seed):
    guide = compiler.calls(TOOLS, LISTED).guide(close_within=40)
    text = generate(guide, seed=seed, budget=40)
    assert guide.finished
    for one in json.loads(text.removeprefix("<calls>").removesuffix("</calls>")):
        jsonschema.validate(one["parameters"], {spec.name: spec.parameters for spec in TOOLS}[one["name"]])


@pytest.mark.parametrize(
    ("broken", "pointer"),
    [
        (taking("bad", {"type": "whole"}), "/properties/v/type"),
        (taking("bad", {"type": "integer", "minimum": 8, "maximum": 2}), "/properties/v/maximum"),
        (tool("bad", type="string"), "/type"),
    ],
)
def test_a_refusal_names_the_tool(compiler, broken, pointer):
    with pytest.raises(GrammarError, match="the tool 'bad'") as refusal:
        compiler.calls([*TOOLS, broken], BARE)
    assert refusal.value.pointer == pointer


@pytest.mark.parametrize("tools", [[], [tool("f"), tool("f")]])
def test_tools_must_be_there_and_distinct(compiler, tools):
    with pytest.raises(GrammarError, match="tool"):
        compiler.calls(tools, BARE)
