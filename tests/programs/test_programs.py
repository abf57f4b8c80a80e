import asyncio
import re

import pytest
from pydantic import BaseModel, Field

import forkwright as fw


class Verdict(BaseModel):
    score: int = Field(ge=1, le=5)
    reason: str = Field(max_length=120)


@fw.program
def review(s: fw.State, essay: str) -> Verdict:
    s += fw.user(f"Essay:\n{essay}")
    aspects = ["clarity", "evidence", "style"]
    forks = s.fork(len(aspects))
    for branch, aspect in zip(forks, aspects, strict=True):
        branch += fw.user(f"Judge its {aspect}.")
        branch += fw.assistant(fw.gen("note", max_tokens=48))
    notes = forks.join("note")
    s += fw.user("Give a verdict from these notes:\n" + "\n".join(notes))
    s += fw.assistant(fw.gen("verdict", schema=Verdict))
    return s["verdict"]


@fw.program
def say(s, word):
    s += fw.gen("word", regex=re.escape(word))
    return s["word"]


@fw.program
async def say_async(s, word):
    s += fw.gen("word", regex=re.escape(word))
    return await s.get("word")


def test_review_returns_a_verdict(client):
    result = client.run(review("Cats make good pets, because they are quiet."), seed=1)
    assert isinstance(result.value, Verdict)
    assert result["verdict"] is result.value
    assert result.variables == {"verdict": result.value}
    assert 0 < result.usage.computed_tokens < result.usage.prompt_tokens + result.usage.generated_tokens


def test_calling_a_program_runs_nothing_but_checks_its_arguments():
    assert isinstance(fw.program(lambda s: 1 / 0)(), fw.Call)
    with pytest.raises(TypeError, match=r"review.*essay"):
        review()


def test_roles_follow_the_chat_template(client, tokenizer):
    with client.state() as s:
        s += fw.system("Be brief.") + fw.user("Two", " and two?")
        with s.assistant():
            s += "It is " + fw.gen("sum", regex="[0-9]")
            assert s.text().endswith(f"assistant\nIt is {s['sum']}")
        assert [message["content"] for message in s.messages()] == [
            "Be brief.",
            "Two and two?",
            f"It is {s['sum']}",
        ]
        assert s.text() == tokenizer.apply_chat_template(s.messages(), tokenize=False)


def test_a_bare_call_after_a_user_turn_is_the_assistants(client):
    with client.state() as s:
        s += fw.user("Is ice cold?") + fw.select("answer", ["Yes", "No"])
        assert s.messages()[-1] == {"role": "assistant", "content": s["answer"]}


def test_a_name_has_its_latest_value_and_sub_programs_have_their_own(client):
    with client.state() as s:
        s += "Say:\n" + fw.gen("word", regex="a") + fw.gen("word", regex="b")
        assert (s.call(say("c")), s.call(say_async("d")), s["word"]) == ("c", "d", "b")
        assert s.text() == "Say:\nabcd"


def test_forks_nest_and_leave_their_parent_alone(client):
    with client.state() as s:
        s += "Say:\n" + fw.gen("root", regex="r")
        outer = s.fork(2)
        assert outer.map(say, "ab") == ["a", "b"]
        inner = outer[1].fork(2)
        assert inner.map(say_async, "xy") == ["x", "y"]
        assert [state.text()[5:] for state in (s, *outer, *inner)] == ["r", "ra", "rb", "rbx", "rby"]
        assert inner.join("root") == ["r", "r"]


def test_every_branch_samples_independently(client):
    with client.state(seed=1, temperature=2, max_tokens=6) as s:
        s += "A story:\n"
        branches = [*s.fork(2), *s.fork(2)]
        for branch in branches:
            branch += fw.gen("story")
        assert len({branch["story"] for branch in branches}) == 4


def test_forks_inherit_an_open_turn_until_the_next_role(client):
    with client.state() as s:
        s += fw.user("Hi")
        with s.assistant():
            s += "Hello"
            [branch] = s.fork(1)
        branch += " there"
        branch += fw.user("Bye")
        assert [message["content"] for message in branch.messages()] == ["Hi", "Hello there", "Bye"]


def test_first_keeps_the_lowest_that_passes_and_adopt_recomputes_nothing(client):
    with client.state() as s:
        s += "Pick a letter.\n"
        forks = s.fork(4)
        for branch, letter in zip(forks[:3], "abb", strict=True):
            branch += fw.gen("letter", regex=letter)
        forks[3] += fw.gen("letter", max_tokens=5000, ignore_eos=True)
        kept = forks.first(lambda branch: branch["letter"] == "b")
        assert kept is forks[1]
        with pytest.raises(fw.CancelledError):
            forks[3]["letter"]
        s.adopt(kept)
        s += fw.gen("next", max_tokens=1)
        assert s.text() == "Pick a letter.\nb" + s["next"]
        assert (s["letter"], s.details("next").usage.computed_tokens) == ("b", 1)


def test_a_branch_may_be_closed_straight_after_its_adoption(client):
    with client.state() as s:
        s += "Count:\n"
        forks = s.fork(1)
        forks += fw.gen("count", max_tokens=5, ignore_eos=True)
        s.adopt(forks[0])
        forks.close()
        assert s.text() == "Count:\n" + s["count"]


def test_closing_prunes_the_whole_subtree(client):
    with client.state() as s:
        [child] = s.fork(1)
        [grandchild] = child.fork(1)
        grandchild += "Go" + fw.gen("endless", max_tokens=5000, ignore_eos=True)
        child.close()
        with pytest.raises(fw.CancelledError):
            grandchild["endless"]


def test_every_blocking_call_has_an_async_version(client):
    async def is_y(branch):
        return (await branch.atext()).endswith("y")

    @fw.program
    async def twins(s):
        s += fw.user("Hi")
        forks = s.fork(2)
        said = await forks.amap(say, "xy")
        forks += fw.gen("again", regex="y")
        joined = await forks.ajoin("again")
        s.adopt(await forks.afirst(is_y))
        return (
            said,
            joined,
            await s.acall(say("z")),
            (await s.adetails("again")).text,
            len(await s.amessages()),
        )

    assert (
        asyncio.run(client.arun(twins())).value
        == client.run(twins()).value
        == (["x", "y"], ["y", "y"], "z", "y", 2)
    )


def test_plain_calls_work_inside_a_running_loop(client):
    @fw.program
    async def inner(s):
        s += "Say:\n"
        return await s.acall(say_async("a"))

    async def notebook_cell():
        return client.run(inner()).value

    assert asyncio.run(notebook_cell()) == "a"
