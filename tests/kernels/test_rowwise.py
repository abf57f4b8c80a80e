import pytest
import torch
from torch.testing import assert_close

from forkwright.kernels.interface import Activation
from forkwright.protocol.errors import EngineError
from tests.kernels.support import Bench, cpu, one_chunk, random, reference


@pytest.mark.parametrize(("width", "group"), [(1, None), (50, None), (21, 7), (60, 20), (256, 128)])
def test_a_norm_of_groups_matches_the_reference(width, group):
    def run(kernels):
        weight = kernels.vector(random(width, seed=1))
        return Bench(kernels, random(9, width), lambda rows: kernels.norm(rows, weight, 0.1, group))

    assert_close(run(cpu())(one_chunk(range(9))), run(reference())(one_chunk(range(9))))


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("gate_width", [1, 37])
def test_multiply_matches_the_reference(activation, gate_width):
    def run(kernels):
        gates = kernels.vocabulary_matrix(random(30, gate_width, seed=1) * 6)
        return Bench(
            kernels, random(30, 37) * 6, lambda rows: kernels.multiply(rows, kernels.embed(gates), activation)
        )

    assert_close(
        run(cpu())(one_chunk(range(30))), run(reference())(one_chunk(range(30))), atol=1e-4, rtol=1e-5
    )


def test_a_token_must_be_in_every_table():
    kernels = cpu()
    small, large = (kernels.vocabulary_matrix(torch.ones(size, 4)) for size in (5, 50))
    add = Bench(
        kernels, torch.ones(50, 4), lambda _: kernels.scale(kernels.embed(small), 2, kernels.embed(large))
    )
    assert add(one_chunk([4])).tolist() == [[3, 3, 3, 3]]
    with pytest.raises(EngineError, match="token outside 0 to 4"):
        add(one_chunk([5]))
