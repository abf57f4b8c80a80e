import pytest
import torch

from forkwright.kernels.interface import NO_LAYERS, Activation, Scan
from forkwright.kernels.layer_weights import ScanWeights
from forkwright.kernels.projection import Projection
from forkwright.kernels.triton import recurrent
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import Chunk, Pools, StateSave
from tests.kernels.support import random
from tests.kernels.triton.support import Bench, assert_near, one_of, reference, triton

DELTA_NET = Scan(key_heads=2, value_heads=4, key_size=6, value_size=5, is_delta_rule=True)
MAMBA = Scan(1, 2, 3, 12, is_delta_rule=False, step_limits=(0.3, 1.5))


def chunk(tokens, start, state=-1, **saves):
    """`at_3=5` saves the state after three tokens in page 5."""
    saves = [StateSave(int(name.removeprefix("at_")), page) for name, page in saves.items()]
    return Chunk(tokens, start, [0], state=state, saves=saves)


def journey(run):
    """A prompt with checkpoints, then forks of both beside a new prompt, then saves over the states read."""
    steps = [
        [chunk([0, 1, 2, 3], 0, at_1=4, at_4=2)],
        [chunk([4], 4, 2, at_5=1), chunk([5, 6], 1, 4, at_2=0), chunk([7], 0, at_1=3)],
        [chunk([8, 9], 5, 1, at_6=1, at_7=5), chunk([3], 2, 0)],
        [chunk([1], 6, 1), chunk([2], 7, 5), chunk([3], 1, 3)],
    ]
    return torch.cat([run(*chunks) for chunks in steps])


def convolver(kernels, channels=5, taps=(4,), activation=Activation.SILU, has_bias=True):
    bias = random(channels, seed=1) if has_bias else None
    layers = [kernels.convolution(random(channels, count) / 2, bias, activation) for count in taps]

    def compute(rows):
        for layer in layers:
            rows = layer(rows)
        return rows

    return Bench(kernels, random(10, channels, seed=2), compute, Pools(1, 0, 6))


def scanner(kernels, shape):
    width = 2 * shape.key_heads * shape.key_size + shape.value_heads * shape.value_size
    rates, bias, skips = random(3, shape.value_heads, seed=1)
    scan = kernels.scan(shape, ScanWeights(rates.abs(), bias, skips))
    gate = kernels.exact_matrix(Projection(random(shape.value_heads * (1 + shape.is_delta_rule), width) / 2))
    inputs = random(10, width, seed=2) / 2
    return Bench(kernels, inputs, lambda rows: scan(rows, kernels.linear(rows, gate)), Pools(1, 0, 6))


@pytest.mark.parametrize("dtype", one_of(torch.float16))
@pytest.mark.parametrize("settings", [(130, [4]), (5, [3, 2], Activation.IDENTITY, False)], ids=str)
def test_convolutions_resume_from_saved_states(settings, dtype):
    ours, theirs = triton(NO_LAYERS, dtype=dtype), reference(NO_LAYERS)
    assert_near(*(journey(convolver(kernels, *settings)) for kernels in (ours, theirs)), dtype)
    assert ours.page_bytes == theirs.page_bytes


@pytest.mark.parametrize("dtype", one_of(torch.float32))
@pytest.mark.parametrize("shape", [DELTA_NET, MAMBA], ids=["delta_net", "mamba"])
def test_scans_resume_from_saved_states(shape, dtype, monkeypatch):
    if shape is MAMBA:
        monkeypatch.setattr(recurrent, "_SCAN_FLOATS", 32)  # Two programs for each head.
    ours, theirs = triton(NO_LAYERS, dtype=dtype), reference(NO_LAYERS)
    assert_near(*(journey(scanner(kernels, shape)) for kernels in (ours, theirs)), dtype)
    assert ours.page_bytes == theirs.page_bytes


def test_capturing_a_graph_does_not_advance_a_state_twice(graphs):
    """A step with an adapter is captured on first use, with real inputs in place."""
    kernels = triton(NO_LAYERS, step_tokens=1, graphs=True)
    ours, theirs = convolver(kernels), convolver(reference(NO_LAYERS))
    kernels.add_adapter([])
    for position, adapter in enumerate([0, 1, 1]):
        step = chunk([position], position, 2 if position else -1, **{f"at_{position + 1}": 2})
        expected = theirs(step)
        step.adapter = adapter
        assert_near(ours(step), expected, torch.float32)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (chunk([1], 1, 6), "state outside 0 to 5"),
        (chunk([1], 1, -2), "state outside 0 to 5"),
        (chunk([1], 0, at_1=6), "state outside 0 to 5"),
        (chunk([1], 0, at_1=-1), "state outside 0 to 5"),
        (chunk([1], 1, 0, at_1=1), "position 1, outside its chunk"),
        (chunk([1], 1, 0, at_3=1), "position 3, outside its chunk"),
    ],
)
def test_a_wrong_state_is_refused(wrong, cause):
    with pytest.raises(EngineError, match=cause):
        convolver(triton(NO_LAYERS))(wrong)
