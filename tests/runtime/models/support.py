"""Tiny random checkpoints, and a way to put a sequence through a runner."""

import json

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from forkwright.protocol.step import NO_STATE, PAGE_TOKENS, Chunk, LogitsRequest, StateSave, StepPlan
from forkwright.runtime.models import Checkpoint, load_runner
from forkwright.runtime.options import RunnerOptions

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "vocab_size": 101,
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def save_tiny(folder, dtype=torch.float32, shard_size="1GB", **fields):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**TINY | fields))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.25)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def load(model, kv_cache_tokens=4096, **options):
    return load_runner(Checkpoint.open(model), RunnerOptions(kv_cache_tokens=kv_cache_tokens, **options))


def chunk_for(runner, tokens, start, pages, state=NO_STATE, save=None, adapter=0):
    """A chunk with pages in the cache groups that the model has. Both KV groups use the same numbers."""
    chunk = Chunk(tokens, start, pages, adapter, pages if runner.cache_layout.window else [])
    if runner.cache_layout.pages.recurrent:
        chunk.state, chunk.saves = state, [] if save is None else [StateSave(chunk.stop, save)]
    return chunk


def logprobs(runner, tokens, chunk_size=256):
    """The log-probability of each token but the first."""
    pages, found = list(range(-(-len(tokens) // PAGE_TOKENS)))[::-1], []
    for start in range(0, len(tokens) - 1, chunk_size):
        targets = tokens[start + 1 : start + 1 + chunk_size]
        chunk = chunk_for(
            runner, tokens[start : start + len(targets)], start, pages, 0 if start else NO_STATE, 0
        )
        runner.forward(StepPlan([chunk], list(range(len(targets))), []))
        found += [
            answer.targets[0]
            for answer in runner.sample([LogitsRequest(targets=[token]) for token in targets])
        ]
    return torch.tensor(found)


def expected_logprobs(model, tokens):
    oracle = LlamaForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        logits = oracle(torch.tensor([tokens[:-1]]), use_cache=False).logits[0]
        return logits[range(len(logits)), tokens[1:]] - logits.logsumexp(-1)
