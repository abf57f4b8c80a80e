"""Reads values from a transformers config, which has already applied defaults and renamed old fields."""

from dataclasses import dataclass
from typing import Any

from forkwright.kernels.interface import Activation
from forkwright.protocol.errors import ModelError

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# Config fields that change the computation, each with the value that turns it off. Some no family supports.
OFF_VALUES = {
    "attention_bias": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "layer_types": None,
    "lm_head_bias": False,
    "logits_scaling": 1,
    "mlp_bias": False,
    "no_rope_layers": None,
    "norm_topk_prob": True,
    "num_experts": None,
    "num_local_experts": None,
    "partial_rotary_factor": 1,
    "per_layer_config": None,
    "quantization_config": None,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "sliding_window": None,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


class UnsupportedSetting(ModelError):
    """The tuned decoder lacks this value of a config field. The general path may have it."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class LayerConfig:
    config: Any
    """The text model's config, with this layer's own values where they differ by layer."""
    number: int
    type: str
    activation: Activation
    rope: int
    max_context: int

    @property
    def name(self) -> str:
        return f"layers.{self.number}"

    @property
    def hidden_size(self) -> int:
        return self.size("hidden_size")

    def size(self, field: str) -> int:
        return size(self.config, field)


def setting(config: Any, field: str) -> Any:
    """Read a config field that only some families have. If it is absent, return its off value."""
    value = getattr(config, field, None)
    return OFF_VALUES[field] if value is None else value


def size(config: Any, field: str) -> int:
    value = getattr(config, field)
    if not isinstance(value, int) or value < 1:
        raise invalid(f"{field} is {value}")
    return value


def head_size(config: Any) -> int:
    if getattr(config, "head_dim", None):
        return size(config, "head_dim")
    if size(config, "num_attention_heads") > size(config, "hidden_size"):
        raise invalid("num_attention_heads is more than hidden_size, and there is no head_dim")
    return size(config, "hidden_size") // size(config, "num_attention_heads")


def named_activation(config: Any, field: str) -> Activation:
    name = getattr(config, field)
    if name not in _ACTIVATIONS:
        supported = ", ".join(_ACTIVATIONS)
        raise UnsupportedSetting(f"{field}={name!r} is not supported (supported: {supported})", field)
    return _ACTIVATIONS[name]


def check_divides(config: Any, part: str, whole: str) -> None:
    if size(config, whole) % size(config, part):
        raise invalid(f"{part} does not divide {whole}")


def invalid(reason: object) -> ModelError:
    return ModelError(f"its config is not valid: {reason}")
