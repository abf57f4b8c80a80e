"""Copies a model's weights into the layouts that the kernels read."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.cpu import matmul
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.layouts import BLOCK, PANEL, layout_for
from forkwright.kernels.cpu.matmul import PackedMatrix
from forkwright.kernels.cpu.memory import Arena, Grid, Pointer, round_up
from forkwright.kernels.interface import LoraWeights
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import QuantizedWeight, quantize


@dataclass(frozen=True)
class PaddedVector:
    start: Pointer
    length: int


class WeightPacker:
    def __init__(self) -> None:
        self._arena = Arena()

    def vector(self, values: Tensor) -> PaddedVector:
        return PaddedVector(self.grid(values[None]).start, len(values))

    def grid(self, rows: Tensor) -> Grid:
        """Float32 rows, each padded with zeros to whole panels."""
        count, width = rows.shape
        padded = self._arena.zeros(count * round_up(width, PANEL)).reshape(count, -1)
        padded[:, :width] = rows.float().numpy()
        return Grid(Pointer(padded), padded.shape[1])

    def matrix(self, projection: Projection, kind: str | None) -> PackedMatrix:
        weight, order = projection.weight, None
        if isinstance(weight, QuantizedWeight):
            weight = quantize(weight, kind or "int8")
            order = None if weight.order is None else Pointer(weight.order.numpy().astype(np.int32))
        layout = layout_for(weight, kind)
        bias = None if projection.bias is None else self.vector(projection.bias).start
        panels = matmul.pack(weight, layout, self._arena)
        return PackedMatrix(panels, layout, projection.outputs, projection.inputs, bias, order)

    def gated_matrix(self, gate: Projection, up: Projection, kind: str | None) -> PackedMatrix:
        return replace(self.matrix(Projection.join(_interleave, gate, up), kind), is_gated=True)

    def lora(self, matrix: PackedMatrix, lora: LoraWeights) -> tuple[PackedMatrix, PackedMatrix]:
        up = _interleave(*lora.up.chunk(2)) if matrix.is_gated else lora.up
        return self.matrix(Projection(lora.down), None), self.matrix(Projection(up), None)


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Alternate half-panels of gate and up, so that one matmul tile can apply the activation itself."""
    padding = (0, 0) * (gate.dim() - 1) + (0, -len(gate) % BLOCK)
    halves = [torch.unflatten(functional.pad(part, padding), 0, (-1, LANES)) for part in (gate, up)]
    return torch.stack(halves, dim=1).flatten(0, 2)
