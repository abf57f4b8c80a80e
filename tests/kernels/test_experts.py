from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from forkwright.kernels.interface import Activation
from forkwright.kernels.layer_weights import FeedForward, Routing
from forkwright.kernels.projection import Projection
from forkwright.kernels.quantization import quantize_int8
from tests.kernels.support import Bench, cpu, one_chunk, random, reference

EXPERTS, WIDTH, UNITS = 19, 50, 37
BIAS, SCALES = random(EXPERTS, seed=7) / 4, random(EXPERTS, seed=8)
MIXTURES = [
    (Routing(3, normalizes=False), Activation.SILU, True),
    (Routing(EXPERTS, normalizes=True, scales=SCALES), Activation.GELU_TANH, True),
    (Routing(2, normalizes=True, bias=BIAS), Activation.CLAMPED_SWIGLU, True),
    (Routing(4, normalizes=True, is_sigmoid=True, bias=BIAS, scales=SCALES), Activation.RELU, False),
    (Routing(1, normalizes=False, is_sigmoid=True), Activation.IDENTITY, True),
]


def expert(number, has_gate):
    gate, up, down = (
        Projection(random(outputs, inputs, seed=3 * number + part), random(outputs, seed=number))
        for part, (outputs, inputs) in enumerate([(UNITS, WIDTH), (UNITS, WIDTH), (WIDTH, UNITS)])
    )
    return FeedForward(gate if has_gate else None, up, down)


def mixture(kernels, routing, activation, has_gate, experts=None):
    experts = experts or (expert(number, has_gate) for number in range(EXPERTS))
    mix = kernels.mixture(experts, routing, activation)
    router = kernels.exact_matrix(Projection(random(EXPERTS, WIDTH, seed=99) / 5))
    inputs = random(200, WIDTH, seed=100)
    inputs[199] = torch.nan
    return Bench(kernels, inputs, lambda rows: mix(rows, kernels.linear(rows, router)))


@pytest.mark.parametrize("options", MIXTURES)
def test_matches_the_reference(options):
    ours, theirs = (mixture(kernels(), *options)(one_chunk(range(150))) for kernels in (cpu, reference))
    assert_close(ours, theirs, atol=1e-5 * theirs.abs().max(), rtol=0)


def test_experts_may_differ_in_size_in_format_and_in_the_order_of_their_inputs():
    def varied(number):
        units = 32 * (1 + number % 2)
        up, down = random(units, WIDTH, seed=number), random(WIDTH, units, seed=50 + number)
        if number % 3:
            order = random(units, seed=number).argsort() if number % 3 == 2 else None
            down = replace(quantize_int8(down), order=order)
        return FeedForward(None, Projection(up), Projection(down))

    experts = list(map(varied, range(EXPERTS)))
    ours, theirs = (
        mixture(kernels, *MIXTURES[3], experts)(one_chunk(range(150)))
        for kernels in (cpu(activations="int16"), reference())
    )
    assert_close(ours, theirs, atol=2e-4 * theirs.abs().max(), rtol=0)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("options", MIXTURES)
def test_a_row_is_the_same_in_any_batch_even_beside_nan(options, quantize):
    together = mixture(cpu(threads=1, quantize=quantize), *options)(one_chunk(range(200)))
    assert together[199].isnan().all()
    mix = mixture(cpu(threads=3, quantize=quantize), *options)
    for rows in ([5], [7, 3], list(range(40, 90))):
        assert torch.equal(mix(one_chunk(rows)), together[rows])
