"""Undoes what llama.cpp's converter does to a tensor's values. Quantized matrices keep their integers."""

from dataclasses import replace

import torch
from torch import Tensor

from forkwright.kernels.interface import Scan
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import Weight, dense
from forkwright.runtime.models.layers.attention import AttentionSpec
from forkwright.runtime.models.layers.block import AnySublayerSpec
from forkwright.runtime.models.layers.scan import ScanSpec
from forkwright.runtime.models.layers.short_convolution import ShortConvolutionSpec


def restore_mixer(spec: AnySublayerSpec, name: str, weight: Weight, interleaves_rope: bool) -> Weight:
    """`name` is within the mixer: "conv1d.weight". A wrong shape is left for `Weights` to report."""
    match spec:
        case AttentionSpec() if interleaves_rope and name.startswith(("q_proj.", "k_proj.")):
            return _rotary_halves(weight, spec.head_size)
        case ShortConvolutionSpec() if name == "conv.weight":
            return dense(weight).unsqueeze(1)
        case ScanSpec():
            weight = _scan_values(name, weight)
            return _grouped_heads(spec, name, weight) if spec.scan.is_delta_rule else weight
    return weight


def _rotary_halves(weight: Weight, head_size: int) -> Weight:
    if weight.shape[0] % head_size:
        return weight
    halves = torch.arange(weight.shape[0]).view(-1, head_size // 2, 2).mT.flatten()
    return Projection(weight).take_outputs(halves).weight


def _scan_values(name: str, weight: Weight) -> Weight:
    match name:
        case "A_log":
            return dense(weight).float().flatten().neg().log()
        case "D" | "norm.weight":
            return dense(weight).flatten()
        case "conv1d.weight":
            return dense(weight).unsqueeze(1)
    return weight


def _grouped_heads(spec: ScanSpec, name: str, weight: Weight) -> Weight:
    """A checkpoint has the value heads of a key head side by side. GGUF cycles through the key heads."""
    values = _value_order(spec.scan, spec.scan.value_size)
    match name.removesuffix(".weight"):
        case "out_proj" if weight.shape[1:] == values.shape:
            return _reorder_inputs(weight, values)
        case "in_proj_z":
            order = values
        case "in_proj_qkv" | "conv1d":
            order = torch.cat([torch.arange(2 * spec.keys_size), 2 * spec.keys_size + values])
        case "in_proj_a" | "in_proj_b" | "A_log" | "dt_bias":
            order = _value_order(spec.scan, 1)
        case _:
            return weight
    return Projection(weight).take_outputs(order).weight if weight.shape[0] == len(order) else weight


def _value_order(scan: Scan, head_size: int) -> Tensor:
    tiled = torch.arange(scan.value_heads * head_size).view(-1, scan.key_heads, head_size)
    return tiled.transpose(0, 1).flatten()


def _reorder_inputs(weight: Weight, order: Tensor) -> Weight:
    if isinstance(weight, Tensor):
        return weight[:, order]
    groups = order.view(-1, weight.group) // weight.group
    if weight.super_scales is not None or (groups != groups[:, :1]).any():
        # Heads share scales, so the kernels have to reorder each row's inputs instead.
        return replace(weight, order=order.argsort())
    offsets = None if weight.offsets is None else weight.offsets[:, groups[:, 0]]
    return replace(
        weight, integers=weight.integers[:, order], scales=weight.scales[:, groups[:, 0]], offsets=offsets
    )
