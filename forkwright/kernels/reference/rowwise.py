"""Activations, and RoPE."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.interface import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation, QueryScaling

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.IDENTITY: lambda rows: rows,
    Activation.SILU: functional.silu,
    Activation.GELU_TANH: lambda rows: functional.gelu(rows, approximate="tanh"),
    Activation.SIGMOID: torch.sigmoid,
    Activation.RELU: torch.relu,
}


def multiply(rows: Tensor, gates: Tensor, activation: Activation) -> Tensor:
    if activation is Activation.CLAMPED_SWIGLU:
        gates, rows = gates.clamp(max=SWIGLU_LIMIT), rows.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gates * torch.sigmoid(SWIGLU_SLOPE * gates) * (rows + 1)
    return ACTIVATIONS[activation](gates) * rows


def rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cosines, sines = cos_sin[:, None].chunk(2, dim=-1)
    first, second = heads[..., : cos_sin.shape[1]].chunk(2, dim=-1)
    unrotated = heads[..., cos_sin.shape[1] :]
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, unrotated], dim=-1)


def scale_queries(queries: Tensor, positions: Tensor, scaling: QueryScaling) -> Tensor:
    return queries * (1 + scaling.beta * torch.log1p(positions // scaling.interval))[:, None]
