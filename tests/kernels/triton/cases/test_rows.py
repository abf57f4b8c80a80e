from dataclasses import replace

import pytest
import torch

from forkwright.kernels.interface import Activation
from forkwright.kernels.layer_weights import FeedForward, Routing
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import QuantizedWeight, dense, quantize, quantize_int4, quantize_int8
from forkwright.kernels.triton.matrices import QuantizedMatrix
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import Chunk
from tests.kernels.support import fp4, random
from tests.kernels.triton.support import DEVICE, DTYPES, Bench, assert_near, reference, triton

pytestmark = pytest.mark.parametrize("dtype", DTYPES)


def on_both(dtype, inputs, operation):
    chunk = Chunk(list(range(len(inputs))), 0, [0, 1, 2, 3])
    return [
        Bench(kernels, inputs, operation(kernels))(chunk) for kernels in (triton(dtype=dtype), reference())
    ]


@pytest.mark.parametrize(("width", "group"), [(100, None), (1100, None), (100, 20)])
def test_norm(dtype, width, group):
    def operation(kernels):
        weight = kernels.vector(random(width, seed=1))
        return lambda rows: kernels.norm(rows, weight, 0.1, group)

    # The last row's squares overflow float16.
    assert_near(*on_both(dtype, random(3, width) * torch.tensor([[0.1], [1], [500]]), operation), dtype)


def test_a_feed_forward_block(dtype):
    def operation(kernels):
        gate, up = (Projection(random(1030, 20, seed=seed) / 4, random(1030, seed=seed)) for seed in (1, 2))
        inner = kernels.gated_matrix(gate, up)
        down = kernels.matrix(Projection(random(20, 1030, seed=3) / 64, random(20, seed=4)))
        return lambda rows: kernels.linear(kernels.gated(rows, inner, Activation.SILU), down, residual=rows)

    assert_near(*on_both(dtype, random(3, 20), operation), dtype)


@pytest.mark.parametrize(
    ("activation", "columns"), [*((each, 20) for each in Activation), (Activation.SIGMOID, 1)]
)
def test_rows_times_gates_from_a_second_table(dtype, activation, columns):
    def operation(kernels):
        gates = kernels.vocabulary_matrix(random(3, columns, seed=1).to(dtype) * 6)
        return lambda rows: kernels.multiply(rows, kernels.embed(gates), activation)

    assert_near(*on_both(dtype, random(3, 20).to(dtype) * 6, operation), dtype)


def test_a_token_must_be_in_every_table(dtype):
    kernels = triton(dtype=dtype)
    short = kernels.vocabulary_matrix(random(2, 4))
    with pytest.raises(EngineError, match="token outside 0 to 1"):
        Bench(kernels, random(3, 4), lambda rows: kernels.embed(short))(Chunk([2], 0, [0]))


def test_experts_without_a_gate(dtype):
    def operation(kernels):
        ups, downs = random(3, 7, 3, seed=1) / 2, random(3, 3, 7, seed=2) / 2
        experts = [
            FeedForward(None, Projection(up), Projection(down)) for up, down in zip(ups, downs, strict=True)
        ]
        mix = kernels.mixture(experts, Routing(2, normalizes=True), Activation.RELU)
        return lambda rows: mix(rows, rows)

    assert_near(*on_both(dtype, random(4, 3), operation), dtype)


@pytest.mark.parametrize(("rows", "quantized"), [(9, True), (60, False)])
def test_experts_with_biases_whose_rows_take_several_tiles(dtype, rows, quantized):
    def projection(outputs, inputs, seed):
        weight = random(outputs, inputs, seed=seed) / inputs**0.5
        return Projection(quantize(weight, "int4") if quantized else weight, random(outputs, seed=seed))

    def operation(kernels):
        experts = [
            FeedForward(projection(32, 3, at), projection(32, 3, at + 3), projection(3, 32, at))
            for at in range(3)
        ]
        # Every row chooses the first expert, and none the last.
        mix = kernels.mixture(experts, Routing(2, True, bias=torch.tensor([2.0, 0, -2])), Activation.SILU)
        return lambda rows: mix(rows, rows)

    assert_near(*on_both(dtype, random(rows, 3), operation), dtype)


