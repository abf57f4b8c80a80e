"""Programs on tiny models with windows or recurrent layers, against transformers and against themselves."""

import random

import pytest
import torch

import forkwright as fw
from tests.runtime.models.families import tiny_model
from tests.runtime.text.tiny_tokenizers import WORDS, byte_level

FAMILIES = ["qwen3_5", "gemma4_text"]
FAMILIES += [pytest.param(each, marks=pytest.mark.slow) for each in ("gpt_oss", "nemotron_h", "lfm2")]
DOCUMENTS = [" ".join(random.Random(seed).choices(WORDS, k=70)) for seed in range(3)]
UNIQUE = {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 3}


@fw.program
def everything(s, document):
    s += document
    forks = s.fork(5)
    forks[0] += " isl" + fw.gen("x", max_tokens=40, ignore_eos=True, prompt_logprobs=0)  # It is healed.
    forks[1] += " " + fw.select("x", ["no", "not the island", "not then", "yes"])
    forks[2] += fw.gen("x", beam_width=3, max_tokens=6)
    forks[3] += fw.gen("x", schema=UNIQUE, max_tokens=40)
    forks[4] += fw.gen("x", regex="(yes|no) the (yes|no) the [a-z]{20}", max_tokens=40)
    for branch in forks:
        branch += " then" + fw.gen("y", max_tokens=30, stop="e", ignore_eos=True)
        branch += fw.gen("z", max_tokens=20, temperature=0, ignore_eos=True)
    return [branch.details(name) for branch in forks for name in "xyz"]


def numbers(result):
    return [(each.token_ids, each.logprobs, each.probabilities, each.beams) for each in result.value]


@pytest.fixture(scope="module", params=FAMILIES)
def hybrid(request, tmp_path_factory):
    """The folder, transformers' model, and each document's result with room to spare."""
    folder, tokenizer = tmp_path_factory.mktemp("hybrid"), byte_level()
    tokenizer.save_pretrained(folder)
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(tokenizer))
    model = tiny_model(request.param, **sizes)
    model.save_pretrained(folder)
    with fw.Runtime(folder, device="cpu", threads=1, kv_cache_tokens=16384) as runtime:
        return folder, model, [runtime.run(everything(each), seed=1) for each in DOCUMENTS]


def test_a_healed_fork_matches_transformers(hybrid):
    _, model, (result, *_) = hybrid
    details = result.value[0]
    ids = details.prompt_token_ids + details.token_ids
    with torch.inference_mode():
        rows = model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)
    expected = rows[range(len(ids) - 1), ids[1:]].tolist()
    assert details.prompt_logprobs[1:] + details.logprobs == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache_tokens": 192, "host_cache_tokens": 4096, "draft": "ngram"},
        pytest.param({"kv_cache_tokens": 192, "step_tokens": 7}, marks=pytest.mark.slow),
        pytest.param({"kv_cache_tokens": 192, "prefix_cache": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_same_answer_under_preemption_and_offload(hybrid, options):
    folder, _, results = hybrid
    with fw.Runtime(folder, device="cpu", threads=1, **options) as runtime:
        for document, expected in [*zip(DOCUMENTS, results, strict=True)] * 2:
            assert numbers(runtime.run(everything(document), seed=1)) == numbers(expected)
        assert runtime.stats().pages_in_use == 0
        assert runtime.stats().preemptions
