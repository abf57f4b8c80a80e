"""Parses the headers of GGUF files: the metadata and the table of tensors.

The `gguf` package's reader is not used because it builds arrays for each string, which takes many seconds for
one vocabulary.
"""

import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from forkwright.protocol.errors import ModelError

_VERSIONS = (2, 3)
_NUMBER_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class TensorEntry:
    path: Path
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's dimension order, which is the reverse of GGUF's."""
    start: int

    @property
    def size(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.kind]
        return prod(self.shape) // block_weights * block_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]


def read_header(files: Sequence[Path]) -> Header:
    """Merge the headers of a model's files. The metadata of a split model is in its first file."""
    parts = [_read_part(path) for path in files]
    return Header(parts[0].metadata, {name: entry for part in parts for name, entry in part.tensors.items()})


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ValueError("it is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(data).header(path)
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from error


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._position = 4

    def header(self, path: Path) -> Header:
        version, tensor_count, value_count = self._numbers("IQQ")
        if version not in _VERSIONS:
            raise ValueError(f"GGUF version {version} is not supported (supported: 2 and 3, little-endian)")
        metadata = {self._string(): self._value(self._number("I")) for _ in range(value_count)}
        table: list[tuple[Any, ...]] = [
            (self._string(), self._numbers("Q", self._number("I")), *self._numbers("IQ"))
            for _ in range(tensor_count)
        ]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r}")
        first = self._position + -self._position % alignment
        tensors = {
            name: TensorEntry(path, GGMLQuantizationType(kind), sizes[::-1], first + offset)
            for name, sizes, kind, offset in table
        }
        for name, entry in tensors.items():
            if not entry.size or not entry.shape or entry.shape[-1] % GGML_QUANT_SIZES[entry.kind][0]:
                raise ValueError(f"{entry.shape} is no shape for tensor {name!r}, of type {entry.kind.name}")
            self._require_size(entry.start + entry.size)
        return Header(metadata, tensors)

    def _value(self, kind: int) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        return self._values(*self._numbers("IQ"))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            self._require_size(self._position + 8 * count)
            return [self._string() for _ in range(count)]
        if kind not in _NUMBER_FORMATS:
            raise ValueError(f"its metadata has a value of type {kind}, which is not supported")
        return list(self._numbers(_NUMBER_FORMATS[kind], count))

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _number(self, letter: str) -> Any:
        return self._numbers(letter)[0]

    def _numbers(self, letters: str, count: int = 1) -> tuple[Any, ...]:
        data = self._bytes(struct.calcsize(f"<{letters}") * count)
        return struct.unpack(f"<{count}{letters}", data)

    def _bytes(self, count: int) -> bytes:
        start, self._position = self._position, self._position + count
        self._require_size(self._position)
        return self._data[start : self._position]

    def _require_size(self, end: int) -> None:
        if end > len(self._data):
            raise ValueError(
                f"it is truncated or damaged: it has {len(self._data):,} bytes and needs {end:,}"
            )
