"""Ranks that fail to load or miss their heartbeats, and ranks that a launcher starts."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock, patch

import pytest
import torch
from safetensors.torch import load_file, save_file

import forkwright as fw
from forkwright.protocol.step import Chunk, StepPlan
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.options import RunnerOptions
from forkwright.runtime.parallel import heartbeat
from forkwright.runtime.parallel.follower import follow
from forkwright.runtime.parallel.groups import GlooGroup, NcclGroup
from forkwright.runtime.parallel.heartbeat import HeartbeatMonitor, hosted_store
from forkwright.runtime.parallel.layout import ParallelLayout
from forkwright.runtime.parallel.leader import Leader
from forkwright.runtime.parallel.rank_info import RankInfo
from tests.polling import TIMEOUT_SECONDS, eventually
from tests.runtime.models.support import expected_logprobs, logprobs, save_tiny
from tests.runtime.parallel.support import in_threads

OPTIONS = RunnerOptions(device="cpu", threads=1, kv_cache_tokens=64)


@pytest.fixture
def tiny(tmp_path):
    return save_tiny(tmp_path)


@pytest.fixture
def port():
    with hosted_store() as port:
        yield port


@pytest.mark.parametrize(("layer", "culprit"), [(0, "Rank 1: The"), (1, "^The")])
def test_a_rank_that_cannot_load_says_why(tiny, layer, culprit):
    path, name = tiny / "model.safetensors", f"model.layers.{layer}.mlp.up_proj.weight"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items() if key != name}, path)
    with pytest.raises(fw.ModelError, match=f"{culprit} checkpoint has no tensor '{name}'"):
        in_threads(tiny, pipeline=2).__enter__()


def test_a_rank_that_dies_before_it_joins_is_an_error(tiny):
    checkpoint = Checkpoint.open(tiny)
    with patch("sys.executable", "false"), pytest.raises(fw.EngineError, match=r"1 has died \(exit status 1"):
        Leader(checkpoint, OPTIONS, ParallelLayout(2, 1))


def test_a_step_that_rank_0_abandons_ends_all_ranks(tiny):
    with in_threads(tiny, tensor=2) as runner:
        with pytest.raises(fw.EngineError, match="token outside"):
            runner.forward(StepPlan([Chunk([101], 0, [0])], [], []))
        assert "token outside" in str(runner.ending.result(TIMEOUT_SECONDS))


def test_a_collective_waits_until_the_other_rank_misses_its_heartbeats(port, monkeypatch):
    """Its sockets stay open, as do those of a frozen process or a vanished host."""
    awake = threading.Event()
    awake.set()
    monitors = [
        HeartbeatMonitor(RankInfo.local(0, 2, port)),
        HeartbeatMonitor(RankInfo.local(1, 2, port), awake.wait),
    ]
    with ThreadPoolExecutor(2) as threads:
        groups = list(threads.map(lambda each: GlooGroup(each, "pair", [0, 1]), monitors))
    awake.clear()
    monkeypatch.setattr(heartbeat, "MAX_MISSED_HEARTBEATS", 2)
    with pytest.raises(fw.EngineError, match="Rank 1 has stopped answering"):
        groups[0].all_reduce(torch.ones(4))
    awake.set()
    assert "Rank 1 has stopped answering" in str(monitors[1].ending.result(TIMEOUT_SECONDS))
    for each in (*reversed(groups), *monitors):
        each.close()


def test_ending_does_not_wait_for_an_abort_that_waits_for_the_graphs(port, monkeypatch):
    graphs_dropped, aborted = threading.Event(), []
    nccl = Mock()
    nccl.return_value.abort = lambda: aborted.append(graphs_dropped.wait(TIMEOUT_SECONDS))
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", nccl, raising=False)
    monkeypatch.setattr(torch, "zeros", Mock())
    with patch.dict("os.environ"), closing(HeartbeatMonitor(RankInfo.local(0, 1, port))) as monitor:
        group = NcclGroup(monitor, "alone", [0])
        monitor.end(fw.CancelledError("Closed"))
        graphs_dropped.set()
        group.close()
    assert eventually(lambda: aborted) == [True]


@pytest.fixture
def launcher(port, monkeypatch):
    """What torchrun sets for rank 0 of two hosts, with a store like its agent's."""
    variables = {
        "RANK": "0",
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_launched_ranks_join_and_shut_down(tiny, launcher):
    tokens = list(range(20))
    with ThreadPoolExecutor(1) as threads:
        follower = threads.submit(follow, replace(RankInfo.launched(2), rank=1))
        with closing(Leader(Checkpoint.open(tiny), OPTIONS, ParallelLayout(2, 1))) as runner:
            found = logprobs(runner, tokens)
        follower.result(TIMEOUT_SECONDS)
    torch.testing.assert_close(found, expected_logprobs(tiny, tokens), atol=2e-3, rtol=0)


def test_a_launcher_must_start_as_many_ranks_as_are_asked_for(tiny, launcher):
    with pytest.raises(fw.InputError, match="torchrun started 2 ranks"):
        fw.Runtime(tiny, device="cpu", tensor_parallel=3)
