"""Tensors by name, each read when it is needed, so that a checkpoint is never resident as a whole."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import QuantizedWeight, Weight, dense
from forkwright.protocol.errors import ModelError

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Old checkpoints store this, though it follows from the config.
_DERIVED = "rotary_emb.inv_freq"


class Stored(NamedTuple):
    read: Callable[[], Weight]
    size: int
    """Its bytes in the file, for the progress bar."""
    shape: tuple[int, ...] = ()
    """Its shape in a safetensors file, before any unpacking."""
    read_matrix: Callable[[int], Weight] | None = None
    """For a quantized stack of matrices: reads one as it is. `read` dequantizes them all."""


Index = Callable[[Sequence[Path]], dict[str, Stored]]
"""Finds the tensors in files of some format, and names them as a plain checkpoint would."""


class Weights:
    def __init__(self, stored: Mapping[str, Stored], progress: "tqdm[Any]") -> None:
        self._unread = dict(stored)
        self._progress = progress

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        return dense(self._take(name, shape))

    def projection(self, name: str, outputs: int, inputs: int, bias: bool) -> Projection:
        """Read a linear layer. Unlike `take`, this does not dequantize."""
        weight, bias_name = self._take(f"{name}.weight", (outputs, inputs)), f"{name}.bias"
        # AutoGPTQ gave every layer a bias, of zeros if it had none.
        if not bias and bias_name in self and not dense(self._unread[bias_name].read()).any():
            del self._unread[bias_name]
        return Projection(weight, self.take(bias_name, outputs) if bias else None)

    def stack(self, name: str, count: int, outputs: int, inputs: int) -> Iterator[Weight]:
        """Read a stack of matrices one at a time. Unlike `take`, this does not dequantize."""
        stored = self._unread.get(name)
        if stored is None or stored.read_matrix is None or stored.shape[0] != count:
            return iter(self.take(name, count, outputs, inputs).unbind())
        del self._unread[name]
        self._progress.update(stored.size)
        return (_checked(name, stored.read_matrix(index), (outputs, inputs)) for index in range(count))

    def skip(self, prefix: str) -> None:
        """Ignore the tensors whose names start with `prefix`."""
        self._unread = {name: stored for name, stored in self._unread.items() if not name.startswith(prefix)}

    def check_all_taken(self) -> None:
        """An unused tensor means that the checkpoint has a feature that the decoder would silently omit."""
        if self._unread:
            raise ModelError(
                f"The checkpoint has tensors that its config does not: {sorted(self._unread)[:3]}"
            )

    def _take(self, name: str, shape: tuple[int, ...]) -> Weight:
        if name not in self._unread:
            raise ModelError(f"The checkpoint has no tensor {name!r}")
        stored = self._unread.pop(name)
        weight = _checked(name, stored.read(), shape)
        self._progress.update(stored.size)
        return weight


def _checked(name: str, weight: Weight, shape: tuple[int, ...]) -> Weight:
    if weight.shape != shape:
        raise ModelError(f"Tensor {name!r} has shape {tuple(weight.shape)}, but the config implies {shape}")
    if isinstance(weight, Tensor):
        if weight.dtype not in _DTYPES:
            raise ModelError(f"Tensor {name!r} is {weight.dtype}, which is not supported")
        return weight
    return check_scales(name, weight)


def check_scales(name: str, weight: QuantizedWeight) -> QuantizedWeight:
    numbers = weight.scales, weight.offsets, weight.global_scales
    if not all(part is None or part.isfinite().all() for part in numbers):
        raise ModelError(f"Tensor {name!r} is damaged: some of its scales are not finite")
    return weight


def index_safetensors(files: Sequence[Path]) -> dict[str, Stored]:
    stored = {}
    for path in files:
        with _open(path) as file:
            names = file.keys()
            for name in names:
                if not name.endswith(_DERIVED):
                    tensor = file.get_slice(name)
                    stored[name] = Stored(
                        partial(_read, path, name), _size(tensor), tuple(tensor.get_shape())
                    )
    return stored


def has_float16(files: Sequence[Path]) -> bool:
    with _open(files[0]) as file:
        names = file.keys()
        return any(file.get_slice(name).get_dtype() == "F16" for name in names)


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Loading is thousands of small operations. On busy cores, each would wait for all of torch's threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def read_weights(files: Sequence[Path], index: Index = index_safetensors) -> Iterator[Weights]:
    """Shows progress on a terminal, and checks at the end that every tensor was used."""
    stored = index(files)
    size = sum(tensor.size for tensor in stored.values())
    bar = tqdm(desc="Loading weights", total=size, unit="B", unit_scale=True, leave=False, disable=None)
    with bar, one_torch_thread():
        weights = Weights(stored, bar)
        yield weights
    weights.check_all_taken()


def _size(tensor: Any) -> int:
    """A tensor's size in bytes. Its dtype's name includes the bit width, as in BF16 and F8_E4M3."""
    bits = re.search(r"\d+", tensor.get_dtype())
    return prod(tensor.get_shape()) * (int(bits[0]) if bits else 8) // 8


def _read(path: Path, name: str) -> Tensor:
    """Map the file anew for each tensor, so that freeing the tensor releases its memory."""
    with _open(path) as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from error
