"""Copies a model's weights into the layouts that the kernels read."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.layouts import BLOCK, PANEL, WeightLayout
from forkwright.kernels.cpu.matmul import Matrix, PackedMatrix, Panels, StackedMatrix
from forkwright.kernels.cpu.memory import Arena, Grid, PaddedVector, Pointer, round_up
from forkwright.kernels.cpu.packing import layout_for, pack
from forkwright.kernels.layer_weights import LoraWeights
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import QuantizedWeight, Weight

# The bits of each kind of matrix under `quantize="int4"`. A bit buys the least in the gated ones, which are
# the largest, and the most in the vocabulary table, whose errors go straight into the logits.
_GATED_BITS, _PLAIN_BITS, _TABLE_BITS = 4, 5, 6


class WeightPacker:
    def __init__(self, quantize: str | None) -> None:
        self._quantize = quantize
        self._arena = Arena()

    def vector(self, values: Tensor) -> PaddedVector:
        return PaddedVector(self.grid(values[None]).start, len(values))

    def grid(self, rows: Tensor) -> Grid:
        """Float32 rows, each padded with zeros to whole panels."""
        count, width = rows.shape
        padded = self._arena.zeros(count * round_up(width, PANEL)).reshape(count, -1)
        padded[:, :width] = rows.float().numpy()
        return Grid(Pointer(padded), padded.shape[1])

    def matrix(self, *parts: Projection) -> Matrix:
        """Adjacent parts are fused only if they have one layout, so that none has to become wider."""
        if any(part.outputs % PANEL for part in parts[:-1]):
            parts = (Projection.stack(*parts),)
        alike = groupby(parts, lambda part: self._layout(part, _PLAIN_BITS))
        packed = tuple(self.plain_matrix(Projection.stack(*group)) for _, group in alike)
        return StackedMatrix(packed) if packed[1:] else packed[0]

    def plain_matrix(self, projection: Projection) -> PackedMatrix:
        return self._pack(projection, self._layout(projection, _PLAIN_BITS))

    def exact_matrix(self, projection: Projection) -> PackedMatrix:
        return self._pack(projection, layout_for(projection.weight, None))

    def gated_matrix(self, gate: Projection, up: Projection) -> PackedMatrix:
        both = Projection.join(_interleave, gate, up)
        return replace(self._pack(both, self._layout(both, _GATED_BITS)), is_gated=True)

    def vocabulary_matrix(self, weight: Weight) -> PackedMatrix:
        return self._pack(Projection(weight), self._layout(Projection(weight), _TABLE_BITS))

    def lora(self, matrix: Matrix, lora: LoraWeights) -> tuple[PackedMatrix, PackedMatrix]:
        up = _interleave(*lora.up.chunk(2)) if matrix.parts[0].is_gated else lora.up
        return self.exact_matrix(Projection(lora.down)), self.exact_matrix(Projection(up))

    def _layout(self, projection: Projection, int4_bits: int) -> WeightLayout:
        bits = {"int8": 8, "int4": int4_bits + projection.is_sensitive, None: None}[self._quantize]
        return layout_for(projection.weight, bits)

    def _pack(self, projection: Projection, layout: WeightLayout) -> PackedMatrix:
        weight, order = projection.weight, None
        if isinstance(weight, QuantizedWeight) and weight.order is not None and not layout.is_rotated:
            order = Pointer(weight.order.numpy().astype(np.int32))
        bias = None if projection.bias is None else self.vector(projection.bias).start
        panel_count, blocks = -(-projection.outputs // PANEL), -(-projection.inputs // layout.block_inputs)
        memory = self._arena.zeros(panel_count * blocks * layout.block_bytes, np.uint8)
        pack(weight, layout, torch.from_numpy(memory).view(panel_count, blocks, -1))
        panels = Panels(Pointer(memory, layout.name), blocks, layout.block_bytes, layout.block_inputs)
        return PackedMatrix(panels, layout, projection.outputs, projection.inputs, bias, order)


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Alternate half-panels of gate and up, so that one matmul tile can apply the activation itself."""
    padding = (0, 0) * (gate.dim() - 1) + (0, -len(gate) % BLOCK)
    halves = [torch.unflatten(functional.pad(part, padding), 0, (-1, LANES)) for part in (gate, up)]
    return torch.stack(halves, dim=1).flatten(0, 2)
