"""The kernel interface on the CPU. Operations are not run but recorded, with their buffers, for replay."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.cpu import attention as attention_kernel
from forkwright.kernels.cpu import host, matmul, pages, rowwise, sampling, subsets
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.layouts import BLOCK, LAYOUTS, PANEL
from forkwright.kernels.cpu.matmul import NO_ACTIVATION, PackedMatrix
from forkwright.kernels.cpu.memory import Arena, Grid, Pointer, round_up
from forkwright.kernels.cpu.program import Program, Recording, Work
from forkwright.kernels.cpu.runner import CpuRunner, StepInputs, StepList
from forkwright.kernels.cpu.subsets import Subset
from forkwright.kernels.interface import Activation, Attention, CacheShape, FeedForward, Routing, Update
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import Groups, Weight, quantize

_ROW_GRAIN = 8
"""The small kernels take less time over fewer rows than a hand-off does."""

_NO_WINDOW = 2**40


@dataclass(frozen=True)
class CpuOptions:
    step_tokens: int
    threads: int
    quantize: str | None = None
    kv_cache_dtype: str | None = None


@dataclass(frozen=True, eq=False)
class Buffer:
    """Activations. When the decoder lets go of one, its memory serves a later operation."""

    grid: Grid
    width: int
    places: StepList | Subset
    """All the step's rows, its logit rows, or some of either."""


@dataclass(frozen=True)
class PaddedVector:
    start: Pointer
    length: int


