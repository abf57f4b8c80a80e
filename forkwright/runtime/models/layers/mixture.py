"""The feed-forwards with a mixture of experts."""

from typing import Generic

from forkwright.kernels.interface import Activation, Matrix, Rows, Vector
from forkwright.runtime.models.layers.experts import ExpertsSpec, RoutedExperts
from forkwright.runtime.models.layers.loader import Linear, TensorLoader
from forkwright.runtime.models.layers.mlp import MlpSpec
from forkwright.runtime.models.layers.sublayer import StepRows, Sublayer, SublayerSpec


class MixtureSpec(SublayerSpec, frozen=True):
    """Routed experts and, in some families, a shared expert that every token passes through."""

    experts: ExpertsSpec
    shared: MlpSpec | None = None
    shared_gate: Linear | None = None
    """One output, whose sigmoid scales the shared expert's."""
    latent: tuple[Linear, ...] = ()
    """The projections into and out of the routed experts, if these are narrower than the model."""

    @property
    def linears(self) -> list[Linear]:
        gates = [self.shared_gate] if self.shared_gate else []
        return [*(self.shared.linears if self.shared else []), *gates, *self.latent]

    @property
    def active_parameters(self) -> int:
        return super().active_parameters + self.experts.active_parameters

    def load(self, loader: TensorLoader[Rows, Matrix, Vector]) -> Sublayer[Rows]:
        return Mixture(self, loader)


class Mixture(Generic[Rows, Matrix, Vector]):
    def __init__(self, spec: MixtureSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> None:
        self._kernels = loader.kernels
        self._experts = RoutedExperts(spec.experts, loader)
        self._latent = [loader.linear(linear) for linear in spec.latent]
        self._shared = spec.shared.load(loader) if spec.shared else None
        self._shared_gate = loader.exact_matrix(loader.read(spec.shared_gate)) if spec.shared_gate else None

    def __call__(self, rows: Rows, step: StepRows[Rows], residual: Rows | None) -> Rows:
        kernels, routed = self._kernels, self._routed(rows, residual)
        if self._shared is None:
            return routed
        if self._shared_gate is None:
            return self._shared(rows, step, routed)
        gates = kernels.linear(rows, self._shared_gate)
        shared = kernels.multiply(self._shared(rows, step, None), gates, Activation.SIGMOID)
        return kernels.scale(shared, 1, routed)

    def _routed(self, rows: Rows, residual: Rows | None) -> Rows:
        kernels = self._kernels
        if self._latent:
            narrow, widen = self._latent
            return kernels.linear(self._experts(kernels.linear(rows, narrow), rows), widen, residual)
        routed = self._experts(rows, rows)
        return routed if residual is None else kernels.scale(routed, 1, residual)


class NormedMixtureSpec(MixtureSpec, frozen=True):
    """Gemma 4's. Its router, experts and shared MLP each have their own norms."""

    def load(self, loader: TensorLoader[Rows, Matrix, Vector]) -> Sublayer[Rows]:
        return NormedMixture(self, loader)


class NormedMixture(Generic[Rows, Matrix, Vector]):
    def __init__(self, spec: NormedMixtureSpec, loader: TensorLoader[Rows, Matrix, Vector]) -> None:
        assert spec.shared
        layer, size = spec.experts.layer, spec.experts.hidden_size
        self._kernels = loader.kernels
        self._mlp, self._experts = spec.shared.load(loader), RoutedExperts(spec.experts, loader)
        self._before_router = loader.norm_of(
            loader.tensor(f"{layer}.router.scale", size).float() * size**-0.5
        )
        self._before_mlp = loader.norm(f"{layer}.pre_feedforward_layernorm", size)
        self._after_mlp = loader.norm(f"{layer}.post_feedforward_layernorm_1", size)
        self._before_experts = loader.norm(f"{layer}.pre_feedforward_layernorm_2", size)
        self._after_experts = loader.norm(f"{layer}.post_feedforward_layernorm_2", size)

    def __call__(self, rows: Rows, step: StepRows[Rows], residual: Rows | None) -> Rows:
        dense = self._after_mlp(self._mlp(self._before_mlp(rows), step, None))
        routed = self._after_experts(self._experts(self._before_experts(rows), self._before_router(rows)))
        both = self._kernels.scale(routed, 1, dense)
        return both if residual is None else self._kernels.scale(both, 1, residual)
