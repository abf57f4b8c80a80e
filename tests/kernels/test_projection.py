from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from forkwright.kernels.interface import Activation
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import dense, quantize
from tests.kernels.support import Bench, cpu, one_chunk, random, reference

ORDER = random(96).argsort()


def quantized(kind, seed=0, order=None):
    return Projection(replace(quantize(random(40, 96, seed=seed), kind), order=order), random(40, seed=seed))


@pytest.mark.parametrize("order", [None, ORDER])
def test_stacking_and_taking_outputs_round_nothing(order):
    parts = quantized("int4", 1, order), quantized("int8", 2, order)
    both = Projection.stack(*parts)
    assert both.weight.bits == 8
    for part, outputs in zip(parts, (slice(40), torch.arange(40, 80)), strict=True):
        assert torch.equal(dense(both.take_outputs(outputs).weight), dense(part.weight))
        assert torch.equal(both.take_outputs(outputs).bias, part.bias)


@pytest.mark.parametrize("other", [quantized("int4", 1, ORDER), Projection(random(40, 96), random(40))])
def test_unlike_parts_can_be_stacked(other):
    parts = quantized("int4"), other
    expected = torch.cat([dense(part.weight) for part in parts])
    assert_close(dense(Projection.stack(*parts).weight), expected, atol=0.02, rtol=0)


def test_a_few_unquantized_outputs_do_not_widen_a_fused_matrix():
    large, small = quantized("int8").weight, random(2, 96).bfloat16()
    both = Projection.stack(Projection(large), Projection(small)).weight
    assert both.bits == 8
    assert torch.equal(dense(both)[:40], dense(large))
    assert_close(dense(both)[40:], small.float(), atol=0.02, rtol=0)


@pytest.mark.parametrize(("cut", "order", "error"), [(32, None, 1e-4), (50, None, 0.3), (32, ORDER, 0.3)])
def test_slices_of_the_inputs_add_up_to_the_whole(cut, order, error):
    whole, rows = quantized("int4", order=order), random(3, 96)
    halves = [
        reference().linear(rows[:, part], whole.take_inputs(part)) for part in (slice(cut), slice(cut, None))
    ]
    assert_close(sum(halves), reference().linear(rows, whole), atol=error, rtol=0)


@pytest.mark.parametrize("order", [None, ORDER])
@pytest.mark.parametrize("kinds", [("int4", "int4"), ("int4", "int8"), ("int8", "int8")])
def test_the_cpu_multiplies_quantized_weights_as_they_are_and_alike_in_any_batch(kinds, order):
    def bench(kernels):
        matrix = kernels.gated_matrix(*(quantized(kind, seed, order) for seed, kind in enumerate(kinds)))
        return Bench(kernels, random(30, 96) / 8, lambda rows: kernels.gated(rows, matrix, Activation.SILU))

    ours = bench(cpu(activations="int16"))
    together = ours(one_chunk(range(30)))
    assert_close(together[:, :40], bench(reference())(one_chunk(range(30))), atol=2e-3, rtol=1e-3)
    assert torch.equal(ours(one_chunk([7])), together[7:8])
