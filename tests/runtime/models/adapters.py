"""Tiny adapters, made by PEFT."""

import copy

import torch
from peft import LoraConfig, get_peft_model

from forkwright.runtime.models import Checkpoint, load_runner
from forkwright.runtime.models.adapters import AdapterRegistry
from forkwright.runtime.options import RunnerOptions
from tests.runtime.models.families import step
from tests.runtime.models.support import chunk_for

EVERYTHING = {
    "target_modules": "all-linear",
    "r": 4,
    "lora_alpha": 6,
    "rank_pattern": {"down_proj": 35, "layers.1.self_attn.o_proj": 2},
    "alpha_pattern": {"o_proj": 1.5},
}
SOME = {
    "target_modules": ["v_proj", "up_proj", "o_proj"],
    "layers_to_transform": [1],
    "r": 3,
    "use_rslora": True,
}


def save_adapter(base, folder, seed=1, **options):
    """Returns the adapted model."""
    model = get_peft_model(copy.deepcopy(base), LoraConfig(**options))
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0.0, 0.15)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def load_adapted(folder, sources, **options):
    checkpoint = Checkpoint.open(folder)
    adapters = AdapterRegistry(checkpoint, {str(source): source for source in sources})
    return load_runner(checkpoint, RunnerOptions(kv_cache_tokens=512, **options), adapt=adapters.attach)


def one_batch(runner, tokens, adapters):
    """Pages run against the order of the chunks, since a back end may sort by them."""
    chunks = [
        chunk_for(runner, tokens, 0, [20 - 2 * index, 21 - 2 * index], adapter=own)
        for index, own in enumerate(adapters)
    ]
    return step(runner, *chunks).view(len(adapters), len(tokens), -1)


def expected_batch(models, tokens):
    with torch.inference_mode():
        return torch.cat(
            [
                model(input_ids=torch.tensor([tokens]), use_cache=False).logits.log_softmax(-1)
                for model in models
            ]
        )
