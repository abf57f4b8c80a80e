"""Converts a layer's AWQ, GPTQ, FP8 or compressed-tensors tensors into a `QuantizedWeight`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from forkwright.kernels.quantization import GROUP, QuantizedWeight, dense, quantize
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.weights import Stored, index_safetensors

_IGNORED_TENSORS = (
    *("input_scale", "input_zero_point", "activation_scale", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "q_zero_point", "k_zero_point", "v_zero_point"),
)
"""Scales for 8-bit activations and KV. The kernels keep those in 16 bits or more, and do not need them."""

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word holds each of its eight outputs."""


@dataclass(frozen=True)
class Scheme(ABC):
    sizes: tuple[int, ...]
    """The config's group and block sizes. They may vary by layer, so the scales' shape selects one."""

    markers: ClassVar[tuple[str, ...]]
    """A layer is quantized if it has one of these tensors."""
    parts: ClassVar[tuple[str, ...]]

    def index(self, files: Sequence[Path]) -> dict[str, Stored]:
        stored = {
            name: tensor
            for name, tensor in index_safetensors(files).items()
            if name.rpartition(".")[2] not in _IGNORED_TENSORS
        }
        for layer, _, marker in [name.rpartition(".") for name in stored]:
            if marker in self.markers:
                names = {part: f"{layer}.{part}" for part in (*self.markers, *self.parts)}
                parts = {part: stored.pop(name) for part, name in names.items() if name in stored}
                size = sum(part.size for part in parts.values())
                stored[f"{layer}.weight"] = Stored(partial(self._read, layer, parts), size)
        return stored

    @abstractmethod
    def convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight: ...

    def _read(self, layer: str, parts: Mapping[str, Stored]) -> QuantizedWeight:
        try:
            return self.convert({name: dense(part.read()) for name, part in parts.items()})
        except KeyError as error:
            raise ModelError(f"The checkpoint has no tensor '{layer}.{error.args[0]}'") from error
        except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
            raise ModelError(f"The quantized tensors of {layer!r} do not fit together: {error}") from error

    def _group_index(self, length: int, count: int) -> Tensor:
        """The group of each of `length` inputs or outputs, given that there are `count` groups."""
        fitting = [size for size in (*self.sizes, length, 1) if -(-length // size) == count]
        if not fitting:
            raise ValueError(f"{length} weights have {count} scales")
        return torch.arange(length) // min(fitting, key=lambda size: length % size)


class Awq(Scheme):
    markers = ("qweight",)
    parts = ("qzeros", "scales")

    def convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight:
        integers, zeros = (
            torch.unflatten(_unpack(parts[name], 4), 1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
            for name in ("qweight", "qzeros")
        )
        scales = parts["scales"].T
        return _quantized_weight(
            integers, 4, scales, zeros, self._group_index(integers.shape[1], scales.shape[1])
        )


@dataclass(frozen=True)
class Gptq(Scheme):
    has_v1_zeros: bool
    """GPTQ v1 subtracts 1 from each packed zero point, so a zero point of 0 borrows from the next field."""

    markers = ("qweight",)
    parts = ("qzeros", "scales", "g_idx")

    def convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight:
        scales, words = parts["scales"].T, parts["qzeros"]
        bits = 32 * words.shape[1] // len(scales)
        ones = 0x11111111 if bits == 4 else 0x01010101
        zeros = _unpack(words + ones if self.has_v1_zeros else words, bits).T
        integers = _unpack(parts["qweight"].T, bits)
        groups = parts["g_idx"] if "g_idx" in parts else self._group_index(integers.shape[1], scales.shape[1])
        return _quantized_weight(integers, bits, scales, zeros, groups)


class Scaled(Scheme):
    """compressed-tensors and FP8: a scale for a tensor, an output, a group of inputs or a block."""

    markers = ("weight_scale", "weight_scale_inv")
    parts = ("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx")

    def convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight:
        scales = next(parts[marker] for marker in self.markers if marker in parts).float()
        scales = scales if scales.dim() == 2 else scales.reshape(-1, 1)
        values, bits = self._values(parts)
        row_groups = self._group_index(len(values), len(scales))
        groups = parts.get("weight_g_idx")
        if groups is None or (groups == -1).all():
            groups = self._group_index(values.shape[1], scales.shape[1])
        if values.is_floating_point():
            return quantize(values.float().mul_(scales[row_groups][:, groups]), "int8")
        return _quantized_weight(
            values, bits, scales[row_groups], self._zeros(parts, scales, bits)[row_groups], groups
        )

    def _values(self, parts: Mapping[str, Tensor]) -> tuple[Tensor, int]:
        """Return the weights, as FP8 or unsigned integers, and their bit width."""
        if "weight_packed" in parts:
            words, (_, inputs) = parts["weight_packed"], parts["weight_shape"].tolist()
            bits = 4 if words.shape[1] == -(-inputs // 8) else 8
            return _unpack(words, bits)[:, :inputs], bits
        weight = parts["weight"]
        if weight.dtype not in (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2):
            raise ValueError(f"a weight with a scale is {weight.dtype}")
        return (weight if weight.is_floating_point() else weight.view(torch.uint8) ^ 128), 8

    def _zeros(self, parts: Mapping[str, Tensor], scales: Tensor, bits: int) -> Tensor:
        zeros = parts.get("weight_zero_point", torch.zeros_like(scales))
        if zeros.dtype == torch.int32:
            return _unpack(zeros.T, bits).T[: len(scales)]
        return zeros.float().reshape(scales.shape) + (1 << bits - 1)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unpack each row's int32 words into unsigned integers of `bits` bits, lowest bits first."""
    if words.dtype != torch.int32 or bits not in (4, 8):
        raise ValueError(f"fields of {bits} bits are packed in {words.dtype}")
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1)


def _quantized_weight(
    integers: Tensor, bits: int, scales: Tensor, zeros: Tensor, groups: Tensor
) -> QuantizedWeight:
    """For weights that are `scale * (integer - zero)`. `groups` gives the group of each input."""
    if zeros.shape != scales.shape or (len(scales), len(groups)) != integers.shape or groups.min() < 0:
        shapes = [tuple(part.shape) for part in (integers, scales, zeros, groups)]
        raise ValueError(f"its integers, scales, zero points and group numbers have shapes {shapes}")
    scales, zeros = scales.float(), zeros.float()
    sorted_index, order = groups.sort(stable=True)
    blocks = sorted_index[::GROUP]
    if not torch.equal(blocks.repeat_interleave(GROUP), sorted_index):
        return quantize((integers - zeros[:, groups]) * scales[:, groups], "int8")
    if bits == 8:
        integers, zeros = integers ^ 128, zeros - 128
    offsets = (-zeros * scales)[:, blocks].half() if bits == 4 or zeros.any() else None
    if torch.equal(sorted_index, groups):
        return QuantizedWeight(
            integers.contiguous().view(torch.int8), scales[:, blocks].half(), offsets, bits
        )
    return QuantizedWeight(
        integers[:, order].view(torch.int8), scales[:, blocks].half(), offsets, bits, order
    )
