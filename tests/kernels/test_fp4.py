import pytest
import torch
from torch.testing import assert_close

from forkwright.kernels.interface import Activation
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import dense, mxfp4, nvfp4, quantize
from tests.kernels.support import Bench, cpu, fp4, one_chunk, random, reference

KINDS = ["mxfp4", "nvfp4"]
VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def every_code_and_scale(kind):
    """A weight with an output for each scale, and its values."""
    if kind == "mxfp4":
        scales, codes = torch.arange(-120.0, 120).exp2()[:, None], torch.arange(96).byte().repeat(240, 1) % 16
        return mxfp4(codes, scales.repeat(1, 3)), VALUES[codes.long()] * scales
    scales = torch.arange(256).byte().view(torch.float8_e4m3fn).float().nan_to_num(0)[:, None]
    codes = torch.arange(144).byte().repeat(256, 1) % 16
    return nvfp4(codes, scales.repeat(1, 9), 2.0**-40), VALUES[codes.long()] * scales * 2.0**-40


@pytest.mark.parametrize("kind", KINDS)
def test_every_code_and_scale_is_exact(kind):
    (weight, expected), kernels = every_code_and_scale(kind), cpu(quantize="int4")
    table = kernels.vocabulary_matrix(weight)
    assert table.layout.name == kind
    assert torch.equal(dense(weight), expected)
    found = Bench(kernels, expected, lambda _: kernels.embed(table))(one_chunk(range(len(expected))))
    assert torch.equal(found, expected)


@pytest.mark.parametrize(("kind", "inputs"), [("mxfp4", 1632), ("nvfp4", 1616)])
def test_the_cpu_matches_the_reference_and_a_row_is_the_same_in_any_batch(kind, inputs):
    def bench(kernels):
        parts = (Projection(fp4(kind, 70, inputs, seed), random(70, seed=seed)) for seed in (1, 2))
        matrix, rows = kernels.gated_matrix(*parts), random(100, inputs) / 8
        return Bench(kernels, rows, lambda rows: kernels.gated(rows, matrix, Activation.SILU))

    ours = bench(cpu(threads=3, activations="int16"))
    together = ours(one_chunk(range(100)))
    assert_close(together[:, :70], bench(reference())(one_chunk(range(100))), atol=2e-3, rtol=1e-3)
    for count in [*range(1, 14), 25]:
        assert torch.equal(ours(one_chunk(range(count, 2 * count))), together[count : 2 * count])


@pytest.mark.parametrize("kind", KINDS)
def test_stacking_and_slicing_round_nothing(kind):
    parts = [fp4(kind, 20, 96, seed) for seed in (1, 2)]
    both, expected = Projection.stack(*map(Projection, parts)), torch.cat([dense(part) for part in parts])
    chosen, cut = random(40) > 0, parts[0].group
    sliced = both.take_outputs(chosen).take_inputs(slice(cut, None)).weight
    assert sliced.fp4 == kind
    assert torch.equal(dense(sliced), expected[chosen, cut:])


@pytest.mark.parametrize("other", [fp4("mxfp4", 20, 96), quantize(random(20, 96), "int4")])
def test_unlike_formats_and_split_groups_become_int8(other):
    parts = fp4("nvfp4", 20, 96), other
    both, expected = Projection.stack(*map(Projection, parts)).weight, torch.cat([*map(dense, parts)])
    sliced = Projection(parts[0]).take_inputs(slice(8, 50)).weight
    for ours, exact in ((both, expected), (sliced, expected[:20, 8:50])):
        assert (ours.bits, ours.fp4) == (8, None)
        assert ((dense(ours) - exact).norm(dim=1) < 0.015 * exact.norm(dim=1)).all()
