"""A linear layer's weight and bias, possibly quantized, as a loader passes them to a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from forkwright.kernels.number_formats import GROUP, SUPER_GROUP
from forkwright.kernels.quantization import Weight, dense, join_groups, quantize

_SMALL_SHARE = 1 / 16
"""Unquantized parts with less than this share of a fused matrix become int8, so that it stays quantized.

Checkpoints leave the few gate outputs of a recurrent layer unquantized, beside its largest weights.
"""


@dataclass(frozen=True)
class Projection:
    weight: Weight
    """Outputs by inputs."""
    bias: Tensor | None = None
    is_sensitive: bool = False
    """Whether its rounding errors cost the model more than most, so that it is worth another bit."""

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @staticmethod
    def stack(*parts: "Projection") -> "Projection":
        """One projection whose outputs are those of `parts`, side by side."""
        return Projection.join(lambda *tensors: torch.cat(tensors), *parts) if parts[1:] else parts[0]

    @staticmethod
    def join(arrange: Callable[..., Tensor], *parts: "Projection") -> "Projection":
        """Combine the outputs of `parts`. `arrange` gets one tensor from each, with outputs on axis 0."""
        biases = [part.bias for part in parts if part.bias is not None]
        weight = _join_weights(arrange, [part.weight for part in parts])
        return Projection(
            weight, arrange(*biases) if biases else None, any(part.is_sensitive for part in parts)
        )

    def take_outputs(self, chosen: slice | Tensor) -> "Projection":
        return Projection.join(lambda tensor: tensor[chosen], self)

    def take_inputs(self, chosen: slice) -> "Projection":
        """Slice the inputs.

        Only the first slice keeps the bias, so that the slices' results sum to the whole.
        """
        start, stop, _ = chosen.indices(self.inputs)
        return Projection(
            _take_inputs(self.weight, start, stop), None if start else self.bias, self.is_sensitive
        )


def _join_weights(arrange: Callable[..., Tensor], weights: Sequence[Weight]) -> Weight:
    unquantized = sum(len(weight) for weight in weights if isinstance(weight, Tensor))
    if unquantized >= _SMALL_SHARE * sum(weight.shape[0] for weight in weights):
        return arrange(*map(dense, weights))
    quantized = [quantize(weight, "int8") if isinstance(weight, Tensor) else weight for weight in weights]
    if not all(_same_order(quantized[0].order, each.order) for each in quantized):
        quantized = [quantize(dense(each), "int8") for each in quantized]
    if len({(each.fp4, each.group) for each in quantized}) > 1:
        quantized = [
            quantize(dense(each), "int8") if each.fp4 or each.group != GROUP else each for each in quantized
        ]
    return join_groups(arrange, *quantized)


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def _take_inputs(weight: Weight, start: int, stop: int) -> Weight:
    """Slice a weight's inputs. A slice that splits a quantization group is requantized to int8."""
    if isinstance(weight, Tensor):
        return weight[:, start:stop]
    if (start, stop) == (0, weight.shape[1]):
        return weight
    if weight.order is not None or start % weight.group or stop % weight.group:
        return quantize(dense(weight)[:, start:stop], "int8")
    group_slice = slice(start // weight.group, stop // weight.group)
    offsets = None if weight.offsets is None else weight.offsets[:, group_slice]
    super_scales = None
    if weight.super_scales is not None and start % SUPER_GROUP == stop % SUPER_GROUP == 0:
        super_scales = weight.super_scales[:, start // SUPER_GROUP : stop // SUPER_GROUP]
    integers, scales = weight.integers[:, start:stop], weight.scales[:, group_slice]
    return replace(weight, integers=integers, scales=scales, offsets=offsets, super_scales=super_scales)
