"""Generated schemas, judged by jsonschema. The last validation of a whole value is switched off, since it
would hide every fault of the masks and checks before it."""

import json
import random
from itertools import permutations, product

import pytest
from jsonschema import Draft202012Validator

from forkwright.grammar import GrammarError
from forkwright.grammar.schema.checks import Checks
from forkwright.protocol.errors import ConstraintError
from tests.grammar.random_schemas import random_schema, random_value


@pytest.fixture(autouse=True)
def no_last_validation(monkeypatch):
    monkeypatch.setattr(Checks, "whole", lambda self, text: None)


def in_every_order(value):
    if isinstance(value, list):
        return [list(items) for items in product(*map(in_every_order, value))]
    if not isinstance(value, dict):
        return [value]
    return [
        dict(zip(names, members, strict=True))
        for names in permutations(value)
        for members in product(*(in_every_order(value[name]) for name in names))
    ]


def reachable(compiler, schema, values):
    """The values that can be generated in some key order. A schema that is refused has none."""
    try:
        grammar = compiler.json_schema(schema)
    except GrammarError:
        return []
    return [
        value
        for value in values
        if any(grammar.accepts(json.dumps(one, ensure_ascii=False)) for one in in_every_order(value))
    ]


@pytest.mark.parametrize("seed", range(100))
def test_exactly_the_valid_values_are_reachable(compiler, seed):
    rng = random.Random(seed)
    schema, values = random_schema(rng), [random_value(rng) for _ in range(30)]
    valid = list(filter(Draft202012Validator(schema).is_valid, values))
    assert reachable(compiler, schema, values) == valid


@pytest.mark.parametrize(("engine", "count"), [("llguidance", 50), ("xgrammar", 10), ("outlines", 6)])
def test_walks_finish_only_on_valid_values(compilers, generate, engine, count):
    walks, finished = 0, []
    for seed in range(count):
        schema = random_schema(random.Random(seed))
        if engine == "outlines":  # It unrolls open containers and strings into automata of many seconds.
            schema["type"] = ["null", "boolean", "integer"]
        try:
            grammar = compilers(engine).json_schema(schema)
        except GrammarError:
            continue
        for budget in (None, 32):
            guide, walks = grammar.guide(close_within=budget), walks + 1
            try:
                text = generate(guide, seed=seed, budget=32)
            except ConstraintError:
                continue
            finished += [(schema, text)] if guide.finished else []
    assert len(finished) > 0.7 * walks
    for schema, text in finished:
        assert Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
