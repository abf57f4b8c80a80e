"""The tensors that stand for one quantized layer in a safetensors file, and how they make its weight."""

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

_ROUNDING_ONLY = (
    *("input_scale", "input_zero_point", "activation_scale", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "q_zero_point", "k_zero_point", "v_zero_point"),
)
"""These say how to round activations and KV to eight bits, which our kernels keep in sixteen or more."""

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word holds each of its eight outputs."""


@dataclass(frozen=True)
class Scheme(ABC):
    sizes: tuple[int, ...]
    """Those that the config gives for groups and blocks. Layers may differ, so a scale's shape picks one."""

    marks: ClassVar[tuple[str, ...]]
    """A layer is quantized if it has one of these tensors."""
    parts: ClassVar[tuple[str, ...]]

    def index(self, files: Sequence[Path]) -> dict[str, Stored]:
        stored = {
            name: tensor
            for name, tensor in index_safetensors(files).items()
            if name.rpartition(".")[2] not in _ROUNDING_ONLY
        }
        for layer, _, mark in [name.rpartition(".") for name in stored]:
            if mark in self.marks:
                names = {part: f"{layer}.{part}" for part in (*self.marks, *self.parts)}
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

    def _group_of_each(self, length: int, count: int) -> Tensor:
        """For `length` inputs or outputs, in `count` groups."""
        fitting = [size for size in (*self.sizes, length, 1) if -(-length // size) == count]
        if not fitting:
            raise ValueError(f"{length} weights have {count} scales")
        return torch.arange(length) // min(fitting, key=lambda size: length % size)


class Awq(Scheme):
    marks = ("qweight",)
    parts = ("qzeros", "scales")

    def convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight:
        integers, zeros = (
            torch.unflatten(_unpack(parts[name], 4), 1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
            for name in ("qweight", "qzeros")
        )
        scales = parts["scales"].T
        return _groups(integers, 4, scales, zeros, self._group_of_each(integers.shape[1], scales.shape[1]))


@dataclass(frozen=True)
class Gptq(Scheme):
    lowers_zeros: bool
    """The first version stores each zero point less one, and borrows from the next when it is 0."""

    marks = ("qweight",)
    parts = ("qzeros", "scales", "g_idx")

    def convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight:
        scales, words = parts["scales"].T, parts["qzeros"]
        bits = 32 * words.shape[1] // len(scales)
        ones = 0x11111111 if bits == 4 else 0x01010101
        zeros = _unpack(words + ones if self.lowers_zeros else words, bits).T
        integers = _unpack(parts["qweight"].T, bits)
        members = (
            parts["g_idx"] if "g_idx" in parts else self._group_of_each(integers.shape[1], scales.shape[1])
        )
        return _groups(integers, bits, scales, zeros, members)


class Scaled(Scheme):
    """compressed-tensors and FP8: a scale for a tensor, an output, a group of inputs or a block."""

    marks = ("weight_scale", "weight_scale_inv")
    parts = ("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx")

    def convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight:
        scales = next(parts[mark] for mark in self.marks if mark in parts).float()
        scales = scales if scales.dim() == 2 else scales.reshape(-1, 1)
        values, bits = self._values(parts)
        lines = self._group_of_each(len(values), len(scales))
        members = parts.get("weight_g_idx")
        if members is None or (members == -1).all():
            members = self._group_of_each(values.shape[1], scales.shape[1])
        if values.is_floating_point():
            return quantize(values.float().mul_(scales[lines][:, members]), "int8")
        return _groups(values, bits, scales[lines], self._zeros(parts, scales, bits)[lines], members)

    def _values(self, parts: Mapping[str, Tensor]) -> tuple[Tensor, int]:
        """FP8 numbers, or unsigned integers, and their bits."""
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
    """The unsigned fields of each row's words, lowest first."""
    if words.dtype != torch.int32 or bits not in (4, 8):
        raise ValueError(f"fields of {bits} bits are packed in {words.dtype}")
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1)


def _groups(integers: Tensor, bits: int, scales: Tensor, zeros: Tensor, members: Tensor) -> QuantizedWeight:
    """For weights that are `scale * (integer - zero)`. `members` gives the group of each input."""
    if zeros.shape != scales.shape or (len(scales), len(members)) != integers.shape or members.min() < 0:
        shapes = [tuple(part.shape) for part in (integers, scales, zeros, members)]
        raise ValueError(f"its integers, scales, zero points and group numbers have shapes {shapes}")
    scales, zeros = scales.float(), zeros.float()
    ranked, order = members.sort(stable=True)
    heads = ranked[::GROUP]
    if not torch.equal(heads.repeat_interleave(GROUP), ranked):
        return quantize((integers - zeros[:, members]) * scales[:, members], "int8")
    if bits == 8:
        integers, zeros = integers ^ 128, zeros - 128
    offsets = (-zeros * scales)[:, heads].half() if bits == 4 or zeros.any() else None
    if torch.equal(ranked, members):
        return QuantizedWeight(integers.contiguous().view(torch.int8), scales[:, heads].half(), offsets, bits)
    return QuantizedWeight(integers[:, order].view(torch.int8), scales[:, heads].half(), offsets, bits, order)
