"""Everything about a model but its weights, read from its config."""

import sys
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from forkwright.kernels.interface import Activation, Attention, CacheShape, KvGroups, Routing
from forkwright.protocol.errors import ModelError
from forkwright.protocol.step import CacheKind
from forkwright.runtime.models.families import Family, find_family, setting, supported_fields
from forkwright.runtime.models.rope import Rope, read_rope

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}

_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Mixture:
    layers: frozenset[int]
    experts: int
    expert_size: int
    routing: Routing


@dataclass(frozen=True)
class Architecture:
    family: Family
    vocabulary_size: int
    max_context: int
    hidden_size: int
    feed_forward_size: int
    cache: CacheShape
    attention: tuple[Attention, ...]
    """One for each layer."""
    ropes: tuple[Rope, ...]
    mixture: Mixture | None
    activation: Activation
    norm_epsilon: float
    tied_embeddings: bool
    attention_bias: bool
    feed_forward_bias: bool
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    logit_cap: float | None

    @property
    def kv_groups(self) -> KvGroups:
        return KvGroups(self.cache)

    @property
    def window(self) -> int:
        """The widest sliding window among the layers of the window group."""
        return max((each.window or 0 for each in self.attention if each.kind == CacheKind.WINDOW), default=0)

    def mixture_at(self, layer: int) -> Mixture | None:
        return self.mixture if self.mixture and layer in self.mixture.layers else None

    def active_feed_forward_size(self, layer: int) -> int:
        mixture = self.mixture_at(layer)
        return mixture.routing.chosen * mixture.expert_size if mixture else self.feed_forward_size


def read_architecture(fields: Mapping[str, Any]) -> Architecture:
    """Describe the model whose `config.json` holds `fields`, or say why it cannot be run."""
    family = find_family(fields)
    try:
        supported = deepcopy(supported_fields(fields, family))
        # Importing transformers takes seconds, which a refusal should not have to wait for.
        from transformers import AutoConfig

        architecture = _describe(AutoConfig.for_model(**supported), family)
    except ModelError:
        raise
    except Exception as error:  # transformers' validators share no base class.
        raise ModelError(f"its config is not valid: {error}") from error
    _check_sizes(architecture)
    return architecture


def _describe(top_level: Any, family: Family) -> Architecture:
    """`top_level` is a transformers config, which has already applied defaults and renamed legacy fields."""
    config = top_level.text_config if family.has_vision else top_level
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = _layer_types(config)
    # Despite its name, `no_rope_layers` has 1 for a layer that uses RoPE.
    uses_rope = setting(config, "no_rope_layers") or [1] * len(kinds)
    rope_kinds = [kind if uses_rope[layer] else None for layer, kind in enumerate(kinds)]
    ropes = {
        rope_kind: _rope(config, family, head_size, rope_kind) for rope_kind in dict.fromkeys(rope_kinds)
    }
    return Architecture(
        family=family,
        vocabulary_size=config.vocab_size,
        max_context=min(rope.max_context for rope in ropes.values()),
        hidden_size=config.hidden_size,
        feed_forward_size=config.intermediate_size,
        cache=CacheShape(len(kinds), config.num_key_value_heads, head_size),
        attention=tuple(
            _attention(config, head_size, layer, kind, list(ropes).index(rope_kinds[layer]))
            for layer, kind in enumerate(kinds)
        ),
        ropes=tuple(ropes.values()),
        mixture=_mixture(config) if family.has_experts else None,
        activation=_activation(config, "hidden_activation" if family.is_gemma else "hidden_act"),
        norm_epsilon=config.rms_norm_eps,
        tied_embeddings=top_level.tie_word_embeddings,
        attention_bias=setting(config, "attention_bias"),
        feed_forward_bias=setting(config, "mlp_bias"),
        embedding_scale=config.hidden_size**0.5
        if family.is_gemma
        else setting(config, "embedding_multiplier"),
        residual_scale=setting(config, "residual_multiplier"),
        logit_scale=1 / setting(config, "logits_scaling"),
        logit_cap=setting(config, "final_logit_softcapping"),
    )


def _layer_types(config: Any) -> list[str]:
    layers, window = config.num_hidden_layers, setting(config, "sliding_window")
    kinds: list[str] = setting(config, "layer_types") or [_FULL if window is None else _SLIDING] * layers
    if layers < 1 or len(kinds) != layers:
        raise ModelError(f"its config is not valid: it has {layers} layers, and {len(kinds)} layer_types")
    if unknown := set(kinds) - {_FULL, _SLIDING}:
        raise ModelError(f"{min(unknown)!r} is not supported in layer_types (supported: {_FULL}, {_SLIDING})")
    if _SLIDING in kinds and (window is None or window < 1):
        raise ModelError(f"its config is not valid: some layers slide, but sliding_window is {window}")
    return kinds


def _attention(config: Any, head_size: int, layer: int, kind: str, rope: int) -> Attention:
    scale = setting(config, "attention_multiplier")
    return Attention(
        layer,
        config.num_attention_heads,
        (setting(config, "query_pre_attn_scalar") or head_size) ** -0.5 if scale is None else scale,
        window=config.sliding_window if kind == _SLIDING else None,
        soft_cap=setting(config, "attn_logit_softcapping"),
        rope=rope,
    )


def _rope(config: Any, family: Family, head_size: int, layer_type: str | None) -> Rope:
    if layer_type is None:
        return Rope(torch.zeros(head_size // 2), 1.0, sys.maxsize)
    return read_rope(config, head_size, layer_type, may_be_partial="partial_rotary_factor" in family.fields)


def _mixture(config: Any) -> Mixture:
    step, dense_layers = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", ())
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)) - set(dense_layers)
    experts, chosen = config.num_local_experts, config.num_experts_per_tok
    if not 0 < chosen <= experts:
        raise ModelError(f"its config is not valid: num_experts_per_tok is {chosen}, of {experts} experts")
    size = getattr(config, "moe_intermediate_size", config.intermediate_size)
    return Mixture(layers, experts, size, Routing(chosen, setting(config, "norm_topk_prob")))


def _activation(config: Any, field: str) -> Activation:
    name = getattr(config, field)
    if name not in _ACTIVATIONS:
        raise ModelError(f"{field}={name!r} is not supported (supported: {', '.join(_ACTIVATIONS)})")
    return _ACTIVATIONS[name]


def _check_sizes(architecture: Architecture) -> None:
    cache, mixture = architecture.cache, architecture.mixture
    sizes = vars(architecture) | vars(cache) | (vars(mixture) if mixture else {})
    for name, size in sizes.items():
        if type(size) is int and size < 1:
            raise ModelError(f"its config is not valid: {name} is {size}")
    if any(attention.heads % cache.kv_heads for attention in architecture.attention):
        raise ModelError("its config is not valid: num_key_value_heads does not divide num_attention_heads")
