"""Translates a GGUF file's metadata into the fields of a `config.json`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gguf import ExpertGatingFuncType

from forkwright.hub.gguf import Header
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.quantized.gguf_blocks import is_readable
from forkwright.runtime.models.quantized.gguf_rope import ROPE_KEYS, Fields, rope_parameters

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

# Keys that only some families read, that repeat the tensors' shapes, or that llama.cpp ignores in generation.
_OTHER_KEYS = {
    "attention.layer_norm_epsilon",
    "attention.sliding_window_pattern",
    "attention.value_length",
    "pooling_type",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_attn_factor",
    "vocab_size",
}

# Any other key is accepted only if it changes nothing. For most keys, that is when it is zero or empty.
_OFF_VALUES = {
    "attention.causal": (True,),
    "attention.output_scale": (0, 1),
    "expert_gating_func": (0, ExpertGatingFuncType.SOFTMAX),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "full_attention_interval": (0, 1),
    "interleave_moe_layer_step": (0, 1),
    "moe_every_n_layers": (0, 1),
    "rope.scaling.alpha": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.section_order": ("tyxz",),
    "tensor_data_layout": ("Meta AI original pth",),
}

_LIMITS = ("attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
_PATTERNS = ("attention.rope_pattern", "attention.sliding_window_pattern")

_COUNTS = (
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "block_count",
    "embedding_length",
    "expert_count",
    "rope.dimension_count",
)


def _gemma(fields: Fields, keys: Fields, largest_layers: int, period: int) -> Fields:
    """GGUF omits Gemma's attention scale, which follows the head size in all but the largest model."""
    layers = fields["num_hidden_layers"]
    is_largest = layers == largest_layers
    size = fields["hidden_size"] // fields["num_attention_heads"] if is_largest else fields["head_dim"]
    slides = keys.get("attention.sliding_window_pattern", period) if fields["sliding_window"] else 1
    if not isinstance(slides, list):
        slides = [not slides or (layer + 1) % slides for layer in range(layers)]
    kinds = ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides]
    return {"query_pre_attn_scalar": size, "layer_types": kinds}


def _gemma_2(fields: Fields, keys: Fields) -> Fields:
    if keys.get("rope.freq_base_swa") not in (None, fields["rope_parameters"]["rope_theta"]):
        raise ModelError("gemma2.rope.freq_base_swa is not supported")
    return _gemma({"sliding_window": 4096} | fields, keys, largest_layers=46, period=2)


def _gemma_3(fields: Fields, keys: Fields) -> Fields:
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10_000.0)}
    ropes = {"full_attention": fields["rope_parameters"], "sliding_attention": local}
    layers = _gemma({"sliding_window": 0} | fields, keys, largest_layers=62, period=6)
    return layers | {"rope_parameters": ropes}


def _granite(fields: Fields, keys: Fields) -> Fields:
    if keys.get("rope.scaling.finetuned") is False:
        raise ModelError("rope.scaling.finetuned=False, which turns off RoPE in Granite, is not supported")
    return {"attention_multiplier": fields.get("attention_multiplier", fields["head_dim"] ** -0.5)}


class GgufFamily(NamedTuple):
    model_type: str
    interleaves_rope: bool = False
    """Whether llama.cpp's converter permuted Q and K for its RoPE, which rotates adjacent dimensions."""
    more_fields: Callable[[Fields, Fields], Fields] = lambda _fields, _keys: {}
    unused: tuple[str, ...] = ()
    """The prefixes of keys that the converter writes for layers that this family does not have."""


GGUF_FAMILIES = {
    "llama": GgufFamily(
        "llama", True, lambda fields, _: {"model_type": "mixtral"} if "num_local_experts" in fields else {}
    ),
    "qwen2": GgufFamily("qwen2"),
    "qwen3": GgufFamily("qwen3"),
    "qwen3moe": GgufFamily("qwen3_moe", False, lambda _fields, _keys: {"norm_topk_prob": True}),
    "smollm3": GgufFamily("smollm3", True),
    "phi3": GgufFamily("phi3"),
    "gemma2": GgufFamily("gemma2", False, _gemma_2),
    "gemma3": GgufFamily("gemma3_text", False, _gemma_3),
    "granite": GgufFamily("granite", True, _granite, unused=("ssm.", "expert_")),
    "granitemoe": GgufFamily("granitemoe", True, _granite, unused=("ssm.",)),
}


def read_config(header: Header) -> Fields:
    name = str(header.metadata.get("general.architecture"))
    if name not in GGUF_FAMILIES:
        raise ModelError(
            f"its architecture, {name}, is not supported in GGUF (supported: {', '.join(GGUF_FAMILIES)})"
        )
    keys = _architecture_keys(header, name)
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


def _architecture_keys(header: Header, name: str) -> Fields:
    """The keys under the architecture's name, without it. Raises if one has an effect that we lack."""
    if "prism.hadamard.version" in header.metadata:
        raise ModelError("prism.hadamard.version is not supported: the file's weights are rotated")
    keys = {}
    for full_key, value in header.metadata.items():
        owner, _, key = full_key.partition(".")
        if owner == name and not key.startswith(GGUF_FAMILIES[name].unused):
            # Many keys may have a value for each layer.
            is_uniform = isinstance(value, list) and len(set(value)) == 1 and key not in _PATTERNS
            keys[key] = value[0] if is_uniform else value
    for key, value in keys.items():
        if not _is_supported(key, value, keys):
            raise ModelError(f"{name}.{key}={value!r:.200} is not supported")
    return keys


def _is_supported(key: str, value: Any, keys: Fields) -> bool:
    if key in _FIELDS or key in ROPE_KEYS or key in _OTHER_KEYS:
        return key in _PATTERNS or not isinstance(value, list)
    if key.startswith("expert_") and key in _OFF_VALUES and not keys.get("expert_count"):
        return True
    if key.endswith(("_swa", "_out")) and value == keys.get(key[:-4]):
        return True  # The windowed layers, or the output, have the same size as the rest.
    return value in _OFF_VALUES[key] if key in _OFF_VALUES else not value


def _fields(header: Header, keys: Fields) -> Fields:
    _check_counts(header, keys)
    # Zero stands for the default, except in the limits that it turns off.
    fields = {field: keys[key] for key, field in _FIELDS.items() if keys.get(key)}
    fields |= {_FIELDS[key]: keys[key] for key in _LIMITS if key in keys}
    fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
    if "no_rope_layers" in fields:
        fields["no_rope_layers"] = [int(uses_rope) for uses_rope in fields["no_rope_layers"]]
    rope = rope_parameters(header, keys, fields["head_dim"])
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
