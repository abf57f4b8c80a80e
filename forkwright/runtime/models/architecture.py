"""The families of model that the decoder can be, and how each one's config describes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forkwright.kernels.interface import Activation, Attention, CacheShape
from forkwright.protocol.errors import ModelError


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    scale: float


@dataclass(frozen=True)
class Architecture:
    """Everything about a model but its weights."""

    vocabulary_size: int
    max_context: int
    hidden_size: int
    feed_forward_size: int
    cache: CacheShape
    attention: tuple[Attention, ...]
    """One for each layer."""
    rope: Rope
    activation: Activation
    norm_epsilon: float
    tied_embeddings: bool
    attention_bias: bool
    feed_forward_bias: bool


@dataclass(frozen=True)
class Family:
    model_class: str
    describe: Callable[[Any], Architecture]
    """Reads transformers' config, in which defaults and old spellings are already settled."""


def _llama(config: Any) -> Architecture:
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    return Architecture(
        vocabulary_size=config.vocab_size,
        max_context=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        feed_forward_size=config.intermediate_size,
        cache=CacheShape(layers, config.num_key_value_heads, config.head_dim),
        attention=tuple(Attention(layer, heads, config.head_dim**-0.5) for layer in range(layers)),
        rope=_rope(config),
        activation=_activation(config.hidden_act),
        norm_epsilon=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        feed_forward_bias=config.mlp_bias,
    )


FAMILIES = {"llama": Family("LlamaForCausalLM", _llama)}

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}

# The other kinds change their frequencies as a sequence grows, which would make cached keys wrong.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")

# Fields that change the arithmetic, each with the value that turns it off.
_UNSUPPORTED_FIELDS = {
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "rope_interleaved": False,
    "sliding_window": None,
}


def read_architecture(fields: Mapping[str, Any]) -> Architecture:
    """Describe the model whose `config.json` holds `fields`, or say why it cannot be run."""
    family = _family(fields)
    for field, neutral in _UNSUPPORTED_FIELDS.items():
        if fields.get(field) not in (None, neutral):
            raise ModelError(f"{field}={fields[field]!r} is not supported")
    # Importing transformers takes seconds, which a refusal should not have to wait for.
    from transformers import AutoConfig

    try:
        architecture = family.describe(AutoConfig.for_model(**fields))
    except ModelError:
        raise
    except Exception as error:  # transformers' validators share no base class.
        raise ModelError(f"its config is not valid: {error}") from error
    _check_sizes(architecture)
    return architecture


def _family(fields: Mapping[str, Any]) -> Family:
    model_type, classes = str(fields.get("model_type")), fields.get("architectures")
    family = FAMILIES.get(model_type)
    if family is None or classes not in (None, [family.model_class]):
        supported = ", ".join(known.model_class for known in FAMILIES.values())
        raise ModelError(
            f"its architecture, {classes or model_type}, is not supported (supported: {supported})"
        )
    return family


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ModelError(f"hidden_act={name!r} is not supported (supported: {', '.join(_ACTIVATIONS)})")
    return _ACTIVATIONS[name]


def _rope(config: Any) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters
    kind = parameters["rope_type"]
    if kind not in _ROPE_TYPES:
        raise ModelError(f"rope_type={kind!r} is not supported (supported: {', '.join(_ROPE_TYPES)})")
    if parameters.get("partial_rotary_factor") not in (None, 1.0):
        raise ModelError(f"partial_rotary_factor={parameters['partial_rotary_factor']} is not supported")
    if kind != "default":
        return Rope(*ROPE_INIT_FUNCTIONS[kind](config))
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    return Rope(1.0 / parameters["rope_theta"] ** exponents, 1.0)


def _check_sizes(architecture: Architecture) -> None:
    cache = architecture.cache
    sizes = vars(architecture) | vars(cache)
    for name, size in sizes.items():
        if type(size) is int and size < 1:
            raise ModelError(f"its config is not valid: {name} is {size}")
    if cache.head_size % 2:
        raise ModelError(f"its config is not valid: RoPE needs an even head_dim, not {cache.head_size}")
    if any(attention.heads % cache.kv_heads for attention in architecture.attention):
        raise ModelError("its config is not valid: num_key_value_heads does not divide num_attention_heads")
