"""Everything but Ray: real engines, reached by calls that a test can hold up or break."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

import forkwright as fw
from forkwright.programs.client import Client
from forkwright.protocol.events import Done, Started
from forkwright.protocol.operations import Append, Generate, SessionOptions
from forkwright.protocol.sampling import Sampling
from forkwright.runtime.options import RuntimeOptions
from forkwright.server.replicas.backend import ReplicaBackend
from forkwright.server.replicas.dispatcher import Dispatcher
from forkwright.server.replicas.routing import Router
from forkwright.server.replicas.worker import ReplicaWorker, load_engine
from tests.polling import eventually

OPTIONS = {"device": "cpu", "threads": 1, "kv_cache_tokens": 4096, "draft": "none"}


class Wire:
    def __init__(self, host, prefillers):
        self.station = ReplicaWorker(host, prefillers)
        self.engine = host.engine
        self.reset()

    def reset(self):
        self.is_cut, self.held, self.calls = False, set(), []

    async def __call__(self, method, *arguments):
        self.calls.append(method)
        while method in self.held and not self.is_cut:
            await asyncio.sleep(0.01)
        if not self.is_cut:
            answer = await getattr(self.station, method)(*pickle.loads(pickle.dumps(arguments)))
        if self.is_cut:
            raise fw.UnreachableError("The wire is cut")
        return answer

    async def watch(self):
        while not self.is_cut:
            await asyncio.sleep(0.01)
        raise fw.UnreachableError("The wire is cut")


@pytest.fixture(scope="module")
def wires(tiny):
    """A prefill replica, and two that may use it. They do only if the front tells them that it is up."""
    with ExitStack() as stations:
        wires = []
        for _ in range(3):
            wires.append(
                Wire(load_engine(tiny, RuntimeOptions(**OPTIONS), 1), {2: wires[0]} if wires else {})
            )
            stations.enter_context(closing(wires[-1].station))
        yield wires


@pytest.fixture(scope="module")
def single(tiny):
    with fw.Runtime(tiny, **OPTIONS) as runtime:
        yield runtime


@pytest.fixture
def replicas_client(wires, caplog):
    """Makes a client. No page may be left held, and asyncio may have nothing to complain of."""
    with ExitStack() as clients:
        yield lambda split=False: clients.enter_context(
            Client(ReplicaBackend(Dispatcher(wires[1:], wires[:1] if split else [], Router())))
        )
        for wire in wires:
            wire.reset()
        eventually(lambda: not any(wire.engine.stats().pages_in_use for wire in wires))
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


def connections(client):
    return client._backend.dispatcher.connections


@fw.program
def answer(s, text, tokens=8):
    s += fw.user(text)
    s += fw.assistant(fw.gen("answer", max_tokens=tokens, ignore_eos=True))
    return s.details("answer").token_ids


@fw.program
def review(s, text):
    s += fw.user(text)
    forks = s.fork(3)
    for branch in forks:
        branch += fw.assistant(fw.gen("note", max_tokens=6))
    notes = forks.join("note")
    s.adopt(forks[1])
    s += fw.user("Well?")
    s += fw.assistant(fw.select("mood", ["good", "bad"]), fw.gen("score", regex="[1-5]{3}"))
    return notes, s["mood"], s["score"]


def test_programs_give_what_one_engine_gives(replicas_client, single, prose):
    client, calls = replicas_client(), [review(prose(100, start)) for start in range(0, 600, 100)]
    results = list(client.map(calls, seed=1))
    assert [result.value for result in results] == [result.value for result in single.map(calls, seed=1)]
    assert client._backend.dispatcher.placed == {0: 3, 1: 3}
    assert client.stats().pages_in_use == 0


def test_forks_stay_with_their_program_and_a_prefix_is_followed_within_its_salt(
    replicas_client, wires, prose
):
    client, call = replicas_client(), review(prose(500))

    def stepping(salt):
        before = [wire.engine.steps for wire in wires]
        client.run(call, cache_salt=salt)
        return [number for number, wire in enumerate(wires) if wire.engine.steps > before[number]]

    assert [stepping(salt) for salt in "abba"] == [[1], [2], [2], [1]]


def test_bad_input_ends_only_its_own_program(replicas_client):
    results = list(replicas_client().map([answer("\ud800"), answer("word " * 5000), answer("Hello")]))
    assert [type(result.error) for result in results] == [fw.InputError, fw.ContextLengthError, type(None)]


def test_a_program_with_no_answer_yet_starts_again_elsewhere(replicas_client, wires, single):
    client = replicas_client()
    wires[1].held = {"execute"}
    with ThreadPoolExecutor() as threads:
        running = threads.submit(client.run, answer("Hello"), seed=1)
        eventually(lambda: "execute" in wires[1].calls)
        wires[1].is_cut = True
        assert running.result().value == single.run(answer("Hello"), seed=1).value


def test_a_call_that_starts_again_is_announced_once(replicas_client, wires, monkeypatch):
    backend, heard = replicas_client()._backend, []
    monkeypatch.setattr(wires[1].station._backend, "prefetchers", [lambda sequence: asyncio.Event().wait()])
    channel = backend.open(SessionOptions(stream=True), lambda event: heard.append(type(event)))
    channel.send(Append(0, "Hello"))
    channel.send(Generate(0, 0, Sampling(max_tokens=2)))
    eventually(lambda: heard)
    wires[1].is_cut = True
    eventually(lambda: Done in heard)
    channel.close()
    assert heard.count(Started) == 1


def test_the_front_does_not_hoard_a_session_that_never_asks(replicas_client):
    backend = replicas_client()._backend
    channel = backend.open(SessionOptions(), lambda event: None)
    for _ in range(10):
        channel.send(Append(0, "word " * 200_000))
    eventually(
        lambda: channel._session.connection and channel._session.replay_log is channel._session.prompt is None
    )


def test_a_program_under_way_fails_as_retryable_and_its_replica_comes_back(replicas_client, wires):
    client = replicas_client()
    events = client.stream(answer("Hello", 4000))
    next(event for event in events if event.text)
    wires[1].is_cut = True
    with pytest.raises(fw.UnreachableError, match="try it again"):
        list(events)
    assert client.run(answer("Hello")).value
    wires[1].is_cut = False
    eventually(lambda: connections(client)[0].is_up)
    assert not any(result.error for result in client.map(answer(str(number)) for number in range(4)))
    assert client._backend.dispatcher.placed[0] > 1


def test_with_no_replica_up_work_is_refused_at_once(replicas_client, wires):
    client = replicas_client()
    wires[1].is_cut = wires[2].is_cut = True
    eventually(lambda: not any(connection.is_up for connection in connections(client)))
    with pytest.raises(fw.UnreachableError, match="No replica is up"):
        client.run(answer("Hello"))
    wires[1].is_cut = wires[2].is_cut = False


def test_a_silent_replica_is_given_up(replicas_client, wires, monkeypatch):
    client = replicas_client()
    monkeypatch.setattr("forkwright.server.replicas.connection.TIMEOUT_SECONDS", 0)
    eventually(lambda: not any(connection.is_up for connection in connections(client)))
    monkeypatch.undo()
    eventually(lambda: all(connection.is_up for connection in connections(client)))
    assert client.run(answer("Hello")).value


def test_split_prefill_gives_the_same_tokens_and_leaves_at_most_a_page_to_decode(
    replicas_client, single, prose
):
    client = replicas_client(split=True)
    for length in (1, 15, 16, 17, 700):
        call, salt = answer(prose(length, 2 * length)), f"split {length % 2}"
        split, whole = (each.run(call, seed=1, cache_salt=salt) for each in (client, single))
        assert split.value == whole.value
        assert split.usage.prompt_tokens - split.usage.cached_tokens <= 16
    assert split.usage.computed_tokens >= 700


def test_forks_fetch_what_they_share_once(replicas_client, wires, single, prose):
    call = review(prose(400))
    split, whole = (
        each.run(call, seed=1, cache_salt="forks") for each in (replicas_client(split=True), single)
    )
    assert split.value == whole.value
    assert split.usage.computed_tokens < 600
    assert wires[0].calls.count("prefill") <= 2  # The document, and perhaps the last turn.


def test_a_prompt_is_computed_in_place_when_its_prefill_replica_is_lost(
    replicas_client, wires, single, prose
):
    client, call = replicas_client(split=True), answer(prose(200))
    wires[0].held = {"prefill"}
    with ThreadPoolExecutor() as threads:
        running = threads.submit(client.run, call, seed=1, cache_salt="lost")
        eventually(lambda: "prefill" in wires[0].calls)
        wires[0].is_cut = True
        assert running.result().value == single.run(call, seed=1).value
    assert running.result().usage.cached_tokens == 0


def test_a_program_can_be_cancelled_while_it_waits_for_pages(replicas_client, wires, prose):
    client, call = replicas_client(split=True), answer(prose(200))
    wires[0].held = {"prefill"}
    with pytest.raises(fw.DeadlineError):
        client.run(call, cache_salt="cancelled", timeout=0.2)
    wires[0].held = set()
    assert client.run(call, cache_salt="cancelled").usage.cached_tokens > 200