def test_a_long_quantized_product_is_split_by_its_inputs(dtype):
    def operation(kernels):
        matrix = kernels.matrix(
            Projection(quantize_int4(random(1120, 1120) / 64), random(1120)).take_outputs(slice(40))
        )
        narrow = kernels.matrix(Projection(random(40, 1120, seed=1) / 64))
        return lambda rows: kernels.linear(rows, matrix, kernels.linear(rows, narrow))

    assert_near(*on_both(dtype, random(3, 1120), operation), dtype)


def test_weights_that_come_quantized_may_have_their_inputs_in_another_order(dtype):
    def operation(kernels):
        weight = replace(quantize_int4(random(40, 64) / 8), order=random(64).argsort())
        matrix = kernels.matrix(Projection(weight))
        return lambda rows: kernels.linear(rows, matrix)

    assert_near(*on_both(dtype, random(3, 64), operation), dtype)


def widened(groups):
    size = groups.integers.shape[1] // groups.scales.shape[1]
    offsets = 0 if groups.offsets is None else groups.offsets.float().repeat_interleave(size, 1)
    return groups.integers * groups.scales.float().repeat_interleave(size, 1) + offsets


@pytest.mark.parametrize(("bits", "group", "rows"), [(8, 32, 1), (4, 32, 17), (4, 128, 3), (8, 64, 70)])
def test_integer_weights_in_wide_groups_keep_one_scale_for_each(dtype, bits, group, rows):
    integers = torch.randint(*{4: (0, 16), 8: (-127, 128)}[bits], (70, 384), generator=torch.manual_seed(0))
    scales, offsets = (random(70, 384 // group, seed=seed).half() / 2 ** (bits + 4) for seed in (1, 2))
    numbers = (part.repeat_interleave(group // 32, 1) for part in (scales, offsets))
    groups = QuantizedWeight(integers.to(torch.int8), *numbers, bits)
    inputs, residual, bias = (part.to(dtype) for part in (random(rows, 384), random(rows, 70), random(70)))
    matrix = QuantizedMatrix.pack(groups.to(DEVICE), bias.to(DEVICE))
    assert matrix.scales.shape[1] == 384 // group
    ours = matrix.multiply(inputs.to(DEVICE), residual.to(DEVICE)).float().cpu()
    assert_near(ours, inputs.float() @ widened(groups).T + bias + residual, dtype)
    assert_near(
        matrix.lines(torch.tensor([5, 0], device=DEVICE), dtype).float().cpu(), widened(groups)[[5, 0]], dtype
    )


@pytest.mark.parametrize(("kind", "width", "rows"), [("mxfp4", 160, 17), ("nvfp4", 144, 2)])
def test_fp4_weights_keep_four_bits_and_a_byte_for_each_scale(dtype, kind, width, rows):
    weight = Projection.stack(*(Projection(fp4(kind, 20, width, seed)) for seed in (1, 2))).weight
    matrix, inputs = triton(dtype=dtype).matrix(Projection(weight)), (random(rows, width) / 4).to(dtype)
    assert matrix.integers.nbytes + matrix.scales.nbytes == 40 * (width // 2 + width // weight.group)
    assert_near(matrix.multiply(inputs.to(DEVICE)).float().cpu(), inputs.float() @ dense(weight).T, dtype)
    assert torch.equal(matrix.lines(torch.arange(40, device=DEVICE), torch.float32).cpu(), dense(weight))


@pytest.mark.parametrize(("kind", "quantize"), [("int8", quantize_int8), ("int4", quantize_int4)])
def test_weights_are_quantized_as_they_load_whatever_their_width(dtype, kind, quantize):
    weight, inputs = random(40, 50) / 8, random(2, 50, seed=1).to(dtype)
    groups = quantize(torch.nn.functional.pad(weight, (0, 14)).to(DEVICE))
    ours = triton(dtype=dtype, quantize=kind).matrix(Projection(weight)).multiply(inputs.to(DEVICE))
    assert_near(ours.float().cpu(), inputs.float() @ widened(groups).cpu()[:, :50].T, dtype)
