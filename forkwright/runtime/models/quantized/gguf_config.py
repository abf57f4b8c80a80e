"""Translates a GGUF file's metadata into the fields of a `config.json`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from forkwright.hub.gguf import Header
from forkwright.kernels.quantization import dense
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.quantized.gguf_blocks import is_readable, read_tensor

Fields = dict[str, Any]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_FIELDS = {
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.rope_pattern": "no_rope_layers",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_local_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "feed_forward_length": "intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
}

_ROPE_FIELDS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.type": "rope_type",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}

# Keys that are read separately, or that only repeat the tensors' shapes.
_OTHER_KEYS = {
    "attention.value_length",
    "rope.dimension_count",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "vocab_size",
}

_COUNTS = (
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "block_count",
    "embedding_length",
    "expert_count",
    "rope.dimension_count",
)

_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def _gemma(fields: Fields, largest_layers: int) -> Fields:
    """GGUF omits Gemma's attention scale, which follows the head size in all but the largest model."""
    is_largest = fields["num_hidden_layers"] == largest_layers
    size = fields["hidden_size"] // fields["num_attention_heads"] if is_largest else fields["head_dim"]
    return {"query_pre_attn_scalar": size}


def _gemma_3(fields: Fields, keys: Fields) -> Fields:
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10_000.0)}
    ropes = {"full_attention": fields["rope_parameters"], "sliding_attention": local}
    kinds = None if "sliding_window" in fields else ["full_attention"] * fields["num_hidden_layers"]
    return _gemma(fields, 62) | {"rope_parameters": ropes, "layer_types": kinds}


class GgufFamily(NamedTuple):
    model_type: str
    interleaves_rope: bool = False
    """Whether llama.cpp's converter permuted Q and K for its RoPE, which rotates adjacent dimensions."""
    more_fields: Callable[[Fields, Fields], Fields] = lambda _fields, _keys: {}


GGUF_FAMILIES = {
    "llama": GgufFamily(
        "llama", True, lambda fields, _: {"model_type": "mixtral"} if "num_local_experts" in fields else {}
    ),
    "qwen2": GgufFamily("qwen2"),
    "qwen3": GgufFamily("qwen3"),
    "qwen3moe": GgufFamily("qwen3_moe", False, lambda _fields, _keys: {"norm_topk_prob": True}),
    "smollm3": GgufFamily("smollm3", True),
    "phi3": GgufFamily("phi3"),
    "gemma2": GgufFamily("gemma2", False, lambda fields, _: _gemma(fields, 46)),
    "gemma3": GgufFamily("gemma3_text", False, _gemma_3),
    "granite": GgufFamily("granite", True),
    "granitemoe": GgufFamily("granitemoe", True),
}


def read_config(header: Header) -> Fields:
    name = str(header.metadata.get("general.architecture"))
    if name not in GGUF_FAMILIES:
        raise ModelError(
            f"its architecture, {name}, is not supported in GGUF (supported: {', '.join(GGUF_FAMILIES)})"
        )
    prefix = f"{name}."
    keys = {
        key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)
    }
    if unknown := keys.keys() - _FIELDS.keys() - _ROPE_FIELDS.keys() - _OTHER_KEYS:
        raise ModelError(f"{prefix}{min(unknown)} is not supported")
    for kind in {entry.kind for entry in header.tensors.values()}:
        if not is_readable(kind):
            raise ModelError(f"tensors of type {kind.name} are not supported")
    try:
        fields = {"model_type": GGUF_FAMILIES[name].model_type} | _fields(header, keys)
        return fields | GGUF_FAMILIES[name].more_fields(fields, keys)
    except KeyError as error:
        raise ModelError(f"its metadata or tensors give no {error.args[0]}") from error
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"its metadata is not valid: {error}") from error


def _fields(header: Header, keys: Fields) -> Fields:
    _check_counts(header, keys)
    fields = _renamed(keys, _FIELDS)
    fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
    if "no_rope_layers" in fields:
        fields["no_rope_layers"] = [int(uses_rope) for uses_rope in fields["no_rope_layers"]]
    rope = _rope(header, keys, fields["head_dim"])
    return fields | {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "rope_parameters": rope,
        "original_max_position_embeddings": rope.get(
            "original_max_position_embeddings", fields["max_position_embeddings"]
        ),
        # Some families' defaults lie outside a smaller vocabulary. The tokenizer has the real ones.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _check_counts(header: Header, keys: Fields) -> None:
    """Refuse absurd counts early, since memory is allocated from them before shapes are checked."""
    limit = max([len(header.tensors), *(max(entry.shape) for entry in header.tensors.values())])
    for key in _COUNTS:
        if not 0 <= keys.get(key, 0) <= limit:
            raise ModelError(f"it is damaged: {key} is {keys[key]}, which its tensors cannot fit")


def _renamed(keys: Fields, names: Mapping[str, str]) -> Fields:
    """Rename GGUF keys to config fields, dropping those that are turned off by 0 or "none"."""
    return {field: keys[key] for key, field in names.items() if keys.get(key) not in (None, 0, "none")}


def _rope(header: Header, keys: Fields, head_size: int) -> Fields:
    rope = {"rope_type": "default", "rope_theta": 10_000.0} | _renamed(keys, _ROPE_FIELDS)
    if (size := keys.get("rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = size / head_size
    divisors, long, short = (
        dense(read_tensor(header.tensors[name])).tolist() if name in header.tensors else None
        for name in ROPE_TENSORS
    )
    if long or short:
        factor = keys["context_length"] / rope["original_max_position_embeddings"]
        return rope | {"rope_type": "longrope", "factor": factor, "long_factor": long, "short_factor": short}
    return _llama_3_rope(rope, torch.tensor(divisors), size) if divisors else rope


def _llama_3_rope(rope: Fields, divisors: torch.Tensor, size: int) -> Fields:
    """Recover Llama 3's RoPE scaling parameters from the per-frequency divisors that GGUF stores."""
    low, high, original = _LLAMA_3.values()
    factor = float(divisors.max())
    rotations = original / (2 * math.pi * rope["rope_theta"] ** (torch.arange(0, size, 2) / size))
    smoothing = ((rotations - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(divisors, 1 / ((1 - smoothing) / factor + smoothing), rtol=1e-3):
        raise ModelError("its rope_freqs are not Llama 3's, and no others are supported")
    return rope | _LLAMA_3 | {"rope_type": "llama3", "factor": factor}
