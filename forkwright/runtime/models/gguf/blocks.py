"""Reads GGUF tensors. Types of four bits and more keep their integers, except IQ4. Others become int8."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from forkwright.hub.gguf import TensorEntry
from forkwright.kernels.quantization import QuantizedWeight, Weight, join_groups, mxfp4, nvfp4, quantize

Array = NDArray[Any]


class Parts(NamedTuple):
    """A `QuantizedWeight`'s tensors, with a row for each block."""

    integers: Array
    scales: Array
    offsets: Array | None = None
    super_scales: Array | None = None


_FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}

_WEIGHTS_AT_ONCE = 2**19
"""Tensors are converted in slices of this size, so that temporaries stay in the CPU's cache."""


def _half(blocks: Array, start: int) -> Array:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _nibbles(octets: Array, run: int) -> Array:
    """Unpack 4-bit values. In each `run` bytes, the low nibbles come first, and then the high nibbles."""
    runs = octets.reshape(len(octets), -1, run)
    return np.concatenate([runs & 15, runs >> 4], axis=2).reshape(len(octets), -1)


def _five_bits(octets: Array) -> Array:
    integers: Array = (
        _nibbles(octets[:, 4:], 16) | np.unpackbits(octets[:, :4], axis=1, bitorder="little") << 4
    )
    return integers


def _centred(blocks: Array, integers: Array, zero: int) -> Parts:
    return Parts(integers, _half(blocks, 0), -zero * _half(blocks, 0))


def _with_offsets(blocks: Array, integers: Array) -> Parts:
    return Parts(integers, _half(blocks, 0), _half(blocks, 2))


def _super_block(blocks: Array, integers: Array) -> Parts:
    scales, minima = gguf.Q4_K.get_scale_min(blocks[:, 4:16])
    scale, offset = _half(blocks, 0), -_half(blocks, 2)
    return Parts(integers, scale * scales, offset * minima, np.hstack([scale, offset]))


def _q6_k(blocks: Array) -> Parts:
    """Each 32 bytes of high bits hold two bits for each of 128 weights."""
    shifts = np.arange(0, 8, 2, dtype=np.uint8)[:, None]
    high_bits = (blocks[:, 128:192].reshape(-1, 2, 1, 32) >> shifts & 3).reshape(len(blocks), -1)
    integers, scale = (_nibbles(blocks[:, :128], 64) | high_bits << 4) - 32, _half(blocks, 208)
    return Parts(integers, scale * blocks[:, 192:208].view(np.int8), None, np.hstack([scale, 0 * scale]))


def _q5_k(blocks: Array) -> Parts:
    high_bits = np.unpackbits(blocks[:, None, 16:48], axis=1, bitorder="little").reshape(len(blocks), -1)
    return _super_block(blocks, _nibbles(blocks[:, 48:], 32) | high_bits << 4)


_READERS: dict[Kind, tuple[int, Callable[[Array], Parts]]] = {
    Kind.Q4_0: (4, lambda blocks: _centred(blocks, _nibbles(blocks[:, 2:], 16), 8)),
    Kind.Q4_1: (4, lambda blocks: _with_offsets(blocks, _nibbles(blocks[:, 4:], 16))),
    Kind.Q4_K: (4, lambda blocks: _super_block(blocks, _nibbles(blocks[:, 16:], 32))),
    Kind.Q5_0: (5, lambda blocks: _centred(blocks, _five_bits(blocks[:, 2:]), 16)),
    Kind.Q5_1: (5, lambda blocks: _with_offsets(blocks, _five_bits(blocks[:, 4:]))),
    Kind.Q5_K: (5, _q5_k),
    Kind.Q6_K: (6, _q6_k),
    Kind.Q8_0: (8, lambda blocks: Parts(blocks[:, 2:], _half(blocks, 0))),
}


def is_readable(kind: Kind) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def read_tensor(entry: TensorEntry) -> Weight:
    data = np.fromfile(entry.path, np.uint8, entry.size, offset=entry.start)
    if entry.kind in _FLOATS:
        return torch.from_numpy(data).view(_FLOATS[entry.kind]).view(entry.shape)
    # A damaged scale gives NaN, which `Weights` reports with the tensor's name.
    with np.errstate(all="ignore"):
        if len(entry.shape) != 2:
            return torch.from_numpy(gguf.dequantize(data, entry.kind)).view(entry.shape)
        rows, at_once = data.reshape(entry.shape[0], -1), max(1, _WEIGHTS_AT_ONCE // entry.shape[1])
        parts = [
            _convert_rows(rows[first : first + at_once], entry.kind) for first in range(0, len(rows), at_once)
        ]
    return join_groups(lambda *tensors: torch.cat(tensors), *parts)


def _fp4(rows: Array, kind: Kind) -> QuantizedWeight:
    """A block is a byte of scale for each of its groups, and then their 4-bit floats."""
    groups, run = (1, 16) if kind.name == "MXFP4" else (4, 8)
    blocks = rows.reshape(-1, groups * (1 + run))
    codes, scales = (
        torch.from_numpy(part.reshape(len(rows), -1))
        for part in (_nibbles(blocks[:, groups:], run), blocks[:, :groups])
    )
    if kind.name == "MXFP4":
        return mxfp4(codes, scales.view(torch.float8_e8m0fnu))
    return nvfp4(codes, scales.view(torch.float8_e4m3fn), 1.0)


def _convert_rows(rows: Array, kind: Kind) -> QuantizedWeight:
    # By name, since older releases of the package lack these types.
    if kind.name in ("MXFP4", "NVFP4"):
        return _fp4(rows, kind)
    if kind not in _READERS:
        return quantize(torch.from_numpy(gguf.dequantize(rows, kind)), "int8")
    bits, read = _READERS[kind]
    integers, scales, offsets, super_scales = read(rows.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]))

    def by_row(part: Array) -> torch.Tensor:
        return torch.from_numpy(part.reshape(len(rows), -1))

    return QuantizedWeight(
        by_row(integers.view(np.int8)),
        by_row(scales).half(),
        None if offsets is None else by_row(offsets).half(),
        bits,
        super_scales=None if super_scales is None else by_row(super_scales).half().view(len(rows), -1, 2),
    )
