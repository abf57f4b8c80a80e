"""`fw.connect`: connections, leases and network faults. Tests that take `client` run over HTTP too."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

import pytest

import forkwright as fw
from tests.polling import wait_until_free
from tests.server.served_programs import review, story

CLIENT = """
import sys, time
import forkwright as fw
with fw.connect(sys.argv[1]) as client, client.state() as s:
    s += "Go" + fw.gen("x", max_tokens=2)
    s["x"]
    print(sorted({"torch", "transformers", "numba"} & set(sys.modules)), flush=True)
    time.sleep(60)
"""


class Relay:
    """A TCP proxy between a client and the server, which can freeze or cut their connections."""

    def __init__(self, url):
        self.flowing = threading.Event()
        self.flowing.set()
        self._server = ("127.0.0.1", urlsplit(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        while self._sockets:
            with closing(self._sockets.pop()) as end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._sockets.append(self._listener)
        self.cut()
        self.flowing.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(self._server)]
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError):
            while (data := source.recv(65536)) and self.flowing.wait():
                sink.sendall(data)


@contextmanager
def relayed(url, **options):
    with closing(Relay(url)) as relay, fw.connect(relay.url, **options) as client:
        yield relay, client


def test_a_seed_gives_what_it_gives_in_process(runtime, remote):
    here, there = (one.run(review("Cats."), seed=7, temperature=1) for one in (runtime, remote))
    assert here.value == there.value
    assert here.details("verdict").logprobs == there.details("verdict").logprobs


def test_a_forks_branches_share_their_steps(remote):
    with remote.state() as s:
        before = remote.stats().steps
        forks = s.fork(16)
        forks += "Count:\n" + fw.gen("x", max_tokens=8, ignore_eos=True)
        forks.join("x")
        assert remote.stats().steps - before < 2 * 8


def test_a_concurrent_map_needs_no_more_connections_than_one_program(server_url):
    together = threading.Barrier(128)

    @fw.program
    def meet(s, number):
        s += f"{number}\u2028\n\n"
        text = s.text()
        together.wait(60)
        return text

    with relayed(server_url) as (relay, client):
        results = client.map(map(meet, range(128)), concurrency=128)
        assert [result.value for result in results] == [f"{number}\u2028\n\n" for number in range(128)]
        assert len(relay._sockets) == 2 * 2


def test_a_killed_client_frees_its_pages_and_never_needed_torch(server_url, remote):
    with subprocess.Popen([sys.executable, "-c", CLIENT, server_url], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"[]\n"
            assert remote.stats().pages_in_use
        finally:
            process.kill()
    wait_until_free(remote)


def test_a_slow_tool_keeps_its_state_past_the_lease(server_url):
    with fw.connect(server_url, lease_seconds=1.5) as client, client.state() as s:
        s += "Go" + fw.gen("x", max_tokens=1)
        s["x"]
        time.sleep(2)
        assert s.text() == "Go" + s["x"]


@pytest.mark.parametrize(
    ("fault", "seconds"), [(Relay.cut, 30), (lambda relay: relay.flowing.clear(), 1.5)], ids=["cut", "frozen"]
)
def test_a_lost_connection_is_an_error_and_the_next_program_starts_afresh(server_url, remote, fault, seconds):
    with relayed(server_url, lease_seconds=seconds) as (relay, client):
        events = client.stream(story(8000))
        next(events)
        fault(relay)
        with pytest.raises(fw.UnreachableError, match=r"127\.0\.0\.1"):
            list(events)
        wait_until_free(remote)
        relay.flowing.set()
        assert client.run(story(1)).usage.generated_tokens == 1


def test_closing_a_client_ends_its_programs(server_url, remote):
    client = fw.connect(server_url + "/v1/")
    events = client.stream(story(8000))
    next(events)
    client.close()
    with pytest.raises(fw.CancelledError, match="client is closed"):
        list(events)
    with pytest.raises(fw.CancelledError, match="client is closed"):
        client.run(story())


def test_text_past_the_servers_body_limit_ends_only_its_own_program(remote):
    long, short = remote.map([review("a" * 2**23), story(1)])
    assert (type(long.error), short.error) == (fw.ContextLengthError, None)


def test_a_wrong_address_is_refused_at_once(server_url):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(fw.UnreachableError, match="Cannot connect"):
            fw.connect(f"http://127.0.0.1:{not_listening.getsockname()[1]}")
    with pytest.raises(fw.UnreachableError, match="No Forkwright server"):
        fw.connect(server_url + "/elsewhere")
    with pytest.raises(fw.InputError, match="http://"):
        fw.connect("127.0.0.1:8000")
    with pytest.raises(fw.InputError, match="one line"):
        fw.connect(server_url, api_key="secret\n")
