"""Records the recurrent operations. A layer has its weights, and a place in the state pool."""

from dataclasses import dataclass

from forkwright.kernels.cpu import convolution, scan
from forkwright.kernels.cpu.graph import WorkSize
from forkwright.kernels.cpu.inputs import StateInputs
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.recorder import Buffer, GraphRecorder, each_row
from forkwright.kernels.cpu.states import CpuStatePool, LayerStates
from forkwright.kernels.interface import Activation, Scan


@dataclass(frozen=True)
class PackedConvolution:
    channels: int
    taps: int
    weights: Grid
    bias: Pointer | None
    activation: Activation
    state_offset: int


@dataclass(frozen=True)
class PackedScan:
    shape: Scan
    decay_rates: Pointer
    step_bias: Pointer
    skips: Pointer
    state_offset: int


class RecurrentLayers:
    def __init__(self, recorder: GraphRecorder, pool: CpuStatePool, inputs: StateInputs) -> None:
        self._recorder = recorder
        self._pool = pool
        self._inputs = inputs

    def convolve(self, layer: PackedConvolution, rows: Buffer) -> Buffer:
        channels, taps, states = layer.channels, layer.taps, self._states(layer.state_offset)
        bias = layer.bias or self._recorder.zero_rows(channels).start
        out = self._recorder.buffer(channels, rows.row_infos)
        job = convolution.Convolve(
            rows.grid, channels, taps, layer.weights, bias, int(layer.activation), states, out.grid
        )
        work = WorkSize(states.span_count, -(-channels // convolution.BAND))
        self._recorder.add(convolution.convolve, job, work, taps * convolution.BAND)
        return out

    def scan(self, layer: PackedScan, rows: Buffer, gates: Buffer) -> Buffer:
        shape = layer.shape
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
            decay_rates=layer.decay_rates,
            step_bias=layer.step_bias,
            skips=layer.skips,
            prepared=prepared.grid,
            states=self._states(layer.state_offset),
            out=out.grid,
        )
        self._recorder.add(scan.prepare_scan, job, each_row(out))
        work = WorkSize(job.states.span_count, scan.strip_count(shape))
        self._recorder.add(scan.scan, job, work, shape.key_size * scan.STRIP)
        return out

    def _states(self, offset: int) -> LayerStates:
        self._inputs.are_needed = True
        spans, saves = self._inputs.spans, self._inputs.saves
        return LayerStates(self._pool.layer(offset), spans.items, spans.count, saves.items)
