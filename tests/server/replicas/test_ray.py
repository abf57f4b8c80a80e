"""`serve --replicas` on a local Ray cluster. `benchmarks/replicas.py` has the longer checks."""

import ipaddress
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from typer.testing import CliRunner

import forkwright as fw
from forkwright.cli import app
from tests.polling import eventually
from tests.server.support import COMPLETIONS, chunks, metric
from tests.serving import serving


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def check_routing(http, prose):
    for repeat in (False, True):
        for start in (0, 500):
            usage = http.post(COMPLETIONS, json={"prompt": prose(400, start)}).json()["usage"]
            assert (usage["prompt_tokens_details"]["cached_tokens"] > 390) == repeat
    assert [metric(http, "replica_requests_total", replica=replica) for replica in "01"] == [2, 2]


def check_a_killed_replica(http, victim):
    def last_chunk(seed):
        body = {"prompt": "Count:", "max_tokens": 60_000, "ignore_eos": True, "stream": True, "seed": seed}
        with http.stream("POST", COMPLETIONS, json=body) as response:
            return next(chunk for chunk in chunks(response) if "error" in chunk or is_over)

    is_over, begun = False, metric(http, "time_to_first_token_seconds_count")
    with ThreadPoolExecutor() as threads:
        streams = [threads.submit(last_chunk, seed) for seed in range(2)]
        eventually(lambda: metric(http, "time_to_first_token_seconds_count") == begun + 2)
        victim.kill()
        eventually(lambda: any(stream.done() for stream in streams))
        is_over = True
    errors = [stream.result()["error"] for stream in streams if "error" in stream.result()]
    assert [(error["code"], error["kind"]) for error in errors] == [("unavailable", "UnreachableError")]
    assert http.post(COMPLETIONS, json={"prompt": "Hello"}).status_code == 200
    assert http.get("/health").status_code == 200


@pytest.mark.slow
def test_replicas_serve_on_loopback_survive_a_crash_and_leave_no_process(tiny, prose):
    with (
        serving(os.fspath(tiny), "--replicas", "2", "--drain-seconds", "0") as (server, url),
        httpx.Client(base_url=url, timeout=None) as http,
    ):
        processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
        sockets = [each for process in filter(is_alive, processes) for each in process.net_connections()]
        assert all(is_loopback(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end)
        check_routing(http, prose)
        replicas = [each for each in filter(is_alive, processes) if "ServeReplica" in "".join(each.cmdline())]
        check_a_killed_replica(http, replicas[0])
        processes += processes[0].children(recursive=True)
        server.terminate()
        assert server.wait() == 0
    assert not any(map(is_alive, processes))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve m --replicas 2 --device cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("serve m --prefill-replicas 1 --no-prefix-cache", "needs the prefix cache"),
        ("serve m --prefill-replicas 1 --tensor-parallel 2", "tensor or pipeline"),
        ("serve m --port 0 --ray-address nowhere", "give the HOST:PORT"),
        ("run f.py:p --url http://127.0.0.1:1 --replicas 2", "goes with --model"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_ray_starts(command, cause):
    with pytest.raises(fw.Error, match=cause):
        CliRunner().invoke(app, command.split(), catch_exceptions=False)


def test_without_ray_the_command_says_what_to_install():
    script = "import sys; sys.modules['ray'] = None; from forkwright.cli import main; main()"
    command = [sys.executable, "-c", script, "serve", "m", "--replicas", "2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr == "forkwright: Replicas need Forkwright's `ray` extra\n"
