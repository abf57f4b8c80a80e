"""What a process made by `os.fork` or `multiprocessing` can do with its parent's runtime and clients."""

import asyncio
import multiprocessing
import threading
from contextlib import ExitStack, closing

import pytest

import forkwright as fw

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")]


@fw.program
def greet(s, _=None, gate=None):
    s += fw.user("Go.") + fw.gen("x")
    return s["x"] if gate is None or gate.wait() else None


def in_child(*actions):
    """Each action's value or exception, from one forked process."""
    context = multiprocessing.get_context("fork")
    outcomes = context.Queue()

    def attempt():
        for action in actions:
            try:
                outcomes.put(action())
            except Exception as error:
                outcomes.put(error)

    child = context.Process(target=attempt)
    child.start()
    try:
        return [outcomes.get(timeout=30) for _ in actions]
    finally:
        child.kill()
        child.join()


def assert_refused(*actions):
    for outcome in in_child(*actions):
        assert isinstance(outcome, fw.EngineError)
        assert "forked process" in str(outcome)


def test_an_inherited_runtime_is_refused(puppet):
    async def first(items):
        return await anext(items)

    puppet.say("Hi.")
    assert_refused(
        lambda: puppet.run(greet()),
        lambda: puppet.run(greet(), timeout=60),
        lambda: asyncio.run(puppet.arun(greet())),
        lambda: next(puppet.stream(greet())),
        lambda: asyncio.run(first(puppet.astream(greet()))),
        lambda: next(puppet.map([greet()])).error,
        lambda: asyncio.run(first(puppet.amap([greet()]))).error,
        lambda: puppet.state().__enter__(),
        puppet.stats,
    )
    result = puppet.run(greet())
    assert in_child(puppet.close, lambda: result["x"]) == [None, "Hi."]
    assert puppet.run(greet()).value == "Hi."


def test_an_inherited_state_is_refused_and_can_be_left(puppet, puppet_client):
    puppet.say("Hi.")
    with ExitStack() as stack:
        s = stack.enter_context(puppet_client.state())
        s += fw.user("Go.") + fw.gen("x")
        forks = s.fork(1)
        stack.enter_context(s.user())
        assert_refused(
            lambda: s["x"],
            lambda: asyncio.run(s.get("x")),
            lambda: asyncio.run(s.atext()),
            lambda: s.__iadd__("more"),
            lambda: s.fork(2),
            lambda: s.adopt(forks[0]),
            lambda: forks.join("x"),
            lambda: forks.map(greet, [0]),
            lambda: asyncio.run(forks.afirst(bool)),
        )
        assert in_child(forks.close, stack.close, puppet_client.close) == [None] * 3
        assert (s["x"], forks.map(greet, [0])) == ("Hi.", ["Hi."])


def test_an_inherited_stream_or_map_is_refused_and_can_be_closed(puppet, puppet_client):
    gate = threading.Event()
    puppet.say("Hi.")
    with (
        closing(puppet_client.stream(greet(gate=gate))) as events,
        closing(puppet_client.map([greet(), greet(gate=gate)])) as results,
    ):
        next(events), next(results)
        assert_refused(lambda: list(events), lambda: list(results))
        assert in_child(events.close, results.close) == [None, None]
        gate.set()
        assert [list(items)[-1].value for items in (events, results)] == ["Hi.", "Hi."]


def test_an_inherited_client_takes_a_lease_of_its_own(puppet, remote_puppet):
    puppet.say("Hi.")
    with remote_puppet.state() as s:
        s.call(greet())
        actions = (lambda: remote_puppet.run(greet()).value, lambda: remote_puppet.stats().running)
        assert in_child(*actions, remote_puppet.close) == ["Hi.", 0, None]
        assert s.call(greet()) == "Hi."
