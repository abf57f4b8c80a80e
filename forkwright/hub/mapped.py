"""Start-cache entries whose arrays are mapped from the file, and so are shared between processes.

An entry is its arrays, a pickle of the rest, the pickle's position, and a checksum of all that. A pickle
can run code, but so can the compiled kernels beside it: the cache opens only its own user's files.
"""

import io
import mmap
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from forkwright.hub.disk_cache import DiskCache

_ALIGNMENT = 64
_WORD = 8

_Place = tuple[int, str, tuple[int, ...]]
"""An array's position, dtype and shape."""


class _Pickler(pickle.Pickler):
    def __init__(self, value: object) -> None:
        self._pickle = io.BytesIO()
        super().__init__(self._pickle, pickle.HIGHEST_PROTOCOL)
        self.size = 0
        self._arrays: dict[int, tuple[NDArray[Any], _Place]] = {}
        self.dump(value)

    def persistent_id(self, value: object) -> _Place | None:
        if not isinstance(value, np.ndarray):
            return None
        if id(value) not in self._arrays:
            self._arrays[id(value)] = value, (self.size, value.dtype.str, value.shape)
            self.size += value.nbytes + -value.nbytes % _ALIGNMENT
        return self._arrays[id(value)][1]

    def pieces(self) -> Iterator[bytes | memoryview]:
        for array, _ in self._arrays.values():
            yield from (np.ascontiguousarray(array).data, bytes(-array.nbytes % _ALIGNMENT))
        yield from (self._pickle.getvalue(), self.size.to_bytes(_WORD))


class _Unpickler(pickle.Unpickler):
    def __init__(self, memory: memoryview) -> None:
        super().__init__(io.BytesIO(memory[int.from_bytes(memory[-_WORD:]) : -_WORD]))
        self._memory = memory

    def persistent_load(self, place: _Place) -> NDArray[Any]:
        start, dtype, shape = place
        return np.ndarray(shape, dtype, self._memory, start)


def store_mapped(cache: DiskCache, name: str, value: object) -> None:
    """Raises `OSError` if the cache cannot take the entry."""
    pickler, checksum = _Pickler(value), xxh3_64()
    with cache.writing(name, pickler.size) as file:
        for piece in pickler.pieces():
            checksum.update(piece)
            file.write(piece)
        file.write(checksum.digest())


def load_mapped(cache: DiskCache, name: str) -> tuple[Any, int] | None:
    """The value, whose arrays are read-only, and its size in bytes. None if it is missing or damaged."""
    if (file := cache.open(name)) is None:
        return None
    try:
        with file:
            region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # An empty file cannot be mapped.
        return None
    with suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    contents = memoryview(region)[:-_WORD]
    # This also brings in the pages, which the first step would otherwise wait for.
    if xxh3_64(contents).digest() != region[-_WORD:]:
        return None
    return _Unpickler(contents).load(), len(region)
