"""What the makers' scripts share: models to quantize, text to score, and the record of their answers."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TINY = {
    "vocab_size": 48,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
}


def tiny_model(model_type="llama", **fields):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | fields))
    for name, parameter in model.named_parameters():
        is_norm = "norm" in name
        parameter.data.normal_(float(is_norm), 0.25 if is_norm else parameter.shape[-1] ** -0.5)
        # Casting the whole model would round the frequencies of its RoPE too.
        parameter.data = parameter.data.bfloat16()
    return model.eval()


def sample_tokens(model_name, topic="execmodel"):
    """Of real text for a real model, and random ones for a tiny model, which has no name."""
    if model_name:
        return AutoTokenizer.from_pretrained(model_name).encode(" ".join(topics[topic].split()))[:512]
    return torch.randint(
        TINY["vocab_size"], (40,), generator=torch.Generator().manual_seed(len(topic))
    ).tolist()


@torch.no_grad()
def logits_of(model, tokens):
    return model.float()(torch.tensor([tokens])).logits[0]


def record(path, tokens, logits):
    """Beside the checkpoint at `path`, the log-probability that its makers give each token but the first."""
    logprobs = logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
    answers = {"tokens": tokens, "logprobs": [round(value, 5) for value in logprobs]}
    Path(f"{path}.json").write_text(json.dumps(answers) + "\n")
