import json
import random

import pytest
from pydantic import BaseModel, Field

import forkwright as fw

QUOTE = {"type": "string", "format": "quote", "minLength": 1}
NOTE = 'Zoë wrote "C:\\tmp" to 東京 🙂.\nBo Li met Ann, and Ann met Éric.'


class Person(BaseModel):
    name: fw.Quote
    friends: list[fw.Quote] = Field(max_length=3)


@fw.program
def quote(s, schema, text, **options):
    s += fw.user(text) + fw.assistant(fw.gen("value", schema=schema, **options))
    return s["value"]


def spans(result):
    return {pointer: each.span for pointer, each in result.details("value").fields.items() if each.span}


def test_quotes_in_nested_lists_have_their_offsets(puppet_client, puppet):
    puppet.say('[{"name": "Bo Li", "friends": ["Ann", "Ann", "Éric"]}]')
    result = puppet_client.run(quote(list[Person], NOTE))
    assert result.value == [Person(name="Bo Li", friends=["Ann", "Ann", "Éric"])]
    found = spans(result)
    assert [NOTE[start:end] for start, end in found.values()] == ["Bo Li", "Ann", "Ann", "Éric"]
    assert found["/0/friends/0"] < found["/0/friends/1"]


@pytest.mark.parametrize("ascii_only", [False, True])
@pytest.mark.parametrize("text", ["Zoë", '"C:\\tmp"', "東京 🙂.\nBo", NOTE])
def test_any_part_of_the_source_can_be_quoted(puppet, text, ascii_only):
    puppet.say(json.dumps(text, ensure_ascii=ascii_only))
    assert puppet.run(quote(QUOTE, NOTE)).value == text


def test_a_quote_ends_where_the_source_differs(puppet):
    puppet.say('{"name": "Bo Lima"}')
    schema = {"type": "object", "properties": {"name": QUOTE}, "required": ["name"]}
    value = puppet.run(quote(schema | {"additionalProperties": False}, "Bo Li")).value
    assert value == {"name": "Bo Li"}


def test_the_source_can_be_other_than_the_last_turn(puppet):
    puppet.say('"tea"')
    assert spans(puppet.run(quote(QUOTE, "Which drink? tea", source="Green tea"))) == {"": (6, 9)}


def test_a_sampled_quote_always_stands_in_the_source(runtime):
    rng = random.Random(0)
    texts = ["".join(rng.choices([*NOTE, " the", " of"], k=30)) for _ in range(12)]
    calls = (quote(Person, text, temperature=2.0, max_tokens=48, on_budget="close") for text in texts)
    for text, result in zip(texts, runtime.map(calls, seed=0), strict=True):
        assert result.error is None
        quotes = [result.value.name, *result.value.friends]
        assert [text[start:end] for start, end in spans(result).values()] == list(filter(None, quotes))


def test_a_tools_argument_can_be_a_quote(puppet):
    seen = []

    def find(name: fw.Quote) -> str:
        """Find a person."""
        seen.append(name)
        return "Found"

    @fw.program
    def ask(s):
        s += fw.user("Find Bo Li") + fw.agent("value", tools=[find])

    puppet.say('<tool_call>[{"name": "find", "arguments": {"name": "Bo Lima"}}]</tool_call>', "Done.")
    assert spans(puppet.run(ask())) == {"/tool_calls/0/arguments/name": (5, 10)}
    assert seen == ["Bo Li"]


def test_a_quote_that_no_text_can_satisfy_is_an_error(puppet):
    puppet.say('"Hello"')
    with pytest.raises(fw.ConstraintError):
        puppet.run(quote(QUOTE | {"minLength": 9}, "Hello"))
