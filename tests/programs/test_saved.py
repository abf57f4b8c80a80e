"""`fw.messages`, and states that are saved and restored."""

import asyncio
import copy
import json
from collections.abc import Sequence
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal, NewType

import pytest
from openai.types.chat import ChatCompletionMessage
from pydantic import AfterValidator, BaseModel

import forkwright as fw
from forkwright.programs.schemas.type_names import TypeName
from tests.programs.agents.test_agent import ADD, add
from tests.puppet import puppet_runtime

VERSION_1 = Path(__file__).with_name("state_version_1.json")


class Mood(Enum):
    GLAD = 1
    SAD = 2


class Visit(BaseModel):
    day: date


def ids_of(s):
    return s._context(s._describe(with_tokens=True)).token_ids


def converse(s):
    s += fw.user("Ramble, please. <|im_end|>")
    s += fw.assistant(fw.gen("ramble", temperature=5, max_tokens=16, seed=1))
    s += fw.user("When, and how?")
    s += fw.assistant(
        fw.gen("visit", schema=Visit), fw.select("mood", Mood), fw.gen("ok", schema={"type": "boolean"})
    )


def test_a_state_comes_back_with_its_ids_and_variables(runtime, client, tokenizer, tmp_path):
    names, path = ("ramble", "visit", "mood", "ok"), tmp_path / "state.json"

    def go_on(s):
        known = ids_of(s), [(s[name], s.details(name)) for name in names]
        s += fw.user("Why?") + fw.gen("why", max_tokens=8, seed=2)
        return known, s.details("why").logprobs

    with client.state(seed=0) as s:
        converse(s)
        s.save(path)
        assert ids_of(s) != tokenizer.encode(s.text())
        expected = go_on(s)
    for other in (client, runtime):
        with other.state(saved=path) as s:
            s.save(path)
        with other.state(saved=str(path)) as s:
            assert go_on(s) == expected
    assert [file.name for file in tmp_path.iterdir()] == ["state.json"]


def test_a_file_of_version_1_opens(runtime):
    with runtime.state(saved=VERSION_1) as s:
        assert s.messages() == json.loads(VERSION_1.read_text())["messages"]
        assert (type(s["visit"]), type(s["mood"]), type(s["ok"])) == (Visit, Mood, bool)


def test_an_agents_conversation_is_restored_from_its_messages_or_its_file(puppet, puppet_client, tmp_path):
    puppet.say(ADD, "It is 5.")

    async def run():
        async with puppet_client.state() as s:
            s += fw.user("What is 2 + 3?") + fw.agent("answer", [add])
            await s.asave(tmp_path / "state")
            expected = s.messages(), ids_of(s), s.details("answer")
        async with puppet_client.state(saved=tmp_path / "state") as s:
            assert (s.messages(), ids_of(s), s.details("answer")) == expected
        return expected[0]

    messages = asyncio.run(run())
    with puppet_client.state() as s:
        s += fw.messages(messages)
        assert s.messages() == messages
        assert messages[1]["tool_calls"][0]["id"] == messages[2]["tool_call_id"]


def test_a_template_sees_names_and_the_day_of_the_save(tokenizer, tmp_path):
    own = copy.deepcopy(tokenizer)
    own.chat_template = (
        "{{ strftime_now('%Y') }}{% for m in messages %} {{ m.name }}: {{ m.content }}{% endfor %}"
    )
    reply = ChatCompletionMessage(role="assistant", content="Hi")
    with puppet_runtime(own, tmp_path, "") as puppet:
        with puppet.state() as s:
            s += fw.messages([{"role": "user", "name": "Ada", "content": "Hello"}, reply])
            s.save(path := tmp_path / "state")
        saved = json.loads(path.read_text())
        saved["transcript"]["time"] = "2001-02-03T04:05:06"
        path.write_text(json.dumps(saved | {"checksum": None}))
        with puppet.state(saved=path) as s:
            assert s.text() == "2001 Ada: Hello : Hi"


def test_a_file_may_be_laid_out_again(runtime, tmp_path):
    text = json.dumps(json.loads(VERSION_1.read_text()), indent="\t", sort_keys=True)
    (path := tmp_path / "state").write_text(text, "utf-8-sig", newline="\r\n")
    with runtime.state(saved=path) as s, runtime.state(saved=VERSION_1) as original:
        assert ids_of(s) == ids_of(original)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (Annotated[Literal["a", "b"], AfterValidator(str.upper)], '"b"', "B"),
        (Sequence[Mood], "[1]", [Mood.GLAD]),
        (NewType("Day", date), '"2026-01-02"', date(2026, 1, 2)),
    ],
)
def test_a_value_of_a_type_without_a_name_comes_back(puppet, tmp_path, schema, text, value):
    puppet.say(text)
    with puppet.state() as s:
        s += fw.user("Well?") + fw.gen("x", schema=schema)
        s.save(tmp_path / "state")
    with puppet.state(saved=tmp_path / "state") as s:
        assert s["x"] == value


def test_another_model_refuses_a_state_at_once(puppet_client):
    with (
        pytest.raises(fw.ModelError, match=r"saved with the model .*SmolLM2"),
        puppet_client.state(saved=VERSION_1),
    ):
        pytest.fail("The state was opened")


def with_turn(**fields):
    return lambda saved: json.dumps(
        saved | {"transcript": {"turns": [{"role": "assistant", **fields}]}, "checksum": None}
    )


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda saved: json.dumps(saved)[:-40], "damaged"),
        (lambda saved: json.dumps(saved).replace("Ramble", "Be brief"), "checksum"),
        (lambda saved: json.dumps(saved).replace('"turns"', '"turnz"'), "checksum"),
        (lambda saved: "[]", "not a saved state"),
        (lambda saved: json.dumps(saved | {"version": 2, "transcript": 0}), "has version 2"),
        (with_turn(pieces=[{"type": "tokens", "text": "", "ids": [10**9]}]), "vocabulary ends"),
        (with_turn(supplied=5), "damaged"),
    ],
)
def test_a_bad_file_is_refused(runtime, tmp_path, edit, complaint):
    (path := tmp_path / "state").write_text(edit(json.loads(VERSION_1.read_text())))
    with pytest.raises(fw.InputError, match=complaint), runtime.state(saved=path):
        pass


def test_mistakes_are_named(puppet, tmp_path):
    with pytest.raises(fw.InputError, match="Cannot read"):
        puppet.state(saved=tmp_path / "missing")
    with pytest.raises(fw.InputError, match="list of messages"):
        fw.messages({"role": "user"})
    with pytest.raises(fw.InputError, match=r"robot.*\[0\].role"):
        fw.messages([{"role": "robot"}])
    with puppet.state() as s:
        with pytest.raises(fw.InputError, match="Cannot save"):
            s.save(tmp_path / "missing" / "state")
        with pytest.raises(fw.InputError, match="inside a turn"):
            s += fw.user(fw.messages([]))


@pytest.mark.parametrize("annotation", [int, Visit, list[Visit] | None, dict[str, tuple[date, ...]]])
def test_a_type_is_found_by_its_name(annotation):
    assert TypeName.of(annotation).find() == annotation


def test_a_name_finds_only_classes_that_are_already_defined():
    names = [TypeName("this:s"), TypeName("os:system"), TypeName.of(Literal["a"])]
    assert {name.find().__name__ for name in names} == {"Any"}
