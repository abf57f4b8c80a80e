import pytest

import forkwright as fw

BROKEN = fw.gen("bad", regex="(unclosed")


@fw.program
def add(s, *parts):
    for part in parts:
        s += part


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"temperature": -1}, "temperature=-1"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"max_tokens": "ten"}, "max_tokens"),
        ({"stop": [7]}, "stop"),
        ({"logit_bias": {1: 101}}, "logit_bias"),
        ({"temprature": 1}, "temprature"),
        ({"regex": "a", "schema": int}, "only one"),
        ({"schema": 3.5}, "JSON Schema"),
        ({"schema": {"const": {1}}}, "not JSON"),
        ({"on_budget": "maybe"}, "on_budget"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_where_they_are_written(arguments, complaint):
    with pytest.raises(fw.InputError, match=complaint):
        fw.gen("x", **arguments)


@pytest.mark.parametrize(
    ("parts", "error", "complaint"),
    [
        ([fw.gen("x")], fw.InputError, "empty"),
        (["7" * 9000, fw.gen("x")], fw.ContextLengthError, "9000 tokens.*8192"),
        (["word " * 400_000, fw.gen("x")], fw.ContextLengthError, "characters"),
        (["a", fw.gen("x", logit_bias={49152: 1})], fw.InputError, "49152"),
        (["a", fw.gen("x", min_tokens=9, max_tokens=3)], fw.InputError, "min_tokens"),
        (["a", fw.gen("x", schema={"type": "whole"})], fw.GrammarError, "type"),
        (["a", fw.select("x", [])], fw.InputError, "options"),
        (["a", fw.select("x", ["b", "b"])], fw.InputError, "twice"),
        (["\ud800", fw.gen("x")], fw.InputError, "surrogate"),
        ([fw.user(fw.assistant("a"))], fw.InputError, "inside another turn"),
        ([5], fw.InputError, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_ends_only_its_own_program(client, parts, error, complaint):
    bad, good = client.map([add(*parts), add("Hello", fw.gen("x", max_tokens=2))])
    assert good.error is None
    with pytest.raises(error, match=complaint):
        raise bad.error


def test_common_mistakes_get_a_hint(client):
    with pytest.raises(fw.InputError, match=r"add\(\.\.\.\)"):
        client.run(add)
    with pytest.raises(fw.InputError, match="f-string"):
        f"{fw.gen('x')}"
    with pytest.raises(fw.InputError, match="timeout"):
        client.run(add(), timeout=-1)
    with pytest.raises(fw.InputError, match="adapter"):
        client.run(add("a", fw.gen("x")), adapter="nobody")
    with client.state() as s:
        with pytest.raises(KeyError, match="'nothing'"):
            s["nothing"]
        with pytest.raises(fw.InputError, match="4096"):
            s.fork(10**9)


def test_a_failure_fails_later_operations_until_it_is_read(client):
    with client.state() as s:
        s += "Say:\n" + BROKEN + fw.gen("next", regex="a")
        with pytest.raises(fw.GrammarError):
            s["next"]
        s += fw.gen("retry", regex="b")
        assert s.text() == "Say:\nb"


def test_join_raises_the_first_failure_or_returns_them(client):
    with client.state() as s:
        s += "Say:\n"
        forks = s.fork(3)
        for branch, pattern in zip(forks, ["a", "(", "["], strict=True):
            branch += fw.gen("x", regex=pattern)
        with pytest.raises(fw.GrammarError):
            forks.join("x")
        assert [type(value) for value in forks.join("x", return_errors=True)] == [
            str,
            fw.GrammarError,
            fw.GrammarError,
        ]


def test_an_exception_in_a_branch_reaches_the_caller(client):
    @fw.program
    def divide(s, number):
        s += "Go" + fw.gen("x", max_tokens=2)
        return 1 / number

    with pytest.raises(ZeroDivisionError):
        client.run(fw.program(lambda s: s.fork(2).map(divide, [1, 0]))())


def test_a_closed_branchs_failure_is_forgotten(client):
    with client.state() as s:
        forks = s.fork(1)
        forks += "a" + BROKEN
        forks.close()
        assert s.text() == ""


@pytest.mark.parametrize(
    ("model", "options", "complaint"),
    [
        ("./no/such/model", {}, "no/such/model"),
        ("openai-community/gpt2", {"adapters": {"any": "."}}, "gpt2"),
        ("", {"step_tokens": 0}, "step_tokens"),
    ],
)
def test_a_runtime_that_cannot_start_says_why(model, options, complaint):
    with pytest.raises(fw.Error, match=complaint):
        fw.Runtime(model, **options)
