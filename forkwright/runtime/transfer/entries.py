"""The files of the disk tier: their names, their checksums and their share of the disk.

A file holds a checksum and then pages' bytes. Its name is a hash of everything that those depend on.
"""

import hashlib
import time
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from forkwright.hub.disk_cache import DiskCache
from forkwright.protocol.step import PAGE_TOKENS
from forkwright.radix import Namespace

VERSION = 1

BLOCK_PAGES = 4
BLOCK_TOKENS = BLOCK_PAGES * PAGE_TOKENS

_CHECKSUM_BYTES = 16
_MOST_SPARE_BYTES = 2**28

Arrays = Sequence[NDArray[np.uint8]]


class EntryNames:
    """The names for one run of tokens. Each block's hash includes that of the block before it."""

    def __init__(self, page_key: str, namespace: Namespace, tokens: list[int]) -> None:
        self._tokens = tokens
        self._hashes = [hashlib.sha256(repr((VERSION, page_key, *namespace)).encode()).digest()]
        for stop in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            self._hashes.append(self._extended(stop - BLOCK_TOKENS, stop))
        self.blocks = [f"block-{each[:16].hex()}" for each in self._hashes[1:]]
        """Each holds the full-attention pages of `BLOCK_TOKENS` tokens."""

    def checkpoint(self, length: int) -> str:
        """It holds the full-attention pages after the last block, the window's pages and the state."""
        return f"checkpoint-{self._extended(length - length % BLOCK_TOKENS, length)[:16].hex()}"

    def _extended(self, start: int, stop: int) -> bytes:
        return hashlib.sha256(
            self._hashes[start // BLOCK_TOKENS] + repr(self._tokens[start:stop]).encode()
        ).digest()


class EntryFiles:
    """Any thread may read, and one writes. Other processes may do both at the same time."""

    def __init__(self, folder: DiskCache) -> None:
        self._folder = folder
        self._room = 0
        """How much may be written before the folder is measured again, which takes long if it is large."""

    def read(self, name: str, arrays: Arrays) -> bool:
        """Fill the arrays. A damaged entry is removed, so that it will be written again."""
        if (file := self._folder.open(name)) is None:
            return False
        try:
            with file:
                checksum = file.read(_CHECKSUM_BYTES)
                is_whole = all(file.readinto(each) == each.nbytes for each in arrays)  # type: ignore[attr-defined]
        except OSError:
            is_whole = False
        if is_whole and checksum == _checksum(name, arrays):
            return True
        self._folder.remove(name)
        return False

    def write(self, name: str, arrays: Arrays) -> None:
        """Raises `OSError` if there is no room."""
        size = _CHECKSUM_BYTES + sum(each.nbytes for each in arrays)
        if size > self._room or not self._folder.folder.is_dir():
            room = max(size, min(self._folder.limit // 16, _MOST_SPARE_BYTES))
            self._folder.make_room(room)
            self._room = room
        self._room -= size
        with self._folder.creating(name) as file:
            file.writelines([_checksum(name, arrays), *(each.data for each in arrays if each.size)])

    def mark_used(self, names: Iterable[str]) -> None:
        """Earlier names count as more recent, so that a prompt is evicted from its end."""
        now = time.time_ns()
        for index, name in enumerate(names):
            self._folder.mark_used(name, now - 1000 * index)


def _checksum(name: str, arrays: Arrays) -> bytes:
    checksum = xxh3_128(name.encode())
    for each in arrays:
        checksum.update(each.data)
    return checksum.digest()
