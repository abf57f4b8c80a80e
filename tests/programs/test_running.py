"""Streams, maps, deadlines and interruptions."""

import asyncio
import gc
import itertools
import os
import signal
import threading
import weakref
from contextlib import aclosing, closing

import pytest

import forkwright as fw


@fw.program
def stories(s, count, tokens=6):
    s += "Once upon a time\n"
    forks = s.fork(count)
    forks += fw.gen("story", max_tokens=tokens, ignore_eos=True)
    return forks.join("story")


def test_a_stream_adds_up_to_its_result(client):
    *events, result = client.stream(stories(2), seed=3)
    assert (result.kind, result.value) == ("result", client.run(stories(2), seed=3).value)
    for index, story in enumerate(result.value):
        *pieces, last = [event for event in events if event.branch == (index,)]
        assert "".join(piece.text for piece in pieces) == story
        assert (last.kind, last.name, last.value) == ("value", "story", story)
        assert len(pieces) > 1


def test_an_async_stream_is_the_same(client):
    async def collect():
        return [event.text async for event in client.astream(stories(1), seed=3)]

    assert asyncio.run(collect()) == [event.text for event in client.stream(stories(1), seed=3)]


def test_leaving_a_stream_cancels_its_program(client):
    with closing(client.stream(stories(2, 5000))) as events:
        next(events)
        assert client.stats().running
    assert client.stats().running == 0


def test_leaving_an_async_stream_or_cancelling_a_task_does_too(client):
    async def leave():
        async with aclosing(client.astream(stories(2, 5000))) as events:
            await anext(events)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.arun(stories(2, 5000)), 0.1)

    asyncio.run(leave())
    assert client.stats().running == 0


def test_map_keeps_order_and_reports_failures_in_place(client):
    @fw.program
    def invert(s, number):
        s += "Go\n" + fw.gen("pause", max_tokens=4 - number, ignore_eos=True)
        return 6 // number

    results = list(client.map(map(invert, range(4))))
    assert [result.value for result in results] == [None, 6, 3, 2]
    assert isinstance(results[0].error, ZeroDivisionError)


def test_map_reads_lazily_and_varies_by_index(client):
    numbers = itertools.count()
    with closing(client.map((stories(1) for _ in numbers), concurrency=2, seed=1)) as results:
        first, second = next(results), next(results)
    assert first.value != second.value
    assert next(numbers) <= 6


def test_amap_matches_map(client):
    async def collect():
        return [result.value async for result in client.amap([stories(1, 2)] * 2, seed=1)]

    assert asyncio.run(collect()) == [result.value for result in client.map([stories(1, 2)] * 2, seed=1)]


def test_amap_runs_async_bodies_on_the_callers_loop_and_takes_async_input(runtime):
    @fw.program
    async def home(s):
        return asyncio.get_running_loop()

    async def calls():
        yield home()
        yield stories(1, 5000)

    async def check():
        async with aclosing(runtime.amap(calls())) as results:
            assert (await anext(results)).value is asyncio.get_running_loop()
        assert runtime.stats().pages_in_use == 0

    asyncio.run(check())


def test_input_that_fails_loses_no_result_before_it(runtime):
    def calls():
        yield stories(1, 2)
        raise OSError("unreadable")

    async def check():
        results = runtime.amap(calls())
        assert (await anext(results)).value
        with pytest.raises(OSError, match="unreadable"):
            await anext(results)

    asyncio.run(check())
    results = runtime.map(calls())
    assert next(results).value
    with pytest.raises(OSError, match="unreadable"):
        next(results)


def test_a_state_can_be_entered_asynchronously(client):
    async def chat():
        async with client.state() as s:
            s += fw.gen("unread")

    with pytest.raises(fw.InputError, match="empty"):
        asyncio.run(chat())


def test_a_long_lived_state_releases_finished_work(runtime):
    with runtime.state(max_tokens=1) as s:
        s += "Go" + fw.gen("x")
        (branch,) = s.fork(1)
        branch += fw.gen("y", schema=bool)
        gone = [weakref.ref(one) for one in (s._variable("x"), branch._variable("y"), branch._handle)]
        branch.close()
        del branch
        s += fw.gen("x")
        s["x"]
        gc.collect()
        assert [reference() for reference in gone] == [None] * 3


def test_a_caught_failure_hides_no_later_one(runtime):
    @fw.program
    def twice(s):
        s += "\ud800" + fw.gen("first")
        with pytest.raises(fw.InputError):
            s["first"]
        s += "\ud801" + fw.gen("unread")

    with pytest.raises(fw.InputError, match="ud801"):
        runtime.run(twice())


def test_a_body_that_yields_is_refused():
    with pytest.raises(fw.InputError, match="not yield"):
        fw.program(lambda s: (yield))


def test_ctrl_c_reaches_an_async_body_that_blocks(runtime):
    @fw.program
    async def blocked(s):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The interruption was put off")

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        runtime.run(blocked())
    signal.signal(signal.SIGINT, previous)


def test_a_timeout_stops_the_model_and_abandons_a_stuck_body(client):
    stuck = threading.Event()
    for call in (stories(2, 5000), fw.program(lambda s: stuck.wait())()):
        with pytest.raises(fw.DeadlineError, match=r"0\.1 s"):
            client.run(call, timeout=0.1)
        with pytest.raises(TimeoutError):
            asyncio.run(client.arun(call, timeout=0.1))
    stuck.set()


def test_ctrl_c_releases_every_page(client):
    @fw.program
    def interrupted(s):
        s += "Go" + fw.gen("begun", max_tokens=2)
        s["begun"]
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        return s.call(stories(3, 5000))

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        client.run(interrupted())
    signal.signal(signal.SIGINT, previous)
    assert client.stats().pages_in_use == 0


def test_closing_a_runtime_ends_its_programs(model_name):
    runtime = fw.Runtime(model_name, device="cpu", kv_cache_tokens=8192)
    events = runtime.stream(stories(1, 5000))
    next(events)
    runtime.close()
    with pytest.raises(fw.CancelledError, match="runtime is closed"):
        list(events)
    with pytest.raises(fw.CancelledError, match="runtime is closed"):
        runtime.run(stories(1))
    assert runtime.stats().pages_in_use == 0
