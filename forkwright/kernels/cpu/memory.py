"""Raw memory, and typed pointers that work both in Python and in compiled code.

Kernels take pointers, not arrays, so that a call's arguments are 64-bit words, which can be recorded and
replayed.
"""

import mmap
import operator
import struct
from array import array
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable, typeof_impl
from numpy.typing import DTypeLike, NDArray

CACHE_LINE = 64
_SLAB_BYTES = 64 << 20


class PointerType(types.CPointer):  # type: ignore[misc]
    """Numba's type for a `Pointer`. Kernels are specialized on `layout`, so it costs no run-time branch."""

    def __init__(self, element: Any, layout: str = "") -> None:
        super().__init__(element)
        self.layout = layout
        self.name += layout

    @property
    def key(self) -> tuple[Any, str]:
        return self.dtype, self.layout


register_model(PointerType)(models.PointerModel)


class Pointer:
    """An address that keeps its memory alive. Compiled code can index it and add to it."""

    __slots__ = ("address", "layout", "owner")

    def __init__(self, owner: "NDArray[Any] | array[Any] | Records", layout: str = "") -> None:
        self.owner = owner
        self.layout = layout
        memory = owner.words if isinstance(owner, Records) else owner
        self.address: int = memory.buffer_info()[0] if isinstance(memory, array) else memory.ctypes.data

    def __reduce__(self) -> tuple[Any, ...]:
        return Pointer, (self.owner, self.layout)

    if TYPE_CHECKING:

        def __add__(self, elements: int) -> "Pointer": ...
        def __getitem__(self, index: int) -> Any: ...
        def __setitem__(self, index: int, value: Any) -> None: ...


class Grid(NamedTuple):
    """A two-dimensional view of memory, whose rows are `stride` elements apart."""

    start: Pointer
    stride: int


class PaddedVector(NamedTuple):
    start: Pointer
    length: int


class Records:
    """An array of structs, typed like `example`: a named tuple of integers, floats, pointers or tuples."""

    def __init__(self, example: Any, capacity: int = 1) -> None:
        self.type = numba.typeof(example)
        fields = _flatten([example], [])
        self._format = "".join("d" if isinstance(field, float) else "q" for field in fields)
        self.words = array("q", bytes(8 * len(fields) * capacity))
        self.write([example])

    def write(self, records: list[Any]) -> None:
        struct.pack_into(self._format * len(records), self.words, 0, *_flatten(records, []))
        self._keep_alive: object = records

    def write_words(self, words: NDArray[np.int64], owners: object) -> None:
        """Write records that are already flat. `owners` keeps alive the memory that they point to."""
        np.frombuffer(self.words, np.int64)[: words.size] = words.ravel()
        self._keep_alive = owners


def _flatten(fields: Iterable[Any], words: list[float]) -> list[float]:
    for field in fields:
        if isinstance(field, tuple):
            _flatten(field, words)
        else:
            words.append(field.address if isinstance(field, Pointer) else field)
    return words


def reserve(size: int) -> NDArray[np.uint8]:
    """Map `size` zeroed bytes, which use physical memory only once they are written."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Streaming through small pages misses the TLB every 4 KB. Not every system has huge pages.
    with suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


def reserve_pages(count: int, page_bytes: int) -> NDArray[np.uint8]:
    """A pool, with a row for each page. It may be empty, which a mapping may not."""
    return reserve(max(count * page_bytes, 1))[: count * page_bytes].reshape(count, page_bytes)


class Arena:
    """A bump allocator, so that small arrays share huge pages and a step reads its weights in order."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def zeros(self, count: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        size = count * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = reserve(max(size, _SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[round_up(size, CACHE_LINE) :]
        return taken.view(dtype)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@typeof_impl.register(Pointer)  # type: ignore[untyped-decorator]
def _type_of_pointer(pointer: Pointer, _context: Any) -> PointerType:
    owner = pointer.owner
    if isinstance(owner, Records):
        return PointerType(owner.type)
    dtype = np.dtype(owner.typecode) if isinstance(owner, array) else owner.dtype
    return PointerType(numba.from_dtype(dtype), pointer.layout)


@type_callable(operator.add)  # type: ignore[untyped-decorator]
def _type_of_sum(_context: Any) -> Any:
    def resolve(pointer: Any, elements: Any) -> Any:
        return pointer if isinstance(pointer, PointerType) and isinstance(elements, types.Integer) else None

    return resolve


@lower_builtin(operator.add, PointerType, types.Integer)  # type: ignore[untyped-decorator]
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])
