"""What rank 0 tells the others. It is all MessagePack of declared types, so no message can run code."""

from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import safetensors.torch
from torch import Tensor

from forkwright.runtime.models import Checkpoint, RunnerOptions
from forkwright.runtime.parallel.layout import Layout

Value = TypeVar("Value")


@dataclass(frozen=True)
class Setup:
    """The checkpoint comes with its config read, which spares the other ranks the import of transformers."""

    checkpoint: Checkpoint
    options: RunnerOptions
    layout: Layout


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=lambda tensor: safetensors.torch.save({"": tensor}))


def decode(data: bytes, kind: type[Value]) -> Value:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_tensor)


def _tensor(_kind: type, data: Any) -> Tensor:
    return safetensors.torch.load(data)[""]
