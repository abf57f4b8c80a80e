"""A prompt's images, as the scheduler and the cache see them."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from forkwright.protocol.step import Chunk, ImageRows


class EncodedImage(NamedTuple):
    digest: bytes
    positions: list[int]
    features: NDArray[np.float32]
    grid: tuple[int, int] | None
    """For M-RoPE, its rows and columns."""


class PromptImages:
    def __init__(self, images: Sequence[EncodedImage], decoder_token: int, is_bidirectional: bool) -> None:
        self._images = images
        self._decoder_token = decoder_token
        self._is_bidirectional = is_bidirectional

    def keys(self, tokens: list[int]) -> list[int]:
        """The tokens, with each image's first one replaced by its digest, which no token can equal.

        The cache matches prefixes, so that is enough to set apart all that follows.
        """
        keys = tokens.copy()
        for image in self._images:
            if image.positions[0] < len(keys):
                keys[image.positions[0]] = -1 - int.from_bytes(image.digest)
        return keys

    def whole_span(self, stop: int) -> range | None:
        """The image that a chunk would split by ending at `stop`, if its rows must be in one step."""
        spans = (range(image.positions[0], image.positions[-1] + 1) for image in self._images)
        return next(
            (span for span in spans if self._is_bidirectional and span.start < stop < span.stop), None
        )

    def attach(self, chunk: Chunk) -> Chunk:
        """The chunk as the runner needs it."""
        tokens, rows = chunk.tokens.copy(), []
        for image in self._images:
            own = slice(bisect_left(image.positions, chunk.start), bisect_left(image.positions, chunk.stop))
            if positions := image.positions[own]:
                rows.append(ImageRows(positions, image.features[own].tobytes()))
            for position in positions:
                tokens[position - chunk.start] = self._decoder_token
        rope = list(map(self._rope_position, range(chunk.start, chunk.stop))) if self._images[0].grid else []
        return replace(chunk, tokens=tokens, images=rows, rope_positions=rope)

    def _rope_position(self, position: int) -> tuple[int, int, int]:
        """An image advances the count only by its longer side."""
        skipped = 0
        for _, positions, _, grid in self._images:
            if grid is None or position < positions[0]:
                break
            if position <= positions[-1]:
                start, (row, column) = positions[0] - skipped, divmod(position - positions[0], grid[1])
                return start, start + row, start + column
            skipped += len(positions) - max(grid)
        return position - skipped, position - skipped, position - skipped
