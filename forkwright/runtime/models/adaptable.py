"""The matrices that a LoRA adapter may change, and how its modules map to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from forkwright.kernels.interface import Kernels

if TYPE_CHECKING:
    from forkwright.kernels.layer_weights import LoraWeights


class Adaptable(Protocol):
    """What adapters are loaded into: a model's matrices, or under parallelism the `Leader`."""

    def add_adapter(self, loras: dict[str, LoraWeights]) -> None:
        """The weights are keyed by module, as in "layers.0.self_attn.q_proj"."""


@dataclass(frozen=True)
class MatrixSources:
    """Which outputs of which linear layers a back end's matrix holds. It keeps none of their weights."""

    shapes: dict[str, tuple[int, int]]
    """Each linear layer's outputs and inputs."""
    outputs: NDArray[np.int64]
    """Indices into the outputs of them all, side by side."""

    def fuse(self, loras: Mapping[str, LoraWeights]) -> LoraWeights:
        """The matrix's LoRA: A is concatenated, and B is block-diagonal. A missing one has rank zero."""
        import torch

        from forkwright.kernels.layer_weights import LoraWeights

        each = [
            loras.get(name) or LoraWeights(torch.empty(0, inputs), torch.empty(outputs, 0))
            for name, (outputs, inputs) in self.shapes.items()
        ]
        up = torch.block_diag(*(lora.up for lora in each))  # type: ignore[no-untyped-call]
        return LoraWeights(torch.cat([lora.down for lora in each]), up[torch.tensor(self.outputs)])


@dataclass(frozen=True)
class AdaptableMatrices:
    kernels: Kernels[Any, Any, Any]
    matrices: Sequence[tuple[Any, MatrixSources]]

    def add_adapter(self, loras: dict[str, LoraWeights]) -> None:
        self.kernels.add_adapter(
            (matrix, sources.fuse(loras))
            for matrix, sources in self.matrices
            if loras.keys() & sources.shapes
        )
