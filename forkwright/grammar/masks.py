"""Operations on token bitmasks: int32 arrays with one bit for each token, set if the token is allowed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forkwright.protocol.step import Mask


def empty_mask(size: int) -> Mask:
    return np.zeros(-(-size // 32), np.int32)


def mask_of(tokens: Sequence[int] | NDArray[np.intp], size: int) -> Mask:
    flags = np.zeros(-(-size // 32) * 32, np.bool_)
    flags[np.asarray(tokens, np.intp)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


def tokens_of(mask: Mask) -> NDArray[np.intp]:
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little").view(np.bool_))


def allows(mask: Mask, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def is_empty(mask: Mask) -> bool:
    return not np.count_nonzero(mask)


def first_token(mask: Mask) -> int:
    index = int((mask != 0).argmax())
    word = mask.item(index)
    return index * 32 + (word & -word).bit_length() - 1
