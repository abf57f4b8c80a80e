import math
import random as randomness
from collections import Counter

import numpy as np
import pytest
import torch

from forkwright.protocol.step import Chunk, LogitBias, LogitsRequest, StepPlan, TokenSamplingParams
from tests.kernels.support import Bench, cpu, random, reference

SIZE = 1003


def sampler(kernels, logits):
    """Returns a function that serves its logits request `n` from row `n % len(logits)`."""
    table = kernels.vocabulary_matrix(logits.T.contiguous())
    runner = Bench(
        kernels, torch.eye(len(logits)), lambda rows: kernels.logits(kernels.keep_logit_rows(rows), table)
    ).runner

    def sample(*requests):
        rows = list(range(len(requests)))
        runner.forward(StepPlan([Chunk([row % len(logits) for row in rows], 0, list(range(16)))], rows, []))
        return runner.sample(requests)

    return sample


def mask_of(tokens, size=SIZE):
    bits = np.zeros(-(-size // 32) * 32, np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def random_request(rng):
    def tokens(*counts):
        return rng.sample(range(SIZE), rng.choice(counts))

    params = TokenSamplingParams(
        key=rng.getrandbits(64),
        temperature=rng.choice([0, 0.3, 1, 1, 5]),
        top_k=rng.choice([0, 0, 1, 7, 400, 10**30]),
        top_p=rng.choice([1, 1, 0.95, 0.4]),
        min_p=rng.choice([0, 0, 0.05]),
        repetition_penalty=rng.choice([1, 1.5, 0.5]),
        repeated=tokens(0, 300),
        bias=LogitBias.of({token: rng.uniform(-8, 8) for token in tokens(0, 40)}),
        mask=rng.choice([None, mask_of(tokens(1, 4, 600))]),
    )
    if rng.random() < 0.6:
        return LogitsRequest(params)
    return LogitsRequest(
        rng.choice([params, params, None]), rng.random() < 0.5, tokens(0, 3), rng.choice([0, 1, 20])
    )


@pytest.fixture(params=[cpu, reference])
def kernels(request):
    return request.param()


def test_matches_the_reference_on_random_requests():
    logits, rng = random(8, SIZE) * torch.tensor([0.1, 1, 2, 3, 4, 5, 10, 30])[:, None], randomness.Random(0)
    ours, theirs = sampler(cpu(), logits), sampler(reference(), logits)
    for count in (1, 2, 5, 30, 256, 256):
        requests = [random_request(rng) for _ in range(count)]
        for output, expected in zip(ours(*requests), theirs(*requests), strict=True):
            assert output.token == expected.token
            assert [token for token, _ in output.top] == [token for token, _ in expected.top]
            assert numbers(output) == pytest.approx(numbers(expected), abs=1e-4)


def numbers(output):
    return [output.logprob, *output.targets, *(logprob for _, logprob in output.top)]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [8, 4, 2, 1, 1]),
        ({"temperature": 0.5}, [64, 16, 4, 1, 1]),
        ({"top_k": 2}, [8, 4]),
        ({"top_p": 0.8}, [8, 4, 2]),
        ({"top_k": 3, "top_p": 0.8}, [8, 4]),
        ({"min_p": 0.2}, [8, 4, 2]),
        ({"bias": LogitBias.of({4: math.log(8)}), "mask": mask_of([1, 4], 5)}, [0, 4, 0, 0, 8]),
    ],
)
def test_samples_follow_the_distribution(settings, weights):
    sample = sampler(cpu(), torch.tensor([[8.0, 4, 2, 1, 1]]).log())
    keys = np.arange(4000).reshape(-1, 250).tolist()
    counts = Counter(
        output.token
        for some in keys
        for output in sample(*(LogitsRequest(TokenSamplingParams(key, **settings)) for key in some))
    )
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    for token, weight in enumerate(weights):
        assert counts[token] / 4000 == pytest.approx(weight / sum(weights), abs=0.03)


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 5e-324}, {"temperature": 1e-6}, {"top_p": 5e-324}, {"min_p": 1}],
)
def test_extreme_settings_are_greedy(kernels, settings):
    logits = random(8, SIZE)
    outputs = sampler(kernels, logits)(
        *(LogitsRequest(TokenSamplingParams(key, **settings)) for key in range(8))
    )
    assert [output.token for output in outputs] == logits.argmax(1).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e300, "top_p": 0.9, "min_p": 0.1},
        {"temperature": math.inf, "top_k": 50},
        {"bias": LogitBias.of({5: -math.inf, 1002: -math.inf, 6: math.inf})},
        {"repetition_penalty": 1e300, "repeated": [5, 1002]},
        {"repetition_penalty": 1e-300, "repeated": [5, 6, 1002]},
    ],
)
def test_a_masked_token_or_padding_is_never_sampled(kernels, settings):
    mask = mask_of([5, 1002, 1003, 1020])
    outputs = sampler(kernels, random(8, SIZE) - 9)(
        *(LogitsRequest(TokenSamplingParams(key, mask=mask, **settings)) for key in range(64))
    )
    assert {output.token for output in outputs} <= {5, 1002}


def test_nothing_is_sampled_from_an_empty_mask_or_from_nan(kernels):
    logits = random(1, SIZE)
    logits[0, 700] = torch.nan
    params = [
        TokenSamplingParams(1),
        TokenSamplingParams(1, temperature=0),
        TokenSamplingParams(1, mask=mask_of([])),
        TokenSamplingParams(1, mask=mask_of([701])),
    ]
    assert [output.token for output in sampler(kernels, logits)(*map(LogitsRequest, params))] == [
        -1,
        -1,
        -1,
        701,
    ]


def test_similar_logits_and_one_key_usually_sample_the_same_token():
    logits = random(1, SIZE) * 2
    sample = sampler(cpu(), torch.cat([logits, logits + random(1, SIZE, seed=1) / 10]))
    tokens = [
        output.token
        for output in sample(*(LogitsRequest(TokenSamplingParams(row // 2)) for row in range(256)))
    ]
    assert len(set(tokens)) > 30
    assert sum(first == second for first, second in zip(tokens[::2], tokens[1::2], strict=True)) > 110
