"""A sublayer with its norms and its residual connection."""

from dataclasses import dataclass
from typing import Generic

from forkwright.kernels.interface import Matrix, Rows, Vector
from forkwright.runtime.models.layers.attention import AttentionSpec
from forkwright.runtime.models.layers.layer_embedding import LayerEmbeddingSpec
from forkwright.runtime.models.layers.loader import TensorLoader
from forkwright.runtime.models.layers.mixture import MixtureSpec, NormedMixtureSpec
from forkwright.runtime.models.layers.mlp import MlpSpec
from forkwright.runtime.models.layers.scan import ScanSpec
from forkwright.runtime.models.layers.short_convolution import ShortConvolutionSpec
from forkwright.runtime.models.layers.sublayer import StepRows

MixerSpec = AttentionSpec | ScanSpec | ShortConvolutionSpec
AnySublayerSpec = MixerSpec | MlpSpec | MixtureSpec | NormedMixtureSpec | LayerEmbeddingSpec


@dataclass(frozen=True)
class BlockSpec:
    """`(hidden + residual_scale * norm_after(sublayer(norm(hidden)))) * scalar`.

    The norms and the scalar are named within the layer, and each may be absent.
    """

    layer: int
    sublayer: AnySublayerSpec
    norm: str | None
    norm_after: str | None = None
    scalar: str | None = None


class ResidualBlock(Generic[Rows, Matrix, Vector]):
    def __init__(
        self, spec: BlockSpec, loader: TensorLoader[Rows, Matrix, Vector], size: int, residual_scale: float
    ) -> None:
        layer = f"layers.{spec.layer}"
        self.writes_cache = spec.sublayer.writes_cache
        self._kernels, self._residual_scale = loader.kernels, residual_scale
        self._norm = loader.norm(f"{layer}.{spec.norm}", size) if spec.norm else None
        self._sublayer = spec.sublayer.load(loader)
        self._norm_after = loader.norm(f"{layer}.{spec.norm_after}", size) if spec.norm_after else None
        self._scalar = float(loader.tensor(f"{layer}.{spec.scalar}", 1)) if spec.scalar else 1.0

    def __call__(self, hidden: Rows, step: StepRows[Rows]) -> Rows:
        residual = step.keep(hidden) if self.writes_cache else hidden
        result = self._add_output(self._norm(hidden) if self._norm else hidden, step, residual)
        return result if self._scalar == 1 else self._kernels.scale(result, self._scalar)

    def _add_output(self, rows: Rows, step: StepRows[Rows], residual: Rows) -> Rows:
        if not self._norm_after and self._residual_scale == 1:
            # The sublayer's last matmul adds the residual at no cost.
            return self._sublayer(rows, step, residual)
        output = self._sublayer(rows, step, None)
        output = self._norm_after(output) if self._norm_after else output
        return self._kernels.scale(output, self._residual_scale, residual)