class CpuKernels:
    def __init__(self, cache: CacheShape, options: CpuOptions) -> None:
        self._options = options
        self._weights, self._activations = Arena(), Arena()
        self._spare: defaultdict[int, list[Grid]] = defaultdict(list)
        self._zeros: dict[int, Pointer] = {}
        self._rounded: dict[tuple[int, int], Grid] = {}
        self._recording = Recording()
        self._inputs: StepInputs
        self._running: tuple[CpuRunner, Callable[[], Buffer]] | None = None
        self._adapters: list[dict[int, tuple[PackedMatrix, PackedMatrix]]] = []
        self._ones = Pointer(np.ones(options.step_tokens, np.float32))
        self._once = Work(Pointer(np.ones(1, np.int64)))
        self._ranks = Pointer(np.zeros(options.step_tokens, np.int64))
        self.pool = pages.PagePool(cache, np.int8 if options.kv_cache_dtype == "int8" else np.int16)
        self.page_bytes = self.pool.page_bytes

    def vector(self, values: Tensor) -> PaddedVector:
        padded = self._weights.zeros(round_up(len(values), PANEL))
        padded[: len(values)] = values.float().numpy()
        return PaddedVector(Pointer(padded), len(values))

    def matrix(self, projection: Projection) -> PackedMatrix:
        return self._pack(projection, self._options.quantize)

    def gated_matrix(self, gate: Projection, up: Projection) -> PackedMatrix:
        return replace(self.matrix(Projection.join(_interleave, gate, up)), is_gated=True)

    def vocabulary_matrix(self, weight: Weight) -> PackedMatrix:
        # Errors here reach the logits undamped, so it never goes below eight bits.
        return self._pack(Projection(weight), self._options.quantize and "int8")

    def mixture(
        self, router: Projection, experts: Iterable[FeedForward], routing: Routing, activation: Activation
    ) -> Callable[[Buffer], Buffer]:
        # A small error in a score can change the choice, and the router is too small to be worth quantizing.
        scorer = self._pack(router, None)
        kept = [(self.gated_matrix(gate, up), self.matrix(down)) for gate, up, down in experts]

        def mix(rows: Buffer) -> Buffer:
            chosen = self._route(self.linear(rows, scorer), routing)
            sums = self._new_sums(rows.width, rows.places, None)
            for subset, (gate_and_up, down) in zip(chosen, kept, strict=True):
                inner = self.gated(self._gather(rows, subset.items, subset), gate_and_up, activation)
                self._scatter(self.linear(inner, down), subset, sums)
            return sums

        return mix

    def add_adapter(self, updates: Iterable[tuple[PackedMatrix, Update]]) -> None:
        self._adapters.append({id(matrix): self._pack_update(matrix, update) for matrix, update in updates})
        if self._running:
            runner, forward = self._running
            self._inputs.add_adapter()
            runner.replace_program(self._record(forward)[0])

    def embed(self, table: PackedMatrix) -> Buffer:
        self._inputs.token_count = table.outputs
        out = self._buffer(table.inputs, self._inputs.rows)
        job = rowwise.Embed(out.places.items, table.panels, out.grid)
        self._recording.add(rowwise.embed, job, Work(out.places.count), table.layout.block_inputs * LANES)
        return out

    def rotation(self, frequencies: PaddedVector, scale: float) -> Buffer:
        out = self._buffer(2 * frequencies.length, self._inputs.rows)
        job = rowwise.Rotation(
            out.places.items, frequencies.start, frequencies.length, float(scale), out.grid
        )
        self._recording.add(rowwise.rotation, job, _each_row(out))
        return out

    def norm(self, rows: Buffer, weight: PaddedVector, epsilon: float) -> Buffer:
        out = self._buffer(rows.width, rows.places)
        job = rowwise.Norm(rows.grid, rows.width, weight.start, float(epsilon), out.grid)
        self._recording.add(rowwise.norm, job, _each_row(out))
        return out

    def norm_heads(
        self,
        projected: Buffer,
        weights: tuple[PaddedVector, PaddedVector],
        epsilon: float,
        attention: Attention,
    ) -> Buffer:
        (queries, keys), kv_heads = weights, self.pool.shape.kv_heads
        job = rowwise.NormHeads(
            projected.grid,
            queries.length,
            attention.heads,
            kv_heads,
            queries.start,
            keys.start,
            float(epsilon),
        )
        self._recording.add(rowwise.norm_heads, job, _each_row(projected))
        return projected

    def scale(self, rows: Buffer, factor: float, residual: Buffer | None = None) -> Buffer:
        return self._scale(rows.grid, factor, residual, self._buffer(rows.width, rows.places))

    def linear(self, rows: Buffer, matrix: PackedMatrix, residual: Buffer | None = None) -> Buffer:
        return self._project(rows, matrix, NO_ACTIVATION, residual)

    def gated(self, rows: Buffer, matrix: PackedMatrix, activation: Activation) -> Buffer:
        return self._project(rows, matrix, int(activation), None)

    def rotate_and_store(self, projected: Buffer, rotation: Buffer, attention: Attention) -> Buffer:
        size, layer = self.pool.padded_size, self.pool.layer(attention.layer)
        out = self._buffer(attention.heads * size, projected.places)
        job = pages.RotateAndStore(
            projected.grid,
            rotation.grid,
            rotation.width // 2,
            out.places.items,
            attention.heads,
            layer,
            out.grid,
        )
        self._recording.add(pages.rotate_and_store, job, _each_row(out), 2 * size)
        return out

    def attend(self, queries: Buffer, attention: Attention) -> Buffer:
        layer, places = self.pool.layer(attention.layer), queries.places
        out = self._buffer(attention.heads * layer.head_size, places)
        job = attention_kernel.Attend(
            queries=queries.grid,
            places=places.items,
            row_count=places.count,
            layer=layer,
            group=attention.heads // layer.kv_heads,
            room=attention_kernel.room(attention.heads // layer.kv_heads),
            scale=float(attention.scale),
            window=attention.window or _NO_WINDOW,
            soft_cap=float(attention.soft_cap or 0),
            out=out.grid,
        )
        work = Work(places.count, layer.kv_heads, grain=max(1, host.TILE_ROWS // job.group))
        scratch = attention_kernel.scratch_floats(job.group, layer.padded_size)
        self._recording.add(attention_kernel.attend, job, work, scratch)
        return out

    def keep_logit_rows(self, rows: Buffer) -> Buffer:
        return self._gather(rows, self._inputs.logit_row_numbers.items, self._inputs.logit_rows)

    def logits(self, rows: Buffer, table: PackedMatrix, soft_cap: float | None = None) -> Buffer:
        asks, panels = self._inputs.asks, round_up(table.outputs, PANEL) // PANEL
        row_counts = Pointer(np.zeros(panels, np.int64))
        ranking = sampling.Ranking(asks.items, asks.count, panels, self._ranks, row_counts)
        self._recording.add(sampling.rank_rows, ranking, Work(asks.count, 0, 1), self._options.step_tokens)
        ranked = self._gather(rows, self._ranks, self._inputs.logit_rows)
        out = self._buffer(table.outputs, rows.places)
        self._multiply(self._product(ranked, table, out)._replace(row_counts=Grid(row_counts, 1)), table, out)
        if soft_cap:
            self._recording.add(
                rowwise.cap, rowwise.Cap(out.grid, out.width, float(soft_cap)), Work(asks.count)
            )
        return out

    def visit(self, rows: Buffer, visitor: Callable[[Tensor], None]) -> None:
        """Pause each step here, unless it has no such rows, for `visitor` to read or change them in place."""
        memory = torch.as_tensor(rows.grid.start.owner).view(-1, rows.grid.stride)[:, : rows.width]
        places = rows.places

        def interlude() -> None:
            if places.length:
                visitor(memory[: places.length])

        self._recording.pauses.append((len(self._recording.calls), interlude))

    def runner(self, forward: Callable[[], Buffer], page_count: int) -> CpuRunner:
        self.pool.allocate(page_count)
        self._inputs = StepInputs(self._options.step_tokens, page_count)
        for _ in self._adapters:
            self._inputs.add_adapter()
        program, vocabulary_size = self._record(forward)
        runner = CpuRunner(program, self._inputs, vocabulary_size)
        self._running = runner, forward
        return runner

    def page_memory(self) -> Tensor:
        return torch.from_numpy(self.pool.memory).view(-1, self.page_bytes)

    def _record(self, forward: Callable[[], Buffer]) -> tuple[Program, int]:
        """A whole step, and the width of its logits."""
        inputs, self._recording = self._inputs, Recording()
        copies = pages.PageCopies(self.pool.whole_pages(), inputs.page_copies.items)
        self._recording.add(pages.copy_pages, copies, Work(inputs.page_copies.count))
        logits = forward()
        job = sampling.Sample(logits.grid, logits.width, inputs.asks.items, self._ranks)
        self._recording.add(
            sampling.sample, job, Work(inputs.asks.count), sampling.scratch_floats(logits.width)
        )
        return Program(self._recording, self._options.threads), logits.width

    def _pack_update(self, matrix: PackedMatrix, update: Update) -> tuple[PackedMatrix, PackedMatrix]:
        up = _interleave(*update.up.chunk(2)) if matrix.is_gated else update.up
        return self._pack(Projection(update.down), None), self._pack(Projection(up), None)

    def _pack(self, projection: Projection, kind: str | None) -> PackedMatrix:
        weight, order = projection.weight, None
        if isinstance(weight, Groups):
            weight = quantize(weight, kind or "int8")
            layout = LAYOUTS[_integer_layout(weight)]
            order = None if weight.order is None else Pointer(weight.order.numpy().astype(np.int32))
        else:
            layout = LAYOUTS[kind or _layout_name(weight.dtype)]
        bias = None if projection.bias is None else self.vector(projection.bias).start
        panels = matmul.pack(weight, layout, self._weights)
        return PackedMatrix(panels, layout, projection.outputs, projection.inputs, bias, order)

    def _buffer(self, width: int, places: StepList | Subset) -> Buffer:
        # An odd number of cache lines from row to row keeps a tile's rows out of one cache set.
        stride = round_up(width, BLOCK) + LANES
        spare = self._spare[stride]
        if not spare:
            spare.append(Grid(Pointer(self._activations.zeros(self._options.step_tokens * stride)), stride))
        buffer = Buffer(spare.pop(), width, places)
        weakref.finalize(buffer, spare.append, buffer.grid)
        return buffer

    def _zero_rows(self, width: int) -> Grid:
        if width not in self._zeros:
            self._zeros[width] = Pointer(np.zeros(round_up(width, PANEL), np.float32))
        return Grid(self._zeros[width], 0)

    def _scale(self, rows: Grid, factor: float, residual: Buffer | None, out: Buffer) -> Buffer:
        addend = residual.grid if residual else self._zero_rows(out.width)
        job = rowwise.Scale(rows, float(factor), addend, round_up(out.width, BLOCK), out.grid)
        self._recording.add(rowwise.scale, job, _each_row(out))
        return out

    def _new_sums(self, width: int, places: StepList | Subset, start: Buffer | None) -> Buffer:
        return self._scale(self._zero_rows(width), 0.0, start, self._buffer(width, places))

    def _route(self, scores: Buffer, routing: Routing) -> list[Subset]:
        choices, chosen = subsets.new_choices(scores.width, self._options.step_tokens)
        job = subsets.Route(
            scores.grid, scores.places.count, routing.chosen, int(routing.normalizes), choices
        )
        self._recording.add(subsets.route, job, self._once, scores.width)
        return chosen

    def _scatter(self, part: Buffer, subset: Subset, sums: Buffer) -> None:
        job = subsets.Scatter(part.grid, subset.items, subset.shares, part.width, sums.grid)
        self._recording.add(subsets.scatter, job, _each_row(part))

    def _adapt(self, rows: Buffer, matrix: PackedMatrix, residual: Buffer | None) -> Buffer | None:
        """`residual`, and what each row's adapter adds to its product with `matrix`."""
        if not any(id(matrix) in updates for updates in self._adapters):
            return residual
        assert isinstance(rows.places, StepList)
        sums = self._new_sums(matrix.outputs, rows.places, residual)
        for updates, lists in zip(self._adapters, self._inputs.adapter_rows, strict=True):
            if id(matrix) in updates:
                (down, up), own = updates[id(matrix)], lists[rows.places]
                subset = Subset(own.items, own.count, self._ones)
                self._scatter(
                    self.linear(self.linear(self._gather(rows, own.items, subset), down), up), subset, sums
                )
        return sums

    def _project(
        self, rows: Buffer, matrix: PackedMatrix, activation: int, residual: Buffer | None
    ) -> Buffer:
        addend = self._adapt(rows, matrix, residual)
        out = self._buffer(matrix.outputs // 2 if activation else matrix.outputs, rows.places)
        product = self._product(rows, matrix, out)._replace(activation=activation)
        self._multiply(product._replace(residual=addend.grid) if addend else product, matrix, out)
        return out

    def _gather(self, rows: Buffer, chosen: Pointer, places: StepList | Subset) -> Buffer:
        out = self._buffer(rows.width, places)
        self._recording.add(rowwise.gather, rowwise.Gather(rows.grid, chosen, out.grid), _each_row(out))
        return out

    def _product(self, rows: Buffer, matrix: PackedMatrix, out: Buffer) -> matmul.Product:
        """The plainest product: all rows, no activation and no residual."""
        grid, row_floats, block_floats = rows.grid, rows.grid.stride, BLOCK
        if matrix.layout.has_scales:
            grid = self._round(self._reorder(rows, matrix.order) if matrix.order else rows, matrix)
            row_floats, block_floats = matrix.layout.row_floats, grid.stride
        zeros = self._zero_rows(matrix.outputs)
        return matmul.Product(
            rows=grid,
            row_floats=row_floats,
            block_floats=block_floats,
            row_counts=Grid(rows.places.count, 0),
            panels=matrix.panels,
            bias=matrix.bias or zeros.start,
            activation=NO_ACTIVATION,
            residual=zeros,
            out=out.grid,
        )

    def _reorder(self, rows: Buffer, order: Pointer) -> Buffer:
        out = self._buffer(rows.width, rows.places)
        job = rowwise.Reorder(rows.grid, order, rows.width, out.grid)
        self._recording.add(rowwise.reorder, job, _each_row(out))
        return out

    def _round(self, rows: Buffer, matrix: PackedMatrix) -> Grid:
        layout, blocks = matrix.layout, matrix.panels.blocks
        stride = round_up(self._options.step_tokens * layout.row_floats, BLOCK) + LANES
        if (blocks, stride) not in self._rounded:
            self._rounded[blocks, stride] = Grid(Pointer(self._activations.zeros(blocks * stride)), stride)
        width, out = round_up(rows.width, BLOCK), self._rounded[blocks, stride]
        job = rowwise.Round(rows.grid, width, layout.block_inputs, int(layout.has_offsets), out)
        self._recording.add(rowwise.round_rows, job, _each_row(rows))
        return out

    def _multiply(self, product: matmul.Product, matrix: PackedMatrix, out: Buffer) -> None:
        work = Work(out.places.count, per_row=0, fixed=round_up(matrix.outputs, PANEL) // PANEL)
        self._recording.add(matmul.multiply, product, work, matmul.SCRATCH_FLOATS)


def _layout_name(dtype: torch.dtype) -> str:
    return "int16" if dtype.itemsize == 2 and host.HAS_PAIR_PRODUCTS else str(dtype).removeprefix("torch.")


def _integer_layout(groups: Groups) -> str:
    return "int4" if groups.bits == 4 else "int8" if groups.offsets is None else "int8+offsets"


def _each_row(rows: Buffer) -> Work:
    return Work(rows.places.count, grain=_ROW_GRAIN)


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Half a panel of each in turn, so that one tile has both factors of its outputs."""
    padding = (0, 0) * (gate.dim() - 1) + (0, -len(gate) % BLOCK)
    halves = [torch.unflatten(functional.pad(part, padding), 0, (-1, LANES)) for part in (gate, up)]
    return torch.stack(halves, dim=1).flatten(0, 2)
