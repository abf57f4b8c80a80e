"""What all mixers and feed-forwards have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

import msgspec

from forkwright.kernels.interface import Matrix, Rows, Vector
from forkwright.runtime.models.layers.loader import Linear, TensorLoader


@dataclass(frozen=True)
class StepRows(Generic[Rows]):
    """What a step computes once for all layers. Each has a row for every token."""

    embeddings: Rows
    cos_sin: Sequence[Rows]
    """One for each of `Architecture.ropes`."""
    keep: Callable[[Rows], Rows] = lambda rows: rows
    """Given a row for every token, returns those that go on: after the last cache write, the logit rows."""


class Sublayer(Protocol[Rows]):
    def __call__(self, rows: Rows, step: StepRows[Rows], residual: Rows | None) -> Rows:
        """The output plus `residual`. A sublayer that writes the cache applies `step.keep` afterwards."""


class SublayerSpec(msgspec.Struct, frozen=True, tag=True):
    """A sublayer's sizes and tensor names. It is tagged, since ranks send specs to each other."""

    @property
    def linears(self) -> Sequence[Linear]:
        """The linear layers that LoRA may adapt."""
        raise NotImplementedError

    @property
    def writes_cache(self) -> bool:
        return False

    @property
    def active_parameters(self) -> int:
        """Roughly, how many weights a token passes through."""
        return sum(linear.outputs * linear.inputs for linear in self.linears)

    def load(self, loader: TensorLoader[Rows, Matrix, Vector]) -> Sublayer[Rows]:
        raise NotImplementedError
