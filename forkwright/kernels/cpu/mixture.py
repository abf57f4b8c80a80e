"""Records a mixture of experts. The number of kernel calls does not grow with the number of experts."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from forkwright.kernels.cpu import matmul, routing
from forkwright.kernels.cpu.compiler import BoundKernel
from forkwright.kernels.cpu.graph import WorkSize
from forkwright.kernels.cpu.matmul import NO_ACTIVATION, PackedMatrix
from forkwright.kernels.cpu.memory import Grid, Pointer, Records
from forkwright.kernels.cpu.recorder import Buffer, GraphRecorder, Subset, each_row
from forkwright.kernels.interface import Activation


@dataclass(frozen=True)
class PackedMixture:
    experts: Sequence[tuple[PackedMatrix, PackedMatrix]]
    """Each expert's matrices, up and down."""
    activation: Activation
    # The rest is as in `Routing`.
    chosen: int
    normalizes: bool
    is_sigmoid: bool
    bias: Pointer | None
    scales: Pointer | None


class CpuMixture:
    """Experts whose matrices are stored alike form a bank. Nearly every checkpoint has just one."""

    def __init__(self, recorder: GraphRecorder, packed: PackedMixture) -> None:
        self._recorder = recorder
        self._ups, self._downs = zip(*packed.experts, strict=True)
        self._tables = self._table(self._ups), self._table(self._downs)
        self._packed = packed
        banks: defaultdict[Hashable, list[int]] = defaultdict(list)
        for number, matrices in enumerate(packed.experts):
            banks[tuple((each.layout.name, each.outputs, each.order) for each in matrices)].append(number)
        self._banks = list(banks.values())

    def __call__(self, rows: Buffer, scores: Buffer) -> Buffer:
        choices = self._route(scores)
        sums = self._recorder.accumulator(rows.width, rows.row_infos, None)
        capacity, expert_count = rows.row_infos.capacity * choices.chosen, len(self._ups)
        groups, cursors = (
            _grid(expert_count, routing.GROUP_FIELDS),
            Pointer(np.full(expert_count, routing.NO_SLOT)),
        )
        slots = routing.Slots(_integers(capacity), _integers(1), groups, _integers(1))
        for bank in self._banks:
            job = routing.AssignSlots(
                choices, rows.row_infos.count, Pointer(np.array(bank)), len(bank), cursors, slots
            )
            self._recorder.add(routing.assign_slots, job, WorkSize(Pointer(np.ones(1, np.int64))))
            results = self._feed_forward(rows, bank[0], slots, capacity)
            self._recorder.add(
                routing.combine, routing.Combine(results.grid, choices, sums.width, sums.grid), each_row(sums)
            )
        return sums

    def _route(self, scores: Buffer) -> routing.Choices:
        packed, rows, count = self._packed, scores.row_infos.capacity, self._packed.chosen
        choices = routing.Choices(
            count, _grid(rows, count + 1), _grid(rows, count, np.float32), _grid(rows, count)
        )
        job = routing.Route(
            scores=scores.grid,
            expert_count=len(self._ups),
            normalizes=int(packed.normalizes),
            is_sigmoid=int(packed.is_sigmoid),
            bias=packed.bias or Pointer(np.zeros(len(self._ups), np.float32)),
            scales=packed.scales or Pointer(np.ones(len(self._ups), np.float32)),
            choices=choices,
        )
        self._recorder.add(routing.route, job, each_row(scores), job.expert_count)
        return choices

    def _feed_forward(self, rows: Buffer, example: int, slots: routing.Slots, capacity: int) -> Buffer:
        up_table, down_table = self._tables
        rows = self._recorder.gather(rows, slots.rows, Subset(slots.rows, slots.slot_count, capacity))
        rows = self._project(rows, self._ups[example], up_table, slots, int(self._packed.activation))
        return self._project(rows, self._downs[example], down_table, slots, NO_ACTIVATION)

    def _project(
        self, rows: Buffer, example: PackedMatrix, table: Pointer, slots: routing.Slots, activation: int
    ) -> Buffer:
        out = self._recorder.buffer(example.result_width, rows.row_infos)
        whole = self._recorder.product(rows, example, out)._replace(activation=activation)
        multiply = BoundKernel(matmul.multiply, whole).address
        job = routing.GroupedProduct(multiply, whole, table, example.panel_count, slots.groups)
        work = WorkSize(slots.group_count, example.panel_count)
        self._recorder.add(routing.multiply_groups, job, work, matmul.SCRATCH_FLOATS)
        return out

    def _table(self, matrices: Sequence[PackedMatrix]) -> Pointer:
        experts = [
            routing.ExpertWeights(
                each.panels.weights, each.bias or self._recorder.zero_rows(each.outputs).start
            )
            for each in matrices
        ]
        table = Records(experts[0], len(experts))
        table.write(experts)
        return Pointer(table)


def _grid(rows: int, columns: int, dtype: DTypeLike = np.int64) -> Grid:
    return Grid(Pointer(np.zeros(rows * columns, dtype)), columns)


def _integers(count: int) -> Pointer:
    return Pointer(np.zeros(count, np.int64))
