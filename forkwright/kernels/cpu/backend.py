"""The CPU back end. It records each operation and its buffers once, and every step replays the recording."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forkwright.kernels.cpu import attention as attention_kernel
from forkwright.kernels.cpu import matmul, pages, rowwise, sampling
from forkwright.kernels.cpu.emit import LANES
from forkwright.kernels.cpu.graph import KernelGraph, Recording, WorkSize
from forkwright.kernels.cpu.headroom import Headroom
from forkwright.kernels.cpu.layouts import BLOCK, PANEL, layout_for
from forkwright.kernels.cpu.matmul import NO_ACTIVATION, PackedMatrix
from forkwright.kernels.cpu.memory import Arena, Grid, Pointer, round_up
from forkwright.kernels.cpu.recorder import Buffer, GraphRecorder, each_row
from forkwright.kernels.cpu.runner import CpuRunner, CpuStepInputs, StepList
from forkwright.kernels.cpu.subsets import Subset
from forkwright.kernels.interface import Activation, Attention, FeedForward, KvGroups, LoraWeights, Routing
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import QuantizedWeight, Weight, quantize
from forkwright.protocol.step import Pools

_NO_WINDOW = 2**40


@dataclass(frozen=True)
class CpuOptions:
    step_tokens: int
    threads: int
    quantize: str | None = None
    kv_cache_dtype: str | None = None


@dataclass(frozen=True)
class PaddedVector:
    start: Pointer
    length: int


class CpuKernels:
    def __init__(self, cache: KvGroups, options: CpuOptions) -> None:
        self._options = options
        self._weights = Arena()
        self._recorder = GraphRecorder(options.step_tokens)
        self._inputs: CpuStepInputs
        self._runner_and_forward: tuple[CpuRunner, Callable[[], Buffer]] | None = None
        self._adapters: list[dict[int, tuple[PackedMatrix, PackedMatrix]]] = []
        self._ones = Pointer(np.ones(options.step_tokens, np.float32))
        self._row_order = Pointer(np.zeros(options.step_tokens, np.int64))
        self.pool = pages.CpuPagePool(cache.full, np.int8 if options.kv_cache_dtype == "int8" else np.int16)
        self.page_bytes = Pools(self.pool.page_bytes, 0, 0)

    def vector(self, values: Tensor) -> PaddedVector:
        padded = self._weights.zeros(round_up(len(values), PANEL))
        padded[: len(values)] = values.float().numpy()
        return PaddedVector(Pointer(padded), len(values))

    def matrix(self, projection: Projection) -> PackedMatrix:
        return self._pack(projection, self._options.quantize)

    def exact_matrix(self, projection: Projection) -> PackedMatrix:
        return self._pack(projection, None)

    def gated_matrix(self, gate: Projection, up: Projection) -> PackedMatrix:
        return replace(self.matrix(Projection.join(_interleave, gate, up)), is_gated=True)

    def vocabulary_matrix(self, weight: Weight) -> PackedMatrix:
        # Rounding errors in the LM head go straight into the logits, so it keeps at least eight bits.
        return self._pack(Projection(weight), self._options.quantize and "int8")

    def mixture(
        self, experts: Iterable[FeedForward], routing: Routing, activation: Activation
    ) -> Callable[[Buffer, Buffer], Buffer]:
        networks = [(self.gated_matrix(gate or up, up), self.matrix(down)) for gate, up, down in experts]

        def mix(rows: Buffer, scores: Buffer) -> Buffer:
            chosen = self._recorder.route(scores, routing)
            sums = self._recorder.accumulator(rows.width, rows.row_infos, None)
            for subset, (gate_and_up, down) in zip(chosen, networks, strict=True):
                inner = self.gated(self._recorder.gather(rows, subset.items, subset), gate_and_up, activation)
                self._recorder.scatter(self.linear(inner, down), subset, sums)
            return sums

        return mix

    def add_adapter(self, loras: Iterable[tuple[PackedMatrix, LoraWeights]]) -> None:
        self._adapters.append({id(matrix): self._pack_lora(matrix, lora) for matrix, lora in loras})
        if self._runner_and_forward:
            runner, forward = self._runner_and_forward
            self._inputs.add_adapter()
            runner.replace_graph(self._record(forward)[0])

    def embed(self, table: PackedMatrix) -> Buffer:
        self._inputs.token_count = table.outputs
        out = self._recorder.buffer(table.inputs, self._inputs.rows)
        job = rowwise.Embed(out.row_infos.items, table.panels, out.grid)
        self._recorder.add(
            rowwise.embed, job, WorkSize(out.row_infos.count), table.layout.block_inputs * LANES
        )
        return out

    def rope_cos_sin(self, frequencies: PaddedVector, scale: float) -> Buffer:
        out = self._recorder.buffer(2 * frequencies.length, self._inputs.rows)
        job = rowwise.RopeCosSin(
            out.row_infos.items, frequencies.start, frequencies.length, float(scale), out.grid
        )
        self._recorder.add(rowwise.rope_cos_sin, job, each_row(out))
        return out

    def norm(self, rows: Buffer, weight: PaddedVector, epsilon: float) -> Buffer:
        out = self._recorder.buffer(rows.width, rows.row_infos)
        job = rowwise.Norm(rows.grid, rows.width, weight.start, float(epsilon), out.grid)
        self._recorder.add(rowwise.norm, job, each_row(out))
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
        self._recorder.add(rowwise.norm_heads, job, each_row(projected))
        return projected

    def scale(self, rows: Buffer, factor: float, residual: Buffer | None = None) -> Buffer:
        return self._recorder.scale(
            rows.grid, factor, residual, self._recorder.buffer(rows.width, rows.row_infos)
        )

    def linear(self, rows: Buffer, matrix: PackedMatrix, residual: Buffer | None = None) -> Buffer:
        return self._project(rows, matrix, NO_ACTIVATION, residual)

    def gated(self, rows: Buffer, matrix: PackedMatrix, activation: Activation) -> Buffer:
        return self._project(rows, matrix, int(activation), None)

    def rotate_and_store(self, projected: Buffer, cos_sin: Buffer, attention: Attention) -> Buffer:
        size, layer = self.pool.padded_size, self.pool.layer(attention.layer)
        out = self._recorder.buffer(attention.heads * size, projected.row_infos)
        job = pages.RotateAndStore(
            projected.grid,
            cos_sin.grid,
            cos_sin.width // 2,
            out.row_infos.items,
            attention.heads,
            layer,
            out.grid,
        )
        self._recorder.add(pages.rotate_and_store, job, each_row(out), 2 * size)
        return out

    def attend(self, queries: Buffer, attention: Attention) -> Buffer:
        layer, row_infos = self.pool.layer(attention.layer), queries.row_infos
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
            soft_cap=float(attention.soft_cap or 0),
            out=out.grid,
        )
        # Each batch of rows that a thread takes reads the shared prefix again, so batches stay large.
        work = WorkSize(row_infos.count, layer.kv_heads, grain=max(1, job.room // (2 * job.group)))
        scratch = attention_kernel.scratch_floats(job.group, layer.padded_size)
        self._recorder.add(attention_kernel.attend, job, work, scratch)
        return out

    def keep_logit_rows(self, rows: Buffer) -> Buffer:
        return self._recorder.gather(rows, self._inputs.logit_row_numbers.items, self._inputs.logit_rows)

    def logits(self, rows: Buffer, table: PackedMatrix, soft_cap: float | None = None) -> Buffer:
        # Sort the rows by how much of the vocabulary they need, so that masked-out logits can be skipped.
        requests, panels = self._inputs.requests, round_up(table.outputs, PANEL) // PANEL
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

    def add_callback(self, rows: Buffer, callback: Callable[[Tensor], None]) -> None:
        """Record a call to `callback`, which may change `rows` in place. A step without rows skips it."""
        memory = torch.as_tensor(rows.grid.start.owner).view(-1, rows.grid.stride)[:, : rows.width]
        row_infos = rows.row_infos
        assert isinstance(row_infos, StepList)

        def call_with_rows() -> None:
            if row_infos.length:
                callback(memory[: row_infos.length])

        self._recorder.recording.callbacks.append((len(self._recorder.recording.calls), call_with_rows))

    def runner(
        self, body: Callable[[], Buffer], head: Callable[[Buffer], Buffer], pages: Pools[int]
    ) -> CpuRunner:
        def forward() -> Buffer:
            return head(body())

        self.pool.allocate(pages.full)
        self._inputs = CpuStepInputs(self._options.step_tokens, pages.full)
        for _ in self._adapters:
            self._inputs.add_adapter()
        graph, vocabulary_size = self._record(forward)
        runner = CpuRunner(
            graph, self._inputs, vocabulary_size, Headroom(self.pool.memory, self.page_bytes.full)
        )
        self._runner_and_forward = runner, forward
        return runner

    def page_memory(self) -> Pools[Tensor]:
        full = torch.from_numpy(self.pool.memory).view(-1, self.page_bytes.full)
        return Pools(full, full[:0, :0], full[:0, :0])

    def _record(self, forward: Callable[[], Buffer]) -> tuple[KernelGraph, int]:
        """Record page copies, the forward pass and sampling. Return the graph and the vocabulary size."""
        inputs, self._recorder.recording = self._inputs, Recording()
        copies = pages.PageCopies(self.pool.whole_pages(), inputs.page_copies.items)
        self._recorder.add(pages.copy_pages, copies, WorkSize(inputs.page_copies.count))
        logits = forward()
        job = sampling.Sample(logits.grid, logits.width, inputs.requests.items, self._row_order)
        self._recorder.add(
            sampling.sample, job, WorkSize(inputs.requests.count), sampling.scratch_floats(logits.width)
        )
        return KernelGraph(self._recorder.recording, self._options.threads), logits.width

    def _pack_lora(self, matrix: PackedMatrix, lora: LoraWeights) -> tuple[PackedMatrix, PackedMatrix]:
        up = _interleave(*lora.up.chunk(2)) if matrix.is_gated else lora.up
        return self._pack(Projection(lora.down), None), self._pack(Projection(up), None)

    def _pack(self, projection: Projection, kind: str | None) -> PackedMatrix:
        weight, order = projection.weight, None
        if isinstance(weight, QuantizedWeight):
            weight = quantize(weight, kind or "int8")
            order = None if weight.order is None else Pointer(weight.order.numpy().astype(np.int32))
        layout = layout_for(weight, kind)
        bias = None if projection.bias is None else self.vector(projection.bias).start
        panels = matmul.pack(weight, layout, self._weights)
        return PackedMatrix(panels, layout, projection.outputs, projection.inputs, bias, order)

    def _add_loras(self, rows: Buffer, matrix: PackedMatrix, residual: Buffer | None) -> Buffer | None:
        """Return `residual` plus each row's LoRA term for `matrix`, for the matmul to add to its output."""
        if not any(id(matrix) in loras for loras in self._adapters):
            return residual
        assert isinstance(rows.row_infos, StepList)
        sums = self._recorder.accumulator(matrix.outputs, rows.row_infos, residual)
        for loras, adapter_rows in zip(self._adapters, self._inputs.adapter_rows, strict=True):
            if id(matrix) in loras:
                (lora_a, lora_b), row_numbers = loras[id(matrix)], adapter_rows[rows.row_infos]
                subset = Subset(row_numbers.items, row_numbers.count, self._ones)
                low_rank = self.linear(self._recorder.gather(rows, row_numbers.items, subset), lora_a)
                self._recorder.scatter(self.linear(low_rank, lora_b), subset, sums)
        return sums

    def _project(
        self, rows: Buffer, matrix: PackedMatrix, activation: int, residual: Buffer | None
    ) -> Buffer:
        addend = self._add_loras(rows, matrix, residual)
        out = self._recorder.buffer(matrix.outputs // 2 if activation else matrix.outputs, rows.row_infos)
        product = self._recorder.product(rows, matrix, out)._replace(activation=activation)
        self._recorder.multiply(product._replace(residual=addend.grid) if addend else product, matrix, out)
        return out


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Alternate half-panels of gate and up, so that one matmul tile can apply the activation itself."""
    padding = (0, 0) * (gate.dim() - 1) + (0, -len(gate) % BLOCK)
    halves = [torch.unflatten(functional.pad(part, padding), 0, (-1, LANES)) for part in (gate, up)]
    return torch.stack(halves, dim=1).flatten(0, 2)
