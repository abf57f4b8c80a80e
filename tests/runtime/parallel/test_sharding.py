"""Sharded models, against transformers."""

from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import forkwright as fw
from forkwright.kernels.host_tier import HostTier
from forkwright.protocol.step import (
    DEVICE_OVERLAP,
    PAGE_TOKENS,
    CacheKind,
    CacheLayout,
    Chunk,
    LogitsRequest,
    Pools,
    StepPlan,
)
from forkwright.runtime.engine.scheduler import Scheduler
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.adapters import AdapterRegistry
from forkwright.runtime.models.architecture import read_architecture
from forkwright.runtime.parallel.layout import ParallelLayout
from tests.polling import eventually
from tests.runtime.models.adapters import EVERYTHING, SOME, expected_batch, one_batch, save_adapter
from tests.runtime.models.families import expected, found, journey, tiny_model
from tests.runtime.models.support import expected_logprobs, load, logprobs, save_tiny
from tests.runtime.parallel.support import in_threads

TOKENS = [(7 * index * index + 3) % 101 for index in range(40)]


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return save_tiny(
        tmp_path_factory.mktemp("biased"), num_hidden_layers=3, attention_bias=True, mlp_bias=True
    )


@pytest.mark.parametrize(
    ("tensor", "pipeline", "kernels", "batch_tolerance"),
    [(2, 2, "cpu", 0), (3, 1, "cpu", 0), (1, 3, "cpu", 0), (2, 2, "reference", 1e-4)],
)
def test_shards_compute_the_full_model(biased, tensor, pipeline, kernels, batch_tolerance):
    with in_threads(biased, tensor, pipeline, kernels=kernels) as runner:
        chunked, at_once = logprobs(runner, TOKENS, chunk_size=17), logprobs(runner, TOKENS)
    torch.testing.assert_close(chunked, expected_logprobs(biased, TOKENS), atol=2e-3, rtol=0)
    torch.testing.assert_close(chunked, at_once, atol=batch_tolerance, rtol=0)


@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 3), (2, 2), (3, 1), (4, 1), (7, 1), (9, 1)])
def test_every_head_and_unit_is_held_once(tiny_chat_model, tensor, pipeline):
    model, layout = Checkpoint.open(tiny_chat_model).architecture, ParallelLayout(tensor, pipeline)
    shards = [layout.shard(model, rank) for rank in range(layout.size)]
    for name, count in (("self_attn.q_proj", model.hidden_size), ("mlp.up_proj", 150)):
        for layer in range(3):
            masks = [shard.outputs[f"layers.{layer}.{name}"] for shard in shards if layer in shard.layers]
            assert sum(masks).tolist() == [1] * count
    for heads, kv_heads in (shard.split.heads(9, 3) for shard in shards):
        assert heads
        assert set(kv_heads) == {head // 3 for head in heads}


@pytest.mark.parametrize(
    ("family", "tensor", "pipeline"),
    [
        *((family, 2, 2) for family in ["gemma3", "gemma4", "gpt_oss", "phi3", "qwen3_5_moe_text"]),
        *((family, 2, 1) for family in ["granitemoe", "lfm2", "nemotron_h"]),
        *((family, 1, 2) for family in ["granitemoehybrid", "smollm3"]),
    ],
)
def test_families_that_are_unlike_llama(tmp_path, family, tensor, pipeline):
    model, sequences = tiny_model(family), journey(75)
    model.save_pretrained(tmp_path)
    with in_threads(tmp_path, tensor, pipeline, kv_cache_tokens=4096) as runner:
        torch.testing.assert_close(found(runner, sequences), expected(model, sequences), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "layout", "kernels"),
    [
        ("llama", (1, 1, 3), "cpu"),
        ("llama", (2, 2, 2), "cpu"),
        ("gpt_oss", (1, 1, 2), "cpu"),
        ("gpt_oss", (1, 1, 2), "reference"),
        ("qwen3_5_text", (1, 1, 2), "cpu"),
    ],
)
def test_ranks_that_share_a_context_compute_the_full_model(tmp_path, family, layout, kernels):
    model, sequences = tiny_model(family), journey(75)
    model.save_pretrained(tmp_path)
    with in_threads(tmp_path, *layout, kv_cache_tokens=4096, kernels=kernels) as runner:
        torch.testing.assert_close(found(runner, sequences), expected(model, sequences), atol=5e-3, rtol=0)


def test_the_first_stage_runs_a_step_before_the_last_has_run_the_one_before(biased, monkeypatch):
    started, forward = [], HostTier.forward
    monkeypatch.setattr(
        HostTier, "forward", lambda tier, plan: started.append(plan.chunks[0].start) or forward(tier, plan)
    )
    with in_threads(biased, pipeline=3) as runner:
        outputs = []
        for start in range(3):
            runner.forward(StepPlan([Chunk(TOKENS[start : start + 1], start, [0])], [0], []))
            outputs.append(runner.sample([LogitsRequest(targets=[TOKENS[start + 1]])]))
        eventually(lambda: sorted(started) == [0, 0, 1])
        logprobs = torch.tensor([each[0].targets[0] for each in outputs])
    torch.testing.assert_close(logprobs, expected_logprobs(biased, TOKENS[:4]), atol=2e-3, rtol=0)


