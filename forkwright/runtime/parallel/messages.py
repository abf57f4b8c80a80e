"""Messages from rank 0 to the other ranks. They are typed MessagePack, not pickles, so none can run code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import safetensors.torch
from torch import Tensor

from forkwright.kernels.layer_weights import LoraWeights
from forkwright.protocol.step import StepPlan
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.models.description import Description
from forkwright.runtime.models.weights import index_safetensors
from forkwright.runtime.options import RunnerOptions
from forkwright.runtime.parallel.layout import ParallelLayout

Value = TypeVar("Value")

RankCommand = StepPlan | dict[str, LoraWeights] | None
"""A step to run, a LoRA adapter to load, or None to shut down."""


@dataclass(frozen=True)
class Setup:
    model: str
    architecture: Architecture
    is_plain: bool
    """Whether the weights are unquantized safetensors."""
    options: RunnerOptions
    layout: ParallelLayout

    @classmethod
    def of(cls, checkpoint: Checkpoint, options: RunnerOptions, layout: ParallelLayout) -> "Setup":
        is_plain = checkpoint.index is index_safetensors
        return cls(checkpoint.name, checkpoint.architecture, is_plain, options, layout)

    def checkpoint(self) -> Checkpoint:
        """Reading a config imports transformers, which takes seconds. A plain checkpoint can skip it."""
        return Checkpoint(self.model, Description(self.architecture) if self.is_plain else None)


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_save)


def decode(data: bytes, kind: type[Value]) -> Value:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_load)


def _save(value: Tensor | Sequence[int]) -> bytes | list[int]:
    return safetensors.torch.save({"": value.contiguous()}) if isinstance(value, Tensor) else list(value)


def _load(_kind: type, data: Any) -> Tensor:
    return safetensors.torch.load(data)[""]
