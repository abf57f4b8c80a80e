import pytest
import torch
from torch.testing import assert_close

from forkwright.kernels.interface import Activation, Scan
from forkwright.kernels.layer_weights import ScanWeights
from forkwright.kernels.projection import Projection
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import NO_STATE, Chunk, StateSave, StepPlan
from tests.kernels.support import Bench, cpu, one_chunk, poison, random, reference

SCANS = [
    Scan(key_heads=2, value_heads=4, key_size=5, value_size=3, is_delta_rule=True),
    Scan(key_heads=1, value_heads=2, key_size=128, value_size=80, is_delta_rule=True),
    Scan(key_heads=2, value_heads=6, key_size=17, value_size=33, is_delta_rule=False, step_limits=(0.2, 1)),
]
NAN_TOKEN = 99


def mixer(kernels, shape=SCANS[0], taps=4):
    """A convolution and then a scan, as in both kinds of model."""
    heads = shape.value_heads
    width = 2 * shape.key_heads * shape.key_size + heads * shape.value_size
    convolve = kernels.convolution(random(width, taps, seed=1) / 2, random(width, seed=2), Activation.SILU)
    scan = kernels.scan(
        shape, ScanWeights(random(heads).exp() / 4, random(heads, seed=3), random(heads, seed=4))
    )
    gates = kernels.matrix(Projection(random(heads * (1 + shape.is_delta_rule), width) / width**0.5))
    inputs = random(100, width, seed=5)
    inputs[NAN_TOKEN] = torch.nan
    bench = Bench(kernels, inputs, lambda rows: scan(convolve(rows), kernels.linear(rows, gates)))
    poison(kernels)
    return bench


def chunk(tokens, start=0, state=NO_STATE, saves=(), first_page=0):
    pages = [first_page] * 16
    return Chunk(list(tokens), start, pages, state=state, saves=[StateSave(*save) for save in saves])


def step(mix, *chunks):
    return mix(StepPlan(list(chunks), [], []))


@pytest.mark.parametrize(("shape", "taps"), list(zip(SCANS, [1, 4, 3], strict=True)))
def test_matches_the_reference(shape, taps):
    ours, theirs = (mixer(kernels(), shape, taps)(one_chunk(range(60))) for kernels in (cpu, reference))
    assert_close(ours, theirs, atol=2e-5 * theirs.abs().max(), rtol=0)


@pytest.mark.parametrize("shape", SCANS)
def test_any_chunks_and_forks_are_identical_to_each_sequence_alone(shape):
    mix, single = mixer(cpu(threads=3), shape), mixer(cpu(threads=1), shape)
    trunk = [
        step(mix, chunk([0], saves=[(1, 5)])),
        step(mix, chunk([1], 1, state=5, saves=[(2, 5)])),
        step(mix, chunk(range(2, 30), 2, state=5, saves=[(3, 5), (4, 6), (20, 7)])),
    ]
    assert torch.equal(torch.cat(trunk), step(single, chunk(range(30))))

    forks = [
        chunk([50], 3, 5),
        chunk(range(60, 90), 4, 6),
        chunk([7, 8], 20, 7, [(22, 8)]),
        chunk([9], 20, 7),
    ]
    together = step(mix, *forks, chunk([]), chunk([NAN_TOKEN], saves=[(1, 9)]))
    apart = [step(single, chunk([*range(fork.start), *fork.tokens]))[fork.start :] for fork in forks]
    assert torch.equal(together[:-1], torch.cat(apart))
    assert together[-1].isnan().all()


def test_each_chunk_keeps_its_own_state_when_the_runner_reorders_them():
    mix = mixer(cpu())
    step(mix, chunk([1, 2, 3], saves=[(2, 4)], first_page=9), chunk([4, 5], saves=[(2, 3)], first_page=1))
    assert torch.equal(step(mix, chunk([6], 2, state=4)), step(mix, chunk([1, 2, 6]))[2:])


def test_a_decaying_state_becomes_zero_and_the_thread_keeps_its_subnormals():
    kernels = cpu(threads=1)
    scan = kernels.scan(Scan(1, 1, 1, 1, False), ScanWeights(torch.ones(1), torch.ones(1), torch.zeros(1)))
    mix = Bench(kernels, torch.tensor([[1.0, 1, 1], [1, 0, 0]]), lambda rows: scan(rows, rows))
    outputs = mix(one_chunk([0] + [1] * 80))[:, 0]
    assert outputs[30] > 0
    assert outputs[-1] == 0
    assert torch.tensor(1e-38) / 100 > 0


@pytest.mark.parametrize("wrong", [chunk([1], state=16), chunk([1], state=-2), chunk([1], saves=[(1, 16)])])
def test_a_plan_outside_the_state_pool_is_refused(wrong):
    with pytest.raises(EngineError, match="state page outside 0 to 15"):
        step(mixer(cpu()), wrong)
