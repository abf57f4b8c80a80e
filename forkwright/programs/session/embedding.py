"""Asks the engine for embeddings."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from forkwright.programs.session.branch import BranchHandle
from forkwright.protocol.errors import InputError
from forkwright.protocol.operations import Embed

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_TEXTS_AT_ONCE = 256
"""Few enough to fit a server's limit on bodies, and to let other programs' requests in between."""


def embed(handle: BranchHandle, texts: Iterable[str], truncate: bool) -> "NDArray[np.float32]":
    import numpy as np

    listed = tuple(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else None
    if listed is None or not all(isinstance(text, str) for text in listed):
        raise InputError(f"embed takes a list of strings, not {texts!r:.60}")
    vectors: list[bytes] = []
    for start in range(0, len(listed), _TEXTS_AT_ONCE):
        pending = handle.new_result()
        handle.submit(
            Embed(handle.number, pending.id, listed[start : start + _TEXTS_AT_ONCE], truncate), pending
        )
        with handle.reading(pending):
            vectors += pending.future.result().vectors
    return np.array([np.frombuffer(vector, np.float32) for vector in vectors], np.float32)
