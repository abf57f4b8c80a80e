"""A failure inside the engine ends only the program that it concerns, even if it is no `Exception`."""

import asyncio
from contextlib import closing
from itertools import count
from queue import SimpleQueue

import pytest

import forkwright as fw
from forkwright.programs.session.client_session import ClientSession
from forkwright.protocol import operations as ops
from forkwright.protocol.events import Ended
from forkwright.runtime.decoding.generation import Generation
from forkwright.runtime.loop_thread import LoopThread
from forkwright.runtime.models.adapters import AdapterRegistry
from forkwright.runtime.sessions.branch import Branch
from forkwright.runtime.sessions.preparation import RequestPreparer
from forkwright.runtime.sessions.session import Session
from forkwright.runtime.sessions.workers import SessionWorkers
from tests.puppet import Puppet

pytestmark = pytest.mark.timeout(60)


class Panic(BaseException):
    """As pyo3 raises for a panic in a Rust library."""


@fw.program
def greet(s):
    s += fw.user("Go.")
    forks = s.fork(2)
    forks += fw.gen("x") + fw.user("And?") + fw.select("y", ["a", "b"])
    return forks.join("x")


@pytest.fixture
def fail_once(monkeypatch):
    def patch(owner, name, kind=Panic, *, afterwards=False):
        original, calls = getattr(owner, name), count()

        def failing(*args, **kwargs):
            if next(calls):
                return original(*args, **kwargs)
            if afterwards:
                original(*args, **kwargs)
            raise kind("on purpose")

        monkeypatch.setattr(owner, name, failing)

    return patch


@pytest.mark.parametrize("kind", [Panic, SystemExit, asyncio.CancelledError, GeneratorExit, StopIteration])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (AdapterRegistry, "find"),
        (Session, "perform"),
        (Branch, "_apply_edit"),
        (RequestPreparer, "generation"),
        (RequestPreparer, "selection"),
        (Puppet, "forward"),
        (Generation, "logits_request"),
        (Generation, "commit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_fails_one_program(puppet, puppet_client, fail_once, owner, name, kind):
    puppet.say("Hi.")
    with puppet_client.state() as bystander:
        bystander += fw.user("Go.") + fw.gen("before")
        bystander["before"]
        fail_once(owner, name, kind)
        with pytest.raises(fw.EngineError, match=kind.__name__):
            puppet_client.run(greet())
        assert bystander.call(greet()) == ["Hi.", "Hi."]


def test_work_still_runs_after_threads_could_not_start(puppet, fail_once):
    puppet.say("Hi.")
    with puppet.state() as s:
        s += fw.user("Go.")
        for _ in range(3):
            fail_once(puppet._backend.context.workers, "submit", RuntimeError)
            s += fw.select("x", ["a", "b"])
            with pytest.raises(fw.EngineError, match="on purpose"):
                s["x"]
        s += fw.select("x", ["a"])
        assert s["x"] == "a"


@pytest.mark.parametrize(("owner", "name"), [(Branch, "close"), (SessionWorkers, "close")])
def test_a_fault_while_a_session_ends_loses_no_result(puppet, puppet_client, fail_once, caplog, owner, name):
    puppet.say("Hi.")
    fail_once(owner, name, afterwards=True)
    assert puppet_client.run(greet()).value == ["Hi.", "Hi."]
    assert "on purpose" in caplog.text


def test_a_listener_that_raises_ends_only_its_own_session(puppet, puppet_client):
    events = SimpleQueue()

    def listener(event):
        events.put(event)
        raise Panic("on purpose")

    puppet.say("Hi.")
    with puppet_client.state() as bystander:
        channel = puppet_client._backend.open(ops.SessionOptions(), listener)
        for operation in (ops.Append(0, "Go"), ops.Describe(0, 1), ops.Select(0, 2, ("a", "b"), None)):
            channel.send(operation)
        while not isinstance(last := events.get(), Ended):
            pass
        assert last.failure.message == "Panic: on purpose"
        assert bystander.call(greet()) == ["Hi.", "Hi."]


def test_a_fault_while_a_result_is_delivered_leaves_no_reader_waiting(puppet, puppet_client, fail_once):
    puppet.say("Hi.")
    fail_once(ClientSession, "notify")
    with puppet_client.state() as s:
        s += fw.user("Go.") + fw.gen("x")
        assert s["x"] == "Hi."
        assert "on purpose" in str(s._handle.session.aborted.result())


@pytest.mark.parametrize("kind", [Panic, SystemExit, asyncio.CancelledError])
def test_a_loop_that_cannot_go_on_shuts_down_and_says_why(kind):
    reasons = SimpleQueue()

    async def serve():
        raise kind("on purpose")

    async def shut_down(reason):
        reasons.put(reason)

    with closing(LoopThread("failing", serve, shut_down)) as thread:
        assert "on purpose" in str(reasons.get())
        with pytest.raises(fw.EngineError, match=r"has stopped.*on purpose"):
            thread.post_unless_stopped(print)
