"""Reads a layer's mixer from its config."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from msgspec import structs

from forkwright.kernels.interface import Attention, QueryScaling, Scan
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.families.config import (
    FULL,
    SLIDING,
    LayerConfig,
    check_divides,
    head_size,
    invalid,
    named_activation,
    setting,
)
from forkwright.runtime.models.layers.attention import AttentionSpec, AttentionStyle
from forkwright.runtime.models.layers.scan import ScanSpec
from forkwright.runtime.models.layers.short_convolution import ShortConvolutionSpec

HEAD_NORMS = "q_norm", "k_norm"


def attention_layers(**style: Any) -> dict[str, Callable[[LayerConfig], AttentionSpec]]:
    """The readers of full and sliding layers, given the fields of an `AttentionStyle`."""
    return dict.fromkeys((FULL, SLIDING), attention_in(**style))


def attention_in(**style: Any) -> Callable[[LayerConfig], AttentionSpec]:
    return partial(_attention, style=AttentionStyle(**style))


def gemma_4_attention(layer: LayerConfig) -> AttentionSpec:
    config = layer.config
    style = AttentionStyle(
        head_norms=HEAD_NORMS,
        norms_values=True,
        keys_are_values=config.attention_k_eq_v and layer.type == FULL,
    )
    if getattr(config, "skip", None):
        raise ModelError("skip is not supported in per_layer_config")
    spec = _attention(layer, style)
    # The two types of layer differ in head size, so even a window that hides nothing needs its own group.
    attention = replace(spec.attention, scale=1.0, window=_window(layer), stores=not shares_kv(layer))
    return structs.replace(spec, attention=attention)


def shares_kv(layer: LayerConfig) -> bool:
    """Whether a Gemma 4 layer reads the keys and values of the last layer of its type that has its own."""
    return bool(layer.number >= layer.config.num_hidden_layers - layer.config.num_kv_shared_layers)


def gated_delta_net(layer: LayerConfig) -> ScanSpec:
    check_divides(layer.config, "linear_num_key_heads", "linear_num_value_heads")
    scan = Scan(
        key_heads=layer.size("linear_num_key_heads"),
        value_heads=layer.size("linear_num_value_heads"),
        key_size=layer.size("linear_key_head_dim"),
        value_size=layer.size("linear_value_head_dim"),
        is_delta_rule=True,
    )
    taps = layer.size("linear_conv_kernel_dim")
    return ScanSpec(f"{layer.name}.linear_attn", scan, layer.hidden_size, taps, layer.activation)


def granite_mamba(layer: LayerConfig) -> ScanSpec:
    return ScanSpec(
        name=f"{layer.name}.mamba",
        scan=_mamba_scan(layer, "mamba_n_groups", "mamba_n_heads", "mamba_d_state", "mamba_d_head"),
        hidden_size=layer.hidden_size,
        taps=layer.size("mamba_d_conv"),
        activation=layer.activation,
        bias=bool(layer.config.mamba_proj_bias),
        convolution_bias=bool(layer.config.mamba_conv_bias),
    )


def nemotron_mamba(layer: LayerConfig) -> ScanSpec:
    return ScanSpec(
        name=f"{layer.name}.mixer",
        scan=_mamba_scan(layer, "n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim"),
        hidden_size=layer.hidden_size,
        taps=layer.size("conv_kernel"),
        activation=named_activation(layer.config, "mamba_hidden_act"),
        bias=layer.config.use_bias,
        convolution_bias=layer.config.use_conv_bias,
    )


def short_convolution(layer: LayerConfig) -> ShortConvolutionSpec:
    size, taps = layer.hidden_size, layer.size("conv_L_cache")
    return ShortConvolutionSpec(f"{layer.name}.conv", size, size, taps, layer.config.conv_bias)


def _attention(layer: LayerConfig, style: AttentionStyle) -> AttentionSpec:
    config, size, window = layer.config, head_size(layer.config), _window(layer)
    check_divides(config, "num_key_value_heads", "num_attention_heads")
    scale = setting(config, "attention_multiplier")
    attention = Attention(
        layer=0,  # `Architecture.with_blocks` gives each layer its place in the cache.
        heads=config.num_attention_heads,
        scale=(setting(config, "query_pre_attn_scalar") or size) ** -0.5 if scale is None else scale,
        window=window if window and window < layer.max_context else None,
        soft_cap=setting(config, "attn_logit_softcapping"),
        rope=layer.rope,
        query_scaling=_query_scaling(config),
    )
    name, bias = f"{layer.name}.{style.module}", setting(config, "attention_bias")
    return AttentionSpec(name, style, attention, layer.hidden_size, config.num_key_value_heads, size, bias)


def _window(layer: LayerConfig) -> int | None:
    if layer.type != SLIDING:
        return None
    window: int | None = setting(layer.config, "sliding_window")
    if window is None or window < 1:
        raise invalid(f"some layers slide, but sliding_window is {window}")
    return window


def _query_scaling(config: Any) -> QueryScaling | None:
    parameters = getattr(config, "rope_parameters", None) or {}
    if not (beta := parameters.get("llama_4_scaling_beta")):
        return None
    if (interval := parameters.get("original_max_position_embeddings") or 0) < 1:
        raise invalid("llama_4_scaling_beta needs original_max_position_embeddings")
    return QueryScaling(beta, interval)


def _mamba_scan(layer: LayerConfig, groups: str, heads: str, state_size: str, head_size: str) -> Scan:
    check_divides(layer.config, groups, heads)
    least, most = layer.config.time_step_limit or (0.0, math.inf)
    # Some configs spell "no limit" as the largest double.
    limits = float(least), math.inf if most > torch.finfo(torch.float32).max else float(most)
    sizes = layer.size(groups), layer.size(heads), layer.size(state_size), layer.size(head_size)
    return Scan(*sizes, is_delta_rule=False, step_limits=limits)
