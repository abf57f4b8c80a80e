"""Ranks that fail to load or fall silent."""

import threading
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

import forkwright as fw
from forkwright.protocol.step import Chunk, StepPlan
from forkwright.runtime.parallel import roster
from forkwright.runtime.parallel.groups import GlooGroup
from forkwright.runtime.parallel.roster import Roster, host_store
from forkwright.runtime.parallel.seat import Seat
from tests.runtime.models.support import save_tiny
from tests.runtime.parallel.support import followers, in_threads


@pytest.mark.parametrize(("layer", "culprit"), [(0, "Rank 1: The"), (1, "^The")])
def test_a_rank_that_cannot_load_says_why(tmp_path, layer, culprit):
    path, name = save_tiny(tmp_path) / "model.safetensors", f"model.layers.{layer}.mlp.up_proj.weight"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items() if key != name}, path)
    with pytest.raises(fw.ModelError, match=f"{culprit} checkpoint has no tensor '{name}'"):
        in_threads(tmp_path, pipeline=2).__enter__()


def test_a_rank_that_dies_before_it_joins_is_an_error(tiny_chat_model):
    with (
        patch("sys.executable", "false"),
        pytest.raises(fw.EngineError, match=r"Rank 1 has died \(exit status 1"),
    ):
        fw.Runtime(tiny_chat_model, device="cpu", threads=1, tensor_parallel=2)
    assert not followers()


def test_a_step_that_rank_0_abandons_ends_all_ranks(tmp_path):
    with in_threads(save_tiny(tmp_path), tensor=2) as runner:
        with pytest.raises(fw.EngineError, match="token outside"):
            runner.forward(StepPlan([Chunk([101], 0, [0])], [], []))
        assert "token outside" in str(runner.ending.result())


def test_a_wait_lasts_until_the_other_rank_falls_silent(monkeypatch):
    """Its sockets stay open, as do those of a frozen process or a vanished host."""
    store, groups, thaw = host_store(), {}, threading.Event()
    is_frozen = False
    rosters = [
        Roster(Seat.local(0, 2, store.port)),
        Roster(Seat.local(1, 2, store.port), lambda: is_frozen and thaw.wait()),
    ]
    other = threading.Thread(target=lambda: groups.update({1: GlooGroup(rosters[1], "pair", [0, 1])}))
    other.start()
    groups[0] = GlooGroup(rosters[0], "pair", [0, 1])
    other.join()
    is_frozen = True
    monkeypatch.setattr(roster, "SILENT_BEATS", 2)
    with pytest.raises(fw.EngineError, match="Rank 1 has stopped answering"):
        groups[0].add_up(torch.ones(4))
    thaw.set()
    assert "Rank 1 has stopped answering" in str(rosters[1].ending.result())
    for each in (*groups.values(), *rosters):
        each.close()


def test_a_launcher_must_start_as_many_ranks_as_are_asked_for(tiny_chat_model, monkeypatch):
    variables = {"RANK": 0, "WORLD_SIZE": 3, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 3, "MASTER_PORT": 1}
    for name, value in (variables | {"MASTER_ADDR": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(fw.InputError, match="torchrun started 3 ranks"):
        fw.Runtime(tiny_chat_model, device="cpu", tensor_parallel=2)
