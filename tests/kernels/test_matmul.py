import pytest
import torch
from torch.testing import assert_close

from forkwright.kernels.cpu import host
from forkwright.kernels.interface import Activation
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import dense, quantize_int4, quantize_int8, quantize_int16
from tests.kernels.support import Bench, cpu, k_quant, one_chunk, random, reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FORMATS = [*((dtype, None) for dtype in DTYPES), (torch.float32, "int8"), (torch.float32, "int4")]


def dequantized(quantized):
    weight = (
        quantized.integers.unflatten(1, (quantized.scales.shape[1], -1)) * quantized.scales[..., None].float()
    )
    return (weight if quantized.offsets is None else weight + quantized.offsets[..., None]).flatten(1)


def linear(kernels, inputs, projection):
    matrix = kernels.matrix(projection)
    return Bench(kernels, inputs, lambda rows: kernels.linear(rows, matrix))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 47), (300, 1700)])
def test_any_shape_matches_the_reference(dtype, outputs, inputs):
    rows, projection = (
        random(200, inputs),
        Projection(random(outputs, inputs, seed=1).to(dtype), random(outputs)),
    )
    ours, theirs = (
        linear(kernels, rows, projection)(one_chunk(range(200))) for kernels in (cpu(), reference())
    )
    assert_close(ours, theirs, atol=(5e-4 if dtype.itemsize == 2 else 2e-5) * inputs**0.5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_without_pair_products_weights_are_widened_exactly(monkeypatch, dtype):
    monkeypatch.setattr(host, "HAS_PAIR_PRODUCTS", False)
    weight = (random(40, 50) * 10.0 ** torch.arange(-7, 3).repeat(5)).to(dtype)
    assert torch.equal(
        linear(cpu(), torch.eye(50), Projection(weight))(one_chunk(range(50))), weight.float().T
    )


def test_int16_keeps_nearly_all_bfloat16_weights_exactly():
    weight = (random(64, 256) * 10.0 ** torch.arange(-4, 4).repeat(8)[:, None]).bfloat16()
    assert (dequantized(quantize_int16(weight)) == weight).float().mean() > 0.97


@pytest.mark.parametrize("length", [1, 2, 4, 63, 64])
def test_sums_cannot_overflow_even_when_rows_point_along_the_weights(length):
    weight = torch.zeros(256, 64)
    weight[:, :length] = torch.linspace(-2, 2, 256)[:, None]
    weight = weight.half()
    ours = linear(cpu(), weight.float(), Projection(weight))(one_chunk(range(256)))
    assert_close(ours, weight.float() @ weight.float().T, atol=0, rtol=1e-3)


@pytest.mark.parametrize(("dtype", "quantize"), FORMATS)
def test_a_row_is_the_same_in_a_tile_of_any_height_on_any_thread(dtype, quantize):
    rows, projection = random(200, 900), Projection(random(330, 900, seed=1).to(dtype))
    together = linear(cpu(threads=1, quantize=quantize), rows, projection)(one_chunk(range(200)))
    multiply = linear(cpu(threads=3, quantize=quantize), rows, projection)
    for count in [*range(1, 27), 97, 150]:
        assert torch.equal(
            multiply(one_chunk(range(count, 2 * count)[: 200 - count])), together[count : 2 * count]
        )


@pytest.mark.parametrize(("activations", "error"), [(None, 0.016), ("int16", 0.012)])
def test_an_outlier_costs_the_other_inputs_little(activations, error):
    rows, weight = random(20, 900), random(70, 900, seed=1)
    rows[:, 5] *= 30
    weight[:, 5] /= 30
    ours = linear(cpu(quantize="int8", activations=activations), rows, Projection(weight))(
        one_chunk(range(20))
    )
    assert (ours - rows @ weight.T).norm() < error * (rows @ weight.T).norm()


def test_fused_projections_each_keep_their_own_layout():
    kernels, rows = cpu(), random(20, 256)
    parts = [
        Projection(k_quant(bits, 64, 256, seed), random(64, seed=seed)) for seed, bits in enumerate((4, 4, 6))
    ]
    parts.append(Projection(random(64, 256)))
    matrix = kernels.matrix(*parts)
    assert [(part.layout.name, part.outputs) for part in matrix.parts] == [
        ("q4_k", 128),
        ("q6_k", 64),
        ("float32", 64),
    ]
    ours = Bench(kernels, rows, lambda rows: kernels.linear(rows, matrix, rows))(one_chunk(range(20)))
    expected = rows + torch.cat(
        [rows @ dense(part.weight).T + (0 if part.bias is None else part.bias) for part in parts], 1
    )
    assert ((ours - expected).norm(dim=0) < 0.012 * expected.norm(dim=0)).all()


def test_int4_gives_a_bit_more_to_what_is_sensitive():
    kernels, plain = cpu(quantize="int4"), Projection(random(32, 128))
    sensitive = Projection(plain.weight, is_sensitive=True)
    matrices = [
        kernels.gated_matrix(plain, plain),
        kernels.gated_matrix(sensitive, sensitive),
        *kernels.matrix(plain, sensitive).parts,
    ]
    assert [matrix.layout.codes.bits for matrix in matrices] == [4, 5, 5, 6]


@pytest.mark.parametrize(("quantize", "error"), [(quantize_int8, 0.006), (quantize_int4, 0.077)])
def test_quantization_error_is_small_even_for_constant_groups(quantize, error):
    weight = random(64, 256)
    weight[0], weight[1] = 0.0, 0.25
    assert (dequantized(quantize(weight)) - weight).square().mean().sqrt() < error
    assert_close(dequantized(quantize(weight))[:2], weight[:2], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.007), ("int4", 0.027)])
def test_a_quantized_table_is_looked_up_like_its_weights(quantize, error):
    kernels, weight = cpu(quantize=quantize), random(70, 200)
    weight[0] = 0.0
    table = kernels.vocabulary_matrix(weight)
    found = Bench(kernels, weight, lambda _: kernels.embed(table))(one_chunk(range(70)))
    assert (found - weight).norm() < error * weight.norm()
    assert not found[0].any()


@pytest.mark.parametrize("activation", Activation)
def test_a_feed_forward_block_matches_the_reference(activation):
    def block(kernels):
        weight = kernels.vector(random(50) * 8)
        gate, up = (Projection(random(70, 50, seed=seed), random(70, seed=seed)) for seed in (1, 2))
        both, down = kernels.gated_matrix(gate, up), kernels.matrix(Projection(random(50, 70) / 1e4))

        def compute(rows):
            return kernels.linear(
                kernels.gated(kernels.norm(rows, weight, 1e-2), both, activation), down, rows
            )

        return Bench(kernels, random(30, 50), compute)(one_chunk(range(30)))

    assert_close(block(cpu()), block(reference()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_nan_row_stays_nan_and_affects_no_other_row(quantize):
    rows = random(7, 40)
    rows[3, 20] = torch.nan
    result = linear(cpu(quantize=quantize), rows, Projection(random(40, 40)))(one_chunk(range(7)))
    assert result.isnan().sum(1).tolist() == [0, 0, 0, 40, 0, 0, 0]
