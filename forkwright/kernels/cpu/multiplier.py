"""Dot products of rounded rows with integer codes, which matmul and attention tiles share."""

from collections.abc import Iterable, Iterator

from forkwright.kernels.cpu import emit, products
from forkwright.kernels.cpu.emit import INTEGER_VECTOR, Builder, Value
from forkwright.kernels.cpu.layouts import WeightLayout
from forkwright.kernels.cpu.rounding import RowFormat
from forkwright.kernels.cpu.tiles import Column, Tile


class Multiplier:
    def __init__(self, layout: WeightLayout, largest_int8: int) -> None:
        self.form = RowFormat.of(layout, largest_int8)
        narrow = products.int8_products(layout.codes.largest, largest_int8) if largest_int8 else None
        self.products = narrow or products.int16_products()
        self.vector_words = layout.codes.lane_inputs // (4 if largest_int8 else 2)
        """How many words of a row multiply one vector of codes."""
        self._is_signed = self.form.zero != layout.zero

    def begin(self, tile: Tile, corrections: Column) -> None:
        if self.form.zero:
            tile.fill(corrections)
        else:
            tile.clear(emit.constant(INTEGER_VECTOR, 0))

    def operands(self, builder: Builder, vectors: Iterable[Value]) -> Iterator[Value]:
        """What each word of a row multiplies."""
        for codes in vectors:
            if self.vector_words > 1:
                yield from products.widen_codes(builder, codes)
            elif self._is_signed:
                # Flipping a byte's top bit subtracts 128 from it, and makes it signed.
                yield builder.xor(codes, emit.constant(INTEGER_VECTOR, 0x80808080))
            else:
                yield codes
