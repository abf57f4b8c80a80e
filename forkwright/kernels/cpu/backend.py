"""The CPU back end. It records each operation and its buffers once, and every step replays the recording."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forkwright.kernels.cpu import activations, pages, rowwise, sampling
from forkwright.kernels.cpu import attention as attention_kernel
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.graph import KernelGraph, Recording, WorkSize
from forkwright.kernels.cpu.inputs import CpuStepInputs, StepList
from forkwright.kernels.cpu.layouts import BLOCK, PANEL
from forkwright.kernels.cpu.loader import CpuLoader
from forkwright.kernels.cpu.matmul import NO_ACTIVATION, Matrix, PackedMatrix
from forkwright.kernels.cpu.memory import Grid, PaddedVector, Pointer, round_up
from forkwright.kernels.cpu.mixture import CpuMixture, PackedMixture
from forkwright.kernels.cpu.recorder import Buffer, GraphRecorder, Subset, each_row, from_column
from forkwright.kernels.cpu.recurrent import PackedConvolution, PackedScan, RecurrentLayers
from forkwright.kernels.cpu.runner import CpuRunner
from forkwright.kernels.cpu.states import CpuStatePool
from forkwright.kernels.interface import ABSENT_PAGE, Activation, Attention, KvGroups, QueryScaling
from forkwright.protocol.errors import ModelError
from forkwright.protocol.step import CacheKind, Pools

if TYPE_CHECKING:
    from forkwright.kernels.layer_weights import LoraWeights

_NO_WINDOW = 2**40


@dataclass(frozen=True)
class CpuOptions:
    step_tokens: int
    threads: int
    quantize: str | None = None
    kv_cache_dtype: str | None = None
    activations: str | None = None

    @property
    def rounds_to_int8(self) -> bool:
        return self.activations != "int16"


class CpuKernels(CpuLoader):
    def __init__(self, cache: KvGroups, options: CpuOptions) -> None:
        super().__init__(options.quantize)
        self._options = options
        self._recorder = GraphRecorder(options.rounds_to_int8)
        self._inputs = CpuStepInputs(options.step_tokens)
        self._runner_and_forward: tuple[CpuRunner, Callable[[], Buffer]] | None = None
        self._adapters: list[dict[int, tuple[PackedMatrix, PackedMatrix]]] = []
        self._row_order = Pointer(np.zeros(options.step_tokens, np.int64))
        bits = 8 if options.kv_cache_dtype == "int8" else 16
        self._kv_pools = [
            pages.CpuPagePool(CacheKind(kind), shape, bits, options.rounds_to_int8)
            for kind, shape in enumerate(cache)
        ]
        self._recurrent = RecurrentLayers(self._recorder, self.state_pool, self._inputs.states)
        self._pools: list[pages.CpuPagePool | CpuStatePool] = [*self._kv_pools, self.state_pool]

    @property
    def page_bytes(self) -> Pools[int]:
        return Pools(*(pool.page_bytes for pool in self._pools))

    def reserve_images(self, levels: int, width: int) -> None:
        self._inputs.images.row_floats = levels * width

    def reserve_exports(self, count: int, width: int) -> None:
        self._exports = [self._recorder.buffer(width, self._inputs.rows) for _ in range(count)]

    def add_adapter(self, loras: Iterable[tuple[Matrix, LoraWeights]]) -> None:
        self._adapters.append({id(matrix): self._weights.lora(matrix, lora) for matrix, lora in loras})
        self._inputs.add_adapter()
        if self._runner_and_forward:
            runner, forward = self._runner_and_forward
            runner.replace_graph(self._record(forward)[0])

    def embed(self, table: PackedMatrix) -> Buffer:
        self._inputs.token_count = min(self._inputs.token_count, table.outputs)
        out = self._recorder.buffer(table.inputs, self._inputs.rows)
        job = rowwise.Embed(
            out.row_infos.items, table.panels, int(table.layout.is_rotated), out.width, out.grid
        )
        self._recorder.add(
            rowwise.embed, job, WorkSize(out.row_infos.count), table.layout.block_inputs * LANES
        )
        return out

    def with_images(self, rows: Buffer, level: int) -> Buffer:
        inputs, images = self._inputs, self._inputs.images
        every_row = Pointer(np.arange(inputs.step_tokens, dtype=np.int64))
        numbers = every_row if rows.row_infos is inputs.rows else inputs.logit_row_numbers.items
        job = rowwise.WithImages(rows.grid, numbers, images.features.items, level, rows.width)
        self._recorder.add(rowwise.with_images, job, each_row(rows))
        return rows

    def export(self, rows: Buffer, index: int) -> None:
        self._recorder.scale(rows.grid, 1, None, self._exports[index])

    def exported(self, rows: Sequence[int]) -> NDArray[np.float32]:
        places = self._inputs.places[list(rows)]
        return np.concatenate([each.memory[places] for each in self._exports], axis=1)

    def concatenate(self, first: Buffer, second: Buffer) -> Buffer:
        if first.width % BLOCK:
            raise ModelError(f"The CPU kernels join only rows whose width is a multiple of {BLOCK}")
        out = self._recorder.buffer(first.width + second.width, first.row_infos)
        for part, column in ((first, 0), (second, first.width)):
            self._recorder.scale(
                part.grid, 1, None, Buffer(from_column(out.grid, column), part.width, out.row_infos)
            )
        return out

    def rope_cos_sin(
        self, frequencies: PaddedVector, scale: float, axes: PaddedVector | None = None
    ) -> Buffer:
        out = self._recorder.buffer(2 * frequencies.length, self._inputs.rows)
        job = rowwise.RopeCosSin(
            row_infos=out.row_infos.items,
            has_axes=int(axes is not None),
            axes=(axes or frequencies).start,
            rope_positions=self._inputs.images.rope_positions.items,
            frequencies=frequencies.start,
            pairs=frequencies.length,
            scale=float(scale),
            out=out.grid,
        )
        self._recorder.add(rowwise.rope_cos_sin, job, each_row(out))
        return out

    def norm(self, rows: Buffer, weight: PaddedVector, epsilon: float, group: int | None = None) -> Buffer:
        out = self._recorder.buffer(rows.width, rows.row_infos)
        job = rowwise.Norm(rows.grid, rows.width, group or rows.width, weight.start, float(epsilon), out.grid)
        self._recorder.add(rowwise.norm, job, each_row(out))
        return out

    def norm_heads(
        self, projected: Buffer, weights: Sequence[PaddedVector], epsilon: float, attention: Attention
    ) -> Buffer:
        shape = self._kv_pools[attention.kind].shape
        kv_heads = shape.kv_heads if attention.stores else 0
        counts, starts = (attention.heads, kv_heads, kv_heads), tuple(weight.start for weight in weights)
        job = rowwise.NormHeads(projected.grid, shape.head_size, counts, starts, float(epsilon))
        self._recorder.add(rowwise.norm_heads, job, each_row(projected))
        return projected

    def scale(self, rows: Buffer, factor: float, residual: Buffer | None = None) -> Buffer:
        return self._recorder.scale(
            rows.grid, factor, residual, self._recorder.buffer(rows.width, rows.row_infos)
        )

    def multiply(self, rows: Buffer, gates: Buffer, activation: Activation) -> Buffer:
        out = self._recorder.buffer(rows.width, rows.row_infos)
        job = activations.GateRows(
            rows.grid, rows.width, gates.grid, int(gates.width == 1), int(activation), out.grid
        )
        self._recorder.add(activations.gate_rows, job, each_row(out))
        return out

    def linear(self, rows: Buffer, matrix: Matrix, residual: Buffer | None = None) -> Buffer:
        return self._project(rows, matrix, NO_ACTIVATION, residual)

    def gated(self, rows: Buffer, matrix: Matrix, activation: Activation) -> Buffer:
        return self._project(rows, matrix, int(activation), None)

    def run_mixture(self, mixture: PackedMixture, rows: Buffer, scores: Buffer) -> Buffer:
        return CpuMixture(self._recorder, mixture)(rows, scores)

    def run_convolution(self, layer: PackedConvolution, rows: Buffer) -> Buffer:
        return self._recurrent.convolve(layer, rows)

    def run_scan(self, layer: PackedScan, rows: Buffer, gates: Buffer) -> Buffer:
        return self._recurrent.scan(layer, rows, gates)

    def rotate_and_store(self, projected: Buffer, cos_sin: Buffer, attention: Attention) -> Buffer:
        layer = self._kv_pools[attention.kind].layer(attention.layer)
        beta, interval = attention.query_scaling or (0, 1)
        out = self._recorder.buffer(attention.heads * layer.padded_size, projected.row_infos)
        job = pages.RotateAndStore(
            projected=projected.grid,
            cos_sin=cos_sin.grid,
            pairs=cos_sin.width // 2,
            row_infos=out.row_infos.items,
            heads=attention.heads,
            layer=layer,
            stores=int(attention.stores),
            query_scaling=QueryScaling(float(beta), int(interval)),
            queries=out.grid,
        )
        self._recorder.add(pages.rotate_and_store, job, each_row(out), 2 * layer.padded_size)
        return out

    def attend(self, queries: Buffer, attention: Attention, sinks: PaddedVector | None = None) -> Buffer:
        return self._attend(queries, attention, sinks, None)

    def attend_part(
        self, queries: Buffer, attention: Attention, sinks: PaddedVector | None
    ) -> tuple[Buffer, Buffer]:
        log_sums = self._recorder.buffer(attention.heads, queries.row_infos)
        return self._attend(queries, attention, sinks, log_sums), log_sums

    def keep_logit_rows(self, rows: Buffer) -> Buffer:
        return self._recorder.gather(rows, self._inputs.logit_row_numbers.items, self._inputs.logit_rows)

    def logits(self, rows: Buffer, table: PackedMatrix, soft_cap: float | None = None) -> Buffer:
        # Sort the rows by how much of the vocabulary they need, so that masked-out logits can be skipped.
        requests, panels = self._inputs.requests, table.panel_count
        row_counts = Pointer(np.zeros(panels, np.int64))
        ranking = sampling.Ranking(requests.items, requests.count, panels, self._row_order, row_counts)
        self._recorder.add(
            sampling.rank_rows, ranking, WorkSize(requests.count, 0, 1), self._options.step_tokens
        )
        sorted_rows = self._recorder.gather(rows, self._row_order, self._inputs.logit_rows)
        out = self._recorder.buffer(table.outputs, rows.row_infos)
        self._recorder.multiply(
            self._recorder.product(sorted_rows, table, out)._replace(row_counts=Grid(row_counts, 1)),
            table,
            out,
        )
        if soft_cap:
            self._recorder.add(
                rowwise.cap, rowwise.Cap(out.grid, out.width, float(soft_cap)), WorkSize(requests.count)
            )
        return out

    def add_callback(self, callback: Callable[..., None], *buffers: Buffer) -> None:
        """Record a call to `callback`, which may change the rows in place. A step without rows skips it."""
        memories, row_infos = [each.memory for each in buffers], buffers[0].row_infos
        assert isinstance(row_infos, StepList)

        def call_with_rows() -> None:
            if row_infos.length:
                callback(*(memory[: row_infos.length] for memory in memories))

        self._recorder.recording.callbacks.append((len(self._recorder.recording.calls), call_with_rows))

    def runner(
        self, body: Callable[[], Buffer], head: Callable[[Buffer], Buffer], pages: Pools[int]
    ) -> CpuRunner:
        def forward() -> Buffer:
            return head(body())

        for pool, page_count in zip(self._pools, pages, strict=True):
            pool.allocate(page_count)
        self._inputs.set_pools(pages, self.page_bytes)
        graph, vocabulary_size = self._record(forward)
        runner = CpuRunner(graph, self._inputs, vocabulary_size, self._forget_runner)
        self._runner_and_forward = runner, forward
        return runner

    def page_memory(self) -> Pools[NDArray[np.uint8]]:
        return Pools(*(pool.memory for pool in self._pools))

    def _forget_runner(self) -> None:
        """That breaks a reference cycle, so the pools are freed at once."""
        self._runner_and_forward = None

    def _record(self, forward: Callable[[], Buffer]) -> tuple[KernelGraph, int]:
        """Record page copies, the forward pass and sampling. Return the graph and the vocabulary size."""
        inputs, self._recorder.recording = self._inputs, Recording()
        for pool, pairs in zip(self._kv_pools, inputs.page_copies, strict=True):
            copies = pages.PageCopies(pool.whole_pages(), pairs.items)
            self._recorder.add(pages.copy_pages, copies, WorkSize(pairs.count))
        logits = forward()
        job = sampling.Sample(logits.grid, logits.width, inputs.requests.items, self._row_order)
        self._recorder.add(
            sampling.sample, job, WorkSize(inputs.requests.count), sampling.scratch_floats(logits.width)
        )
        return KernelGraph(self._recorder.recording, self._options.threads), logits.width

    def _attend(
        self, queries: Buffer, attention: Attention, sinks: PaddedVector | None, log_sums: Buffer | None
    ) -> Buffer:
        layer, row_infos = self._kv_pools[attention.kind].layer(attention.layer), queries.row_infos
        no_sinks = np.full(round_up(attention.heads, PANEL), attention_kernel.NO_SINK, np.float32)
        out = self._recorder.buffer(attention.heads * layer.head_size, row_infos)
        job = attention_kernel.Attend(
            queries=queries.grid,
            row_infos=row_infos.items,
            row_count=row_infos.count,
            layer=layer,
            group=attention.heads // layer.kv_heads,
            room=attention_kernel.room(attention.heads // layer.kv_heads),
            scale=float(attention.scale),
            window=attention.window or _NO_WINDOW,
            sees_whole_images=int(attention.sees_whole_images),
            soft_cap=float(attention.soft_cap or 0),
            sinks=sinks.start if sinks else Pointer(no_sinks),
            out=out.grid,
            skipped_page=ABSENT_PAGE if log_sums else -1,
            log_sums=(log_sums or out).grid,
        )
        # Each batch of rows that a thread takes reads the shared prefix again, so batches stay large.
        work = WorkSize(row_infos.count, layer.kv_heads, grain=max(1, job.room // (2 * job.group)))
        scratch = attention_kernel.scratch_floats(job.group, layer.padded_size)
        self._recorder.add(attention_kernel.attend, job, work, scratch)
        return out

    def _add_loras(self, rows: Buffer, matrix: Matrix, residual: Buffer | None) -> Buffer | None:
        """Return `residual` plus each row's LoRA term for `matrix`, for the matmul to add to its output."""
        if not any(id(matrix) in loras for loras in self._adapters):
            return residual
        assert isinstance(rows.row_infos, StepList)
        sums = self._recorder.accumulator(matrix.outputs, rows.row_infos, residual)
        for loras, adapter_rows in zip(self._adapters, self._inputs.adapter_rows, strict=True):
            if id(matrix) in loras:
                (lora_a, lora_b), row_numbers = loras[id(matrix)], adapter_rows[rows.row_infos]
                subset = Subset(row_numbers.items, row_numbers.count, row_numbers.capacity)
                low_rank = self.linear(self._recorder.gather(rows, row_numbers.items, subset), lora_a)
                self._recorder.scatter(self.linear(low_rank, lora_b), row_numbers.items, sums)
        return sums

    def _project(self, rows: Buffer, matrix: Matrix, activation: int, residual: Buffer | None) -> Buffer:
        addend = self._add_loras(rows, matrix, residual)
        out = self._recorder.buffer(matrix.result_width, rows.row_infos)
        column = 0
        for part in matrix.parts:
            product = self._recorder.product(rows, part, out)
            product = product._replace(activation=activation, out=from_column(out.grid, column))
            if addend:
                product = product._replace(residual=from_column(addend.grid, column))
            self._recorder.multiply(product, part, out)
            column += part.outputs
        return out
