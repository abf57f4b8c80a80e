"""A program to compare, and ways to find the ranks or to run them as threads."""

import threading
from contextlib import closing, contextmanager, suppress
from typing import Literal
from unittest.mock import patch

import psutil
import pytest
from pydantic import BaseModel

import forkwright as fw
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.options import RunnerOptions
from forkwright.runtime.parallel.follower import follow
from forkwright.runtime.parallel.heartbeat import HeartbeatMonitor
from forkwright.runtime.parallel.layout import ParallelLayout
from forkwright.runtime.parallel.leader import Leader
from forkwright.runtime.parallel.processes import Processes
from forkwright.runtime.parallel.rank_info import RankInfo


class Verdict(BaseModel):
    score: Literal[1, 2, 3, 4, 5]
    fair: bool


@fw.program
def review(s: fw.State):
    s += fw.user("Essay: Cats are better than dogs, because they are quiet and they wash themselves.")
    forks = s.fork(3)
    for branch, aspect in zip(forks, ["clarity", "evidence", "style"], strict=True):
        branch += fw.user(f"Judge its {aspect}.")
        branch += fw.assistant(fw.gen("note", max_tokens=4, logprobs=True))
        branch += fw.user("Give a verdict as JSON.")
        branch += fw.assistant(fw.gen("verdict", schema=Verdict, logprobs=True))
    details = [branch.details(name) for branch in forks for name in ("note", "verdict")]
    return {
        "verdicts": [verdict.model_dump() for verdict in forks.join("verdict")],
        "tokens": [list(each.token_ids) for each in details],
        "logprobs": [logprob for each in details for logprob in each.logprobs],
    }


def assert_alike(found, expected):
    assert (found["verdicts"], found["tokens"]) == (expected["verdicts"], expected["tokens"])
    assert found["logprobs"] == pytest.approx(expected["logprobs"], abs=5e-3)


def followers(parent=None):
    children = psutil.Process(parent).children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "forkwright.runtime.parallel" in child.cmdline()]


@contextmanager
def in_threads(model, tensor=1, pipeline=1, sequence=1, **options):
    """A leader whose other ranks are threads. The sockets are real, and nothing is imported again."""
    threads, joined = [], threading.Semaphore(0)

    def join(info):
        try:
            return HeartbeatMonitor(info)
        finally:
            joined.release()

    def work(info):
        with suppress(fw.Error):
            follow(info)

    def start(_, size, port):
        # A thread cannot be killed as a process is, so none may still be connecting when the leader fails.
        with patch("forkwright.runtime.parallel.follower.HeartbeatMonitor", join):
            for rank in range(1, size):
                threads.append(
                    threading.Thread(target=work, args=(RankInfo.local(rank, size, port),), daemon=True)
                )
                threads[-1].start()
                joined.acquire()

    options = RunnerOptions(**{"device": "cpu", "threads": 1, "kv_cache_tokens": 256} | options)
    try:
        with patch.object(Processes, "start", start):
            leader = Leader(Checkpoint.open(model), options, ParallelLayout(tensor, pipeline, sequence))
        with closing(leader):
            yield leader
    finally:
        for thread in threads:
            thread.join()
