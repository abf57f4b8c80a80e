"""Cache-blocked matmul on packed weights, with a fused bias, gated activation and residual."""

from dataclasses import dataclass
from typing import NamedTuple

from forkwright.kernels.cpu.activations import apply_gate
from forkwright.kernels.cpu.compiler import compiled, inlined
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.host import ACCUMULATORS, TILE_ROWS
from forkwright.kernels.cpu.layouts import PANEL, WeightLayout
from forkwright.kernels.cpu.matmul_tiles import multiply_tile
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.vectors import load, store

# A band of rows, cut to a span of blocks, stays in the L2 cache while a group of panels streams past it.
_BAND_ROWS = 96
_SPAN_INPUTS = 1536
_GROUP_PANELS = 8

_PREFETCH_DISTANCE = 4096
"""How many bytes ahead to prefetch when each weight is read only once."""

SCRATCH_FLOATS = _BAND_ROWS * _GROUP_PANELS * PANEL

NO_ACTIVATION = -1


class Panels(NamedTuple):
    weights: Pointer
    blocks: int
    """The number of blocks per panel."""
    block_bytes: int
    block_inputs: int


@dataclass(frozen=True)
class PackedMatrix:
    panels: Panels
    layout: WeightLayout
    outputs: int
    inputs: int
    bias: Pointer | None = None
    order: Pointer | None = None
    """The input that each packed column multiplies, if the checkpoint permutes them."""
    is_gated: bool = False

    @property
    def parts(self) -> tuple["PackedMatrix", ...]:
        return (self,)

    @property
    def panel_count(self) -> int:
        return -(-self.outputs // PANEL)

    @property
    def result_width(self) -> int:
        return self.outputs // 2 if self.is_gated else self.outputs


@dataclass(frozen=True)
class StackedMatrix:
    """Matrices of different layouts, whose outputs are side by side. All but the last are whole panels."""

    parts: tuple[PackedMatrix, ...]

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    result_width = outputs


Matrix = PackedMatrix | StackedMatrix


class Product(NamedTuple):
    """Arguments of `multiply`. A work item is a panel."""

    rows: Grid
    """The activations, in the layout that `multiply_tile` reads."""
    row_floats: int
    """The stride between rows."""
    block_floats: int
    """The stride between the blocks of a row."""
    row_counts: Grid
    """For each panel, how many of the first rows need it."""
    panels: Panels
    bias: Pointer
    activation: int
    is_gated: int
    """Whether a panel's halves are a gate and an up projection. Otherwise each output is its own gate."""
    residual: Grid
    """Added before the activation."""
    out: Grid


def multiply(job: Pointer, first: int, last: int, scratch: Pointer) -> None:
    product: Product = job[0]
    counts = product.row_counts
    rows = 0
    for panel in range(first, last):
        rows = max(rows, counts.start[panel * counts.stride])
    # A few rows fit in the cache whole, so the weights are then read in memory order.
    group = _GROUP_PANELS if rows > 2 * TILE_ROWS else 1
    band = _even_part(-(-rows // TILE_ROWS), _BAND_ROWS // TILE_ROWS) * TILE_ROWS
    for panel in range(first, last, group):
        for row in range(0, rows, band):
            _multiply_band(product, row, band, panel, min(panel + group, last), scratch)


@compiled
def _even_part(count: int, most: int) -> int:
    """The size of the fewest, near-equal parts of `count` that are no larger than `most`."""
    parts = max(1, -(-count // most))
    return max(1, -(-count // parts))


@inlined
def _multiply_band(product: Product, row: int, band: int, first: int, last: int, scratch: Pointer) -> None:
    weights, blocks, block_bytes, block_inputs = product.panels
    span = _even_part(blocks, _SPAN_INPUTS // block_inputs)
    for block in range(0, blocks, span):
        rows = Grid(
            product.rows.start + (row * product.row_floats + block * product.block_floats),
            product.rows.stride,
        )
        for panel in range(first, last):
            height = min(band, product.row_counts.start[panel * product.row_counts.stride] - row)
            sums = scratch + (panel - first) * band * PANEL
            if block == 0:
                _init_with_bias(sums, height, product.bias + panel * PANEL)
            here = panel * blocks + block
            if panel + 1 < last:
                following = here + blocks
            else:
                following = first * blocks + block + span if block + span < blocks else last * blocks
            part = Panels(weights + here * block_bytes, min(span, blocks - block), block_bytes, block_inputs)
            _multiply_part(rows, product.row_floats, height, part, sums, weights + following * block_bytes)
            if block + span >= blocks:
                _epilogue(product, sums, row, height, panel)


@inlined
def _multiply_part(
    rows: Grid, row_floats: int, height: int, part: Panels, sums: Pointer, following: Pointer
) -> None:
    """Multiply a band of rows by a span of one panel. Each tile prefetches part of the next weights."""
    tiles = -(-height // TILE_ROWS)
    if 2 * height <= ACCUMULATORS:
        following = part.weights + _PREFETCH_DISTANCE
    for tile in range(tiles):
        top, bottom = height * tile // tiles, height * (tile + 1) // tiles
        share = -(-part.block_bytes // tiles)
        multiply_tile(
            bottom - top,
            Grid(rows.start + top * row_floats, rows.stride),
            part.weights,
            part.blocks,
            Grid(sums + top * PANEL, PANEL),
            Grid(following + tile * share * part.blocks, share),
        )


@compiled
def _init_with_bias(sums: Pointer, height: int, bias: Pointer) -> None:
    for row in range(height):
        store(sums + row * PANEL, load(bias))
        store(sums + (row * PANEL + LANES), load(bias + LANES))


@compiled
def _epilogue(product: Product, sums: Pointer, first_row: int, height: int, panel: int) -> None:
    for row in range(height):
        left, right = load(sums + row * PANEL), load(sums + (row * PANEL + LANES))
        out = product.out.start + (first_row + row) * product.out.stride
        residual = product.residual.start + ((first_row + row) * product.residual.stride + panel * PANEL)
        left, right = left + load(residual), right + load(residual + LANES)
        if product.activation == NO_ACTIVATION:
            store(out + panel * PANEL, left)
            store(out + (panel * PANEL + LANES), right)
        elif product.is_gated:
            store(out + panel * LANES, apply_gate(left, right, product.activation))
        else:
            store(out + panel * PANEL, apply_gate(left, left, product.activation))
            store(out + (panel * PANEL + LANES), apply_gate(right, right, product.activation))
