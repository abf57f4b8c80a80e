import math
from random import Random

import pytest
import torch

from forkwright.kernels.reference_sampling import answer_question
from forkwright.kernels.triton.outputs import DeviceOutputs, fetch
from forkwright.protocol.step import LogitsRequest, TokenSamplingParams
from tests.kernels.support import random
from tests.kernels.test_sampling import SIZE, any_question, mask_of, numbers
from tests.kernels.triton.support import DEVICE, ON_GPU


def check(logits, questions):
    """In two parts, as a step with many logit rows is."""
    halves = slice(0, 1), slice(1, None)
    answers = fetch([DeviceOutputs(logits[half].to(DEVICE), questions[half]) for half in halves])
    for row, question, answer in zip(logits.float().numpy(), questions, answers, strict=True):
        expected = answer_question(row, question)
        assert answer.token == expected.token
        assert [token for token, _ in answer.top] == [token for token, _ in expected.top]
        assert numbers(answer) == pytest.approx(numbers(expected), abs=1e-4)
    return [answer.token for answer in answers]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_random_questions_get_the_references_answers(dtype):
    count, rng = 512 if ON_GPU else 32, Random(0)
    logits = random(count, SIZE) * torch.tensor([0.1, 1, 3, 10] * (count // 4))[:, None]
    check(logits.to(dtype), [any_question(rng) for _ in range(count)])


def test_a_vocabulary_of_several_blocks():
    size = 128256 if ON_GPU else 3000
    logits = random(6, size)
    logits[0, [1500, 2500]] = 9
    draws = [
        TokenSamplingParams(0, temperature=0),
        TokenSamplingParams(1),
        TokenSamplingParams(-2, top_p=0.5),
        TokenSamplingParams(3, top_k=40),
        TokenSamplingParams(2**64 - 1),
    ]
    tokens = check(
        logits,
        [*map(LogitsRequest, draws), LogitsRequest(TokenSamplingParams(4, mask=mask_of([size - 1], size)))],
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
        {"bias": {5: -math.inf, 6: math.inf}},
        {"repetition_penalty": 1e300, "repeated": [5, 1002]},
        {"repetition_penalty": 1e-300, "repeated": [5, 6]},
    ]
    questions = [
        LogitsRequest(TokenSamplingParams(key, mask=mask, **some)) for key, some in enumerate(settings)
    ]
    assert set(check(random(8, SIZE) - 9, questions)) <= {5, 1002}


@pytest.mark.parametrize("flaw", [math.nan, math.inf, -math.inf])
def test_nothing_is_drawn_from_an_empty_mask_or_from_what_is_not_a_number(flaw):
    logits = random(5, SIZE)
    logits[:, 700] = flaw
    draws = [
        TokenSamplingParams(1),
        TokenSamplingParams(1, temperature=0),
        TokenSamplingParams(1, top_k=3),
        TokenSamplingParams(1, mask=mask_of([])),
        TokenSamplingParams(1, mask=mask_of([701])),
    ]
    assert check(logits, [*map(LogitsRequest, draws)]) == [-1, -1, -1, -1, 701]
