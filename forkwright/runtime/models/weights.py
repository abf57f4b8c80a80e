"""Tensors by name, from safetensors files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from forkwright.kernels.projection import Projection
from forkwright.protocol.errors import ModelError

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Old checkpoints store this, though it follows from the config.
_DERIVED = "rotary_emb.inv_freq"


class Weights:
    """Each tensor has a mapping of its own, which ends with it, so a file is never resident as a whole."""

    def __init__(self, files: Sequence[Path], progress: "tqdm[Any]") -> None:
        self._unread: dict[str, Path] = {}
        for path in files:
            with _open(path) as file:
                names = file.keys()
            self._unread |= {name: path for name in names if not name.endswith(_DERIVED)}
        self._progress = progress

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise ModelError(f"The checkpoint has no tensor {name!r}")
        with _open(self._unread.pop(name)) as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(
                f"Tensor {name!r} has shape {tuple(tensor.shape)}, but the config implies {shape}"
            )
        if tensor.dtype not in _DTYPES:
            raise ModelError(f"Tensor {name!r} is {tensor.dtype}, which is not supported")
        self._progress.update(tensor.nbytes)
        return tensor

    def projection(self, name: str, outputs: int, inputs: int, bias: bool) -> Projection:
        weight = self.take(f"{name}.weight", outputs, inputs)
        return Projection(weight, self.take(f"{name}.bias", outputs) if bias else None)

    def skip(self, prefix: str) -> None:
        """Leave the tensors whose names start so to another process."""
        self._unread = {name: path for name, path in self._unread.items() if not name.startswith(prefix)}

    def check_all_taken(self) -> None:
        """A tensor that the decoder has no use for means that it would compute some other model."""
        if self._unread:
            raise ModelError(
                f"The checkpoint has tensors that its config does not: {sorted(self._unread)[:3]}"
            )


@contextmanager
def read_weights(files: Sequence[Path]) -> Iterator[Weights]:
    """Shows progress on a terminal, and checks at the end that every tensor was used."""
    size = sum(path.stat().st_size for path in files)
    with tqdm(
        desc="Loading weights", total=size, unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        weights = Weights(files, bar)
        yield weights
    weights.check_all_taken()


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from error
