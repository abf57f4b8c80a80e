import math
from random import Random

import pytest
import torch

from forkwright.kernels.reference.sampling import sample_row
from forkwright.kernels.triton.outputs import DeviceOutputs, fetch
from forkwright.protocol.step import LogitBias, LogitsRequest, TokenSamplingParams
from tests.kernels.support import random
from tests.kernels.test_sampling import SIZE, mask_of, numbers, random_request
from tests.kernels.triton.support import DEVICE, ON_GPU


def check(logits, requests):
    """Compare with the reference. The rows are sampled in two parts, as in a step with many logit rows."""
    halves = slice(0, 1), slice(1, None)
    outputs = fetch([DeviceOutputs(logits[half].to(DEVICE), requests[half]) for half in halves])
    for row, request, output in zip(logits.float().numpy(), requests, outputs, strict=True):
        expected = sample_row(row, request)
        assert output.token == expected.token
        assert [token for token, _ in output.top] == [token for token, _ in expected.top]
        assert numbers(output) == pytest.approx(numbers(expected), abs=1e-4)
    return [output.token for output in outputs]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_matches_the_reference_on_random_requests(dtype):
    count, rng = 512 if ON_GPU else 32, Random(0)
    logits = random(count, SIZE) * torch.tensor([0.1, 1, 3, 10] * (count // 4))[:, None]
    check(logits.to(dtype), [random_request(rng) for _ in range(count)])


def test_a_vocabulary_of_several_blocks():
    size = 128256 if ON_GPU else 3000
    logits = random(6, size)
    logits[0, [1500, 2500]] = 9
    params = [
        TokenSamplingParams(0, temperature=0),
        TokenSamplingParams(1),
        TokenSamplingParams(-2, top_p=0.5),
        TokenSamplingParams(3, top_k=40),
        TokenSamplingParams(2**64 - 1),
    ]
    tokens = check(
        logits,
        [*map(LogitsRequest, params), LogitsRequest(TokenSamplingParams(4, mask=mask_of([size - 1], size)))],
    )
    assert (tokens[0], tokens[-1]) == (1500, size - 1)


def test_extreme_settings():
    mask = mask_of([5, 1002, 1003, 1020])
    settings = [
        {"temperature": 5e-324},
        {"top_p": 5e-324},
        {"min_p": 1},
        {"temperature": 1e300, "top_p": 0.9, "min_p": 0.1},
        {"temperature": 1e300, "top_k": 50},
        {"bias": LogitBias.of({5: -math.inf, 6: math.inf})},
        {"repetition_penalty": 1e300, "repeated": [5, 1002]},
        {"repetition_penalty": 1e-300, "repeated": [5, 6]},
    ]
    requests = [
        LogitsRequest(TokenSamplingParams(key, mask=mask, **some)) for key, some in enumerate(settings)
    ]
    assert set(check(random(8, SIZE) - 9, requests)) <= {5, 1002}


@pytest.mark.parametrize("flaw", [math.nan, math.inf, -math.inf])
def test_nothing_is_sampled_from_an_empty_mask_or_from_non_finite_logits(flaw):
    logits = random(5, SIZE)
    logits[:, 700] = flaw
    params = [
        TokenSamplingParams(1),
        TokenSamplingParams(1, temperature=0),
        TokenSamplingParams(1, top_k=3),
        TokenSamplingParams(1, mask=mask_of([])),
        TokenSamplingParams(1, mask=mask_of([701])),
    ]
    assert check(logits, [*map(LogitsRequest, params)]) == [-1, -1, -1, -1, 701]
