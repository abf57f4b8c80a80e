"""The weights that a loader passes to a back end for a recurrence, a mixture of experts or an adapter."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from forkwright.kernels.projection import Projection


class ScanWeights(NamedTuple):
    """One number of each for every value head."""

    decay_rates: Tensor
    step_bias: Tensor
    skips: Tensor


class FeedForward(NamedTuple):
    """`down(activation(gate(rows)) * up(rows))`. Without a gate, `up` is its own: ReLU then gives ReLU²."""

    gate: Projection | None
    up: Projection
    down: Projection


@dataclass(frozen=True)
class Routing:
    """Top-k routing: each row goes to its `chosen` experts with the highest weights."""

    chosen: int
    normalizes: bool
    """Whether the chosen experts' weights are renormalized to sum to one."""
    is_sigmoid: bool = False
    """Whether weights are the scores' sigmoids. Otherwise they are their softmax."""
    bias: Tensor | None = None
    """For each expert, what is added to its weight only to choose."""
    scales: Tensor | None = None
    """For each expert, a final factor on its weight."""

    def choose(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's weights, and the experts that they are for."""
        weights = scores.sigmoid() if self.is_sigmoid else scores.softmax(-1)
        choices = (weights if self.bias is None else weights + self.bias).topk(self.chosen).indices
        weights = weights.gather(1, choices)
        if self.normalizes:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights if self.scales is None else weights * self.scales[choices], choices

    def to(self, device: torch.device) -> "Routing":
        bias, scales = (
            each if each is None else each.to(device).float() for each in (self.bias, self.scales)
        )
        return replace(self, bias=bias, scales=scales)


class LoraWeights(NamedTuple):
    """One matrix's LoRA weights: `down` is A, and `up` is B with the adapter's scale multiplied in.

    The adapted matrix is `W + up @ down`. For a gated matrix, `up` has the gate's outputs first.
    """

    down: Tensor
    up: Tensor
