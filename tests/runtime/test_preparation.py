"""Work that forks share is done once, and long work is not done on the engine's thread."""

import threading

import pytest

import forkwright as fw
from forkwright.protocol.operations import Generate
from forkwright.protocol.transcript import Transcript
from forkwright.runtime.sessions.context import _CallKey
from forkwright.runtime.sessions.workers import THREADS_PER_SESSION
from forkwright.runtime.text.encoder import Encoder
from tests.polling import eventually
from tests.puppet import puppet_runtime


@pytest.fixture(scope="module")
def puppet(tokenizer, tmp_path_factory):
    with puppet_runtime(tokenizer, tmp_path_factory.mktemp("puppet"), "assistant\n") as runtime:
        runtime.say('{"a": true, "b": 1}')
        yield runtime


@pytest.fixture
def encodings(monkeypatch):
    """The threads on which prompts are encoded. One that ends in "Wait." waits until `gate` is set."""

    class Threads(list):
        gate = threading.Event()

    threads, encode = Threads(), Encoder.prompt

    def recorded(self, transcript, *arguments, **options):
        threads.append(threading.current_thread().name)
        if transcript.turns[0].text.endswith("Wait."):
            assert threads.gate.wait(60)
        return encode(self, transcript, *arguments, **options)

    monkeypatch.setattr(Encoder, "prompt", recorded)
    yield threads
    threads.gate.set()


@fw.program
def choices(s, texts, calls):
    for text in texts:
        s += fw.user(text)
    forks = s.fork(len(calls))
    for branch, call in zip(forks, calls, strict=True):
        branch += fw.assistant(call)
    return forks.join("reply", return_errors=True)


def reply(**arguments):
    return fw.gen("reply", **{"max_tokens": 2} | arguments)


@pytest.mark.parametrize("texts", [["word " * 7000], ["Hi"] * 1000], ids=["long text", "many messages"])
def test_forks_encode_a_large_prompt_once_and_off_the_engines_thread(puppet, encodings, texts):
    assert puppet.run(choices(texts, [reply(max_tokens=1)] * 8)).value == ['{"'] * 8
    assert [name.partition("_")[0] for name in encodings] == ["forkwright-prepare"]


def test_a_prompt_that_is_too_long_is_refused_once_for_all_forks(puppet, encodings):
    errors = puppet.run(choices(["word " * 20_000], [reply()] * 128)).value
    assert {type(error) for error in errors} == {fw.ContextLengthError}
    assert len(encodings) == 1


def test_schemas_that_python_takes_for_equal_are_not_shared(puppet):
    def only(value, *order):
        schema = {"properties": {name: {"const": value} for name in order}, "required": list(order)}
        return reply(schema=schema | {"type": "object", "additionalProperties": False}, max_tokens=30)

    values = puppet.run(choices(["Go."], [only(True, "a"), only(1, "a")])).value
    assert [repr(value) for value in values] == ["{'a': True}", "{'a': 1}"]


def test_one_program_cannot_take_every_worker(puppet, encodings):
    calls = [reply(regex="a" * length, max_tokens=60) for length in range(1, 41)]
    wide = puppet.map([choices(["Wait."], calls)])
    outcome = []
    reader = threading.Thread(target=lambda: outcome.extend(wide))
    reader.start()
    eventually(lambda: len(encodings) == THREADS_PER_SESSION)
    assert puppet.run(choices(["Go."], [reply(regex="b")]), timeout=60).value == ["b"]
    encodings.gate.set()
    reader.join()
    assert outcome[0].value == ["a" * length for length in range(1, 41)]


def test_closing_one_fork_leaves_the_shared_work_to_the_others(puppet, encodings):
    @fw.program
    def prune(s):
        s += fw.user("Wait.")
        first, second = forks = s.fork(2)
        forks += fw.assistant(reply(regex="b"))
        eventually(lambda: encodings)
        first.close()
        s.text()  # The engine has seen the close by the time that it answers this.
        encodings.gate.set()
        return second["reply"]

    assert puppet.run(prune()).value == "b"


def test_template_arguments_that_python_takes_for_equal_are_not_shared():
    def key(value):
        return _CallKey(Generate(0, 0), Transcript(template_arguments={"depth": value}))

    assert key([1]).matches(key([1]))
    assert not key([1]).matches(key([True]))
