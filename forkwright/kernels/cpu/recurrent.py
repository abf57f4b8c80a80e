"""The recurrent operations. Each holds one layer's weights and its place in the state pool."""

from collections.abc import Callable

import torch
from torch import Tensor

from forkwright.kernels.cpu import convolution, scan
from forkwright.kernels.cpu.graph import WorkSize
from forkwright.kernels.cpu.inputs import StateInputs
from forkwright.kernels.cpu.layouts import BLOCK
from forkwright.kernels.cpu.memory import round_up
from forkwright.kernels.cpu.recorder import Buffer, GraphRecorder, each_row
from forkwright.kernels.cpu.states import CpuStatePool, LayerStates
from forkwright.kernels.cpu.weights import WeightPacker
from forkwright.kernels.interface import Activation, Scan, ScanWeights


class RecurrentLayers:
    def __init__(self, recorder: GraphRecorder, weights: WeightPacker, inputs: StateInputs) -> None:
        self.pool = CpuStatePool()
        self._recorder = recorder
        self._weights = weights
        self._inputs = inputs

    def convolution(
        self, weight: Tensor, bias: Tensor | None, activation: Activation
    ) -> Callable[[Buffer], Buffer]:
        channels, taps = weight.shape
        weights = self._weights.grid(weight.T)
        biases = self._weights.vector(torch.zeros(channels) if bias is None else bias).start
        offset = self.pool.add_layer((taps - 1) * round_up(channels, BLOCK))

        def record(rows: Buffer) -> Buffer:
            out, states = self._recorder.buffer(channels, rows.row_infos), self._states(offset)
            job = convolution.Convolve(
                rows.grid, channels, taps, weights, biases, int(activation), states, out.grid
            )
            work = WorkSize(states.span_count, -(-channels // convolution.BAND))
            self._recorder.add(convolution.convolve, job, work, taps * convolution.BAND)
            return out

        return record

    def scan(self, shape: Scan, weights: ScanWeights) -> Callable[[Buffer, Buffer], Buffer]:
        decay_rates, step_bias, skips = (self._weights.vector(each).start for each in weights)
        strips, strip_floats = scan.strip_count(shape), shape.key_size * scan.STRIP
        offset = self.pool.add_layer(strips * strip_floats)

        def record(rows: Buffer, gates: Buffer) -> Buffer:
            prepared = self._recorder.buffer(scan.prepared_width(shape), rows.row_infos)
            out = self._recorder.buffer(shape.value_heads * shape.value_size, rows.row_infos)
            job = scan.ScanTask(
                rows=rows.grid,
                gates=gates.grid,
                key_heads=shape.key_heads,
                value_heads=shape.value_heads,
                key_size=shape.key_size,
                value_size=shape.value_size,
                is_delta_rule=int(shape.is_delta_rule),
                lowest_step=float(shape.step_limits[0]),
                highest_step=float(shape.step_limits[1]),
                decay_rates=decay_rates,
                step_bias=step_bias,
                skips=skips,
                prepared=prepared.grid,
                states=self._states(offset),
                out=out.grid,
            )
            self._recorder.add(scan.prepare_scan, job, each_row(out))
            self._recorder.add(scan.scan, job, WorkSize(job.states.span_count, strips), strip_floats)
            return out

        return record

    def _states(self, offset: int) -> LayerStates:
        self._inputs.are_needed = True
        spans, saves = self._inputs.spans, self._inputs.saves
        return LayerStates(self.pool.layer(offset), spans.items, spans.count, saves.items)
