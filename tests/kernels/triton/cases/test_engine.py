"""Whole models: through the engine, through graphs, and through `make gpu-check`."""

from typing import Literal

import pytest
import torch
from pydantic import BaseModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import forkwright as fw
from benchmarks import gpu_check
from benchmarks.gpu_model import LLAMA_3_8B, QWEN_3_MOE, RandomWeights, Setup, loaded
from forkwright.kernels.triton import inputs
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import CacheKind, Chunk, LogitsRequest, PageMove, StepPlan
from tests.kernels.triton.support import DEVICE
from tests.runtime.models.support import load, save_tiny

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}


def tiny_setup(**settings):
    config = LLAMA_3_8B | SIZES | {"vocab_size": 288, "num_hidden_layers": 1}
    return Setup(config, DEVICE, torch.float16, **settings)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its tokens are bytes, so that it needs no download."""
    config = SIZES | {"vocab_size": 257, "eos_token_id": 256, "num_hidden_layers": 1}
    folder = save_tiny(tmp_path_factory.mktemp("tiny"), torch.bfloat16, **config)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    return folder


class Pick(BaseModel):
    n: Literal[1, 2, 3, 4, 5]


@fw.program
def poll(s):
    s += "Pick any number that you like from one to five, and give it as JSON, "
    forks = s.fork(2)
    for branch, name in zip(forks, "AB", strict=True):
        branch += name
        branch += fw.gen("pick", schema=Pick, logprobs=True)
        branch += fw.gen("why", max_tokens=2, top_p=0.9, logprobs=True)
    return forks.join("pick"), [branch.details(name) for branch in forks for name in ("pick", "why")]


def test_a_forking_program_with_a_schema_matches_the_reference(tiny):
    def run(**options):
        with fw.Runtime(tiny, kv_cache_tokens=256, threads=1, **options) as runtime:
            result = runtime.run(poll(), seed=1)
            assert runtime.stats().page_copies
            assert not runtime.stats().pages_in_use
        return result.value

    # Without drafts, each step takes its tokens from the one before it, on the device.
    picks, ours = run(device=str(DEVICE), kernels="triton", dtype="float32", draft=None)
    expected_picks, theirs = run(device="cpu", kernels="reference")
    assert picks == expected_picks
    for details, expected in zip(ours, theirs, strict=True):
        assert details.token_ids == expected.token_ids
        assert details.logprobs == pytest.approx(expected.logprobs, abs=5e-3)


def logprobs(runner, *chunks, moves=()):
    rows = list(range(sum(len(chunk.tokens) for chunk in chunks)))
    runner.forward(
        StepPlan(list(chunks), rows, [], page_moves=[PageMove(CacheKind.FULL, *move) for move in moves])
    )
    return torch.tensor(
        [output.targets for output in runner.sample([LogitsRequest(targets=range(9))] * len(rows))]
    )


def test_graphs_follow_their_inputs_when_the_tables_outgrow_them(graphs, monkeypatch):
    monkeypatch.setattr(inputs, "_TABLE_ROOM", 4)
    setup, found = tiny_setup(step_tokens=1), []
    for kind in ("reference", "graphs"):
        with loaded(setup, RandomWeights(setup), kind, pages=2) as runner:
            steps = [Chunk([token], token, [1]) for token in range(3)]
            found.append([logprobs(runner, step) for step in steps])
            runner.forward(StepPlan([], [], [(1, 0)]))
            runner.forward(StepPlan([Chunk([3], 80, [0] * 6)], [], []))
            found[-1].append(logprobs(runner, Chunk([4], 3, [1])))
    torch.testing.assert_close(*found, atol=0.02, rtol=0)


def test_a_step_with_experts_never_waits_for_the_device(graphs):
    """A capture fails at any such wait, and its replays would repeat the routing that it had seen."""
    sizes = {"vocab_size": 64, "head_dim": 16, "moe_intermediate_size": 16, "num_hidden_layers": 1}
    config = QWEN_3_MOE | SIZES | sizes | {"num_experts": 5, "num_experts_per_tok": 2}
    setup, found = Setup(config, DEVICE, torch.float32, step_tokens=1), []
    for kind in ("reference", "graphs"):
        with loaded(setup, RandomWeights(setup), kind, pages=2) as runner:
            found.append([logprobs(runner, Chunk([token], token, [1])) for token in range(3)])
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)


def test_a_page_survives_a_trip_to_the_host(tiny):
    options = {"device": str(DEVICE), "kernels": "triton", "kv_cache_dtype": "fp8", "step_tokens": 1}
    runner = load(tiny, kv_cache_tokens=32, host_cache_tokens=16, **options)
    logprobs(runner, Chunk([1], 0, [0]))
    expected = logprobs(runner, Chunk([4], 1, [0]))
    logprobs(runner, Chunk([9], 0, [0]), moves=[(0, 2)])
    assert torch.equal(logprobs(runner, Chunk([4], 1, [1]), moves=[(2, 1)]), expected)


def test_a_wrong_step_is_refused_and_the_runner_carries_on():
    setup = tiny_setup(step_tokens=2)
    plans = {
        "token": StepPlan([Chunk([288], 0, [0])], [], []),
        "page": StepPlan([Chunk([1], 0, [-1])], [], []),
        "page outside 0 to 1": StepPlan([], [], [(0, 2)]),
        "position": StepPlan([Chunk([1], 16, [0])], [], []),
        "adapter": StepPlan([Chunk([1], 0, [0], adapter=1)], [], []),
        "logit row": StepPlan([Chunk([1], 0, [0])], [1], []),
        "step_tokens": StepPlan([Chunk([1, 2, 3], 0, [0])], [], []),
    }
    with loaded(setup, RandomWeights(setup), "eager", pages=2) as runner:
        for cause, plan in plans.items():
            with pytest.raises(EngineError, match=cause):
                runner.forward(plan)
        assert logprobs(runner, Chunk([1], 0, [0])).isfinite().all()
        for requests in ([], [LogitsRequest(targets=[288])]):
            with pytest.raises(EngineError):
                runner.sample(requests)
    runner.close()
    with pytest.raises(EngineError, match="closed"):
        logprobs(runner, Chunk([1], 0, [0]))


def test_gpu_check_runs_to_its_end(graphs, capsys):
    lengths = {"step_tokens": 3, "context": 3, "prompt": 3, "new_tokens": 4, "batch": 2, "batches": (1,)}
    gpu_check.check([tiny_setup(**lengths, repeats=1, stream_bytes=1024)])
    assert "of the bandwidth" in capsys.readouterr().out
