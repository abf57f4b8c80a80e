"""Ranks as real processes. Each costs seconds to start, so each test checks several things."""

import subprocess
import sys

import psutil
import pytest

import forkwright as fw
from forkwright.server.health import EngineMonitor
from tests.polling import eventually
from tests.runtime.parallel.support import assert_alike, followers, review

OPTIONS = {"device": "cpu", "threads": 1, "kv_cache_tokens": 1024}


@pytest.fixture(scope="module")
def expected(tiny_chat_model):
    with fw.Runtime(tiny_chat_model, **OPTIONS) as runtime:
        return runtime.run(review(), seed=1).value


@fw.program
def ramble(s):
    s += "Once"
    s += fw.gen("more", min_tokens=400, max_tokens=400)


@pytest.mark.slow
def test_two_tensor_ranks_match_one_process_until_one_dies(tiny_chat_model, expected):
    with fw.Runtime(tiny_chat_model, tensor_parallel=2, **OPTIONS) as runtime:
        assert_alike(runtime.run(review(), seed=1).value, expected)
        assert runtime.stats().page_copies
        (follower,) = followers()
        assert {each.laddr.ip for each in follower.net_connections()} <= {"127.0.0.1", "::ffff:127.0.0.1"}
        events = runtime.stream(ramble(), timeout=30)
        next(event for event in events if event.text and event.name)
        follower.kill()
        with pytest.raises(fw.EngineError, match=r"Rank 1 has died \(Killed"):
            list(events)
        with pytest.raises(fw.EngineError, match="Rank 1 has died"):
            runtime.run(review(), timeout=30)
        assert EngineMonitor(runtime._backend, stall_seconds=120).status() == "stopped"


@pytest.mark.slow
def test_two_pipeline_ranks_match_one_process_and_end_with_it(tiny_chat_model, expected):
    with fw.Runtime(tiny_chat_model, pipeline_parallel=2, **OPTIONS) as runtime:
        assert_alike(runtime.run(review(), seed=1).value, expected)
        (follower,) = followers()
    assert not follower.is_running()


UNGUARDED_SCRIPT = """
import sys
from forkwright.runtime.parallel.processes import Processes
from forkwright.runtime.parallel.heartbeat import hosted_store

with hosted_store() as port:
    Processes().start(2, port)
    print(flush=True)
    sys.stdin.read()
"""


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_the_others_exit_when_rank_0_is_killed():
    command = [sys.executable, "-c", UNGUARDED_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as leader:
        leader.stdout.readline()
        (follower,) = followers(leader.pid)
        leader.kill()
    eventually(lambda: has_exited(follower))


@fw.program
def long_review(s):
    s += fw.user("".join(f"Line {number}. " for number in range(84)))
    return s.call(review())


def test_two_ranks_serve_a_context_that_neither_pool_holds(tiny_chat_model):
    small = OPTIONS | {"kv_cache_tokens": 384}
    with fw.Runtime(tiny_chat_model, **OPTIONS) as whole:
        expected = whole.run(long_review(), seed=1).value
    with fw.Runtime(tiny_chat_model, **small) as one, pytest.raises(fw.ContextLengthError):
        one.run(long_review(), seed=1)
    with fw.Runtime(tiny_chat_model, sequence_parallel=2, **small) as two:
        assert_alike(two.run(long_review(), seed=1).value, expected)
        again = two.run(long_review(), seed=1)
        assert_alike(again.value, expected)
        assert again.usage.cached_tokens > 0.9 * again.usage.prompt_tokens
        assert two.stats().page_copies