def test_a_device_gets_its_next_step_before_the_last_one_is_read(biased):
    with in_threads(biased, pipeline=2) as runner:
        runner._runner.overlap, outputs = DEVICE_OVERLAP, []
        with patch.object(runner._runner, "forward", wraps=runner._runner.forward) as forward:
            for start in range(3):
                runner.forward(StepPlan([Chunk(TOKENS[start : start + 1], start, [0])], [0], []))
                if outputs:
                    assert len(list(outputs[-1])) == 1
                    assert forward.call_count == start + 1
                outputs.append(runner.sample([LogitsRequest(targets=[TOKENS[start + 1]])]))
            logprobs = torch.tensor([each[0].targets[0] for each in outputs])
    torch.testing.assert_close(logprobs, expected_logprobs(biased, TOKENS[:4]), atol=2e-3, rtol=0)


def test_a_context_is_no_longer_than_its_windows_pages_allow():
    """The joint pool of full pages may be the larger, when ranks share a context."""
    layouts = [CacheLayout(Pools(40, pages, 0), window=64) for pages in (8, 20)]
    assert [Scheduler(layout, 64).capacity // PAGE_TOKENS for layout in layouts] == [7, 39]


@pytest.mark.parametrize(
    ("fields", "layout", "cause"),
    [
        ({"model_type": "granitemoehybrid"}, (2, 1), "1 groups of recurrent heads"),
        ({"model_type": "gemma4_text"}, (2, 1), "per-layer embeddings"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 6}, (1, 2), "share keys and values"),
    ],
)
def test_what_cannot_be_split_is_refused(fields, layout, cause):
    with pytest.raises(fw.InputError, match=cause):
        ParallelLayout(*layout).check(read_architecture(fields))


def test_adapters_are_sharded_like_the_weights(tmp_path):
    base, tokens = tiny_model("llama"), TOKENS[:20]
    base.save_pretrained(tmp_path)
    adapted = [
        save_adapter(base, tmp_path / "one", **SOME),
        save_adapter(base, tmp_path / "two", **EVERYTHING),
    ]
    with in_threads(tmp_path, 2, 2, kv_cache_tokens=512) as runner:
        AdapterRegistry(Checkpoint.open(tmp_path), {name: tmp_path / name for name in ("one", "two")}).attach(
            runner
        )
        torch.testing.assert_close(
            one_batch(runner, tokens, [0, 1, 2]), expected_batch([base, *adapted], tokens), atol=5e-3, rtol=0
        )


def run_chunk(runner, chunk, target=5, moves=()):
    runner.forward(
        StepPlan([chunk], [len(chunk.tokens) - 1], [], page_moves=[(CacheKind.FULL, *move) for move in moves])
    )
    return list(runner.sample([LogitsRequest(targets=[target])]))


def test_every_rank_moves_its_part_of_a_page_to_the_host_and_back(biased):
    with in_threads(biased, 2, kv_cache_tokens=32, host_cache_tokens=16) as runner:
        run_chunk(runner, Chunk([1, 2, 3], 0, [0]))
        before = run_chunk(runner, Chunk([4], 3, [0]))
        run_chunk(runner, Chunk([9, 9, 9], 0, [0]), moves=[(0, 2)])
        assert run_chunk(runner, Chunk([4], 3, [1]), moves=[(2, 1)]) == before


def test_a_refused_request_leaves_the_ranks_in_sync(biased):
    with in_threads(biased, 2) as runner:
        before = run_chunk(runner, Chunk([1, 2], 0, [0]))
        with pytest.raises(fw.EngineError, match="outside the vocabulary"):
            run_chunk(runner, Chunk([3], 0, [1]), target=101)
        assert run_chunk(runner, Chunk([1, 2], 0, [2])) == before


def test_a_quantized_checkpoint_is_sharded_without_requantizing():
    model = Path(__file__).parents[1] / "models" / "quantized" / "mixtral.gguf"
    tokens = list(range(40))
    with closing(load(model, device="cpu", threads=1)) as whole, in_threads(model, 2) as shards:
        torch.testing.assert_close(logprobs(shards, tokens), logprobs(whole, tokens), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ((7, 1), "tensor_parallel=7 is more than the model's 6 query heads"),
        ((1, 4), "pipeline_parallel=4 is more than the model's 3 layers"),
    ],
)
def test_impossible_layouts_are_refused(biased, layout, message):
    with pytest.raises(fw.InputError, match=message):
        in_threads(biased, *layout).__enter__()


@pytest.mark.parametrize("options", [{"tensor_parallel": 0}, {"pipeline_parallel": None}])
def test_counts_of_ranks_are_whole_numbers(biased, options):
    with pytest.raises(fw.InputError, match="_parallel must be a whole number"):
        fw.Runtime(biased, device="cpu", **options)
