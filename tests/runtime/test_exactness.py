"""The model's numbers, against transformers and against themselves."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

import forkwright as fw


@fw.program
def continuation(s, prompt, **arguments):
    s += prompt + fw.gen("text", ignore_eos=True, **arguments)
    return s.details("text")


@fw.program
def branching(s, prompt):
    s += fw.user(prompt)
    forks = s.fork(3)
    forks[0] += fw.assistant("It is", fw.gen("x", max_tokens=36, ignore_eos=True))
    forks[1] += fw.assistant(fw.gen("x", max_tokens=36, ignore_eos=True, top_p=0.9, frequency_penalty=1))
    forks[2] += fw.assistant(fw.gen("x", schema=tuple[bool, bool, int], max_tokens=40))
    return [(details.token_ids, details.logprobs) for details in (branch.details("x") for branch in forks)]


@pytest.mark.parametrize("length", [20, 2000])
def test_logprobs_match_transformers(runtime, oracle, tokenizer, prose, length):
    details = runtime.run(continuation(prose(length), max_tokens=8, prompt_logprobs=0), seed=1).value
    assert details.prompt_token_ids == tokenizer.encode(prose(length))
    ids = details.prompt_token_ids + details.token_ids
    expected = oracle(ids)[range(len(ids) - 1), ids[1:]].tolist()
    assert details.prompt_logprobs[1:] + details.logprobs == pytest.approx(expected, abs=0.015)


def test_forced_tokens_have_logprobs_from_before_the_mask(runtime, oracle):
    schema = {"const": {"favourite_colour": "a deep shade of blue"}}
    result = runtime.run(continuation("JSON:\n", schema=schema, prompt_logprobs=0, top_logprobs=2))
    details, ids = result.value, result.value.prompt_token_ids + result.value.token_ids
    rows = oracle(ids)[len(details.prompt_token_ids) - 1 : -1]
    assert result.usage.forced_tokens > 5
    assert details.logprobs == pytest.approx(rows[range(len(rows)), details.token_ids].tolist(), abs=0.03)
    assert [top[0][0] for top in details.top_logprobs] == rows.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("in_turn", "prompt", "ending"),
    [(True, "Topic: ", "<|im_end|>"), (False, "My bank", "\n"), (False, "My ", "\n")],
)
def test_select_equals_brute_force(runtime, oracle, tokenizer, in_turn, prompt, ending):
    options = ["card", "card lost", "card lost abroad", "cash", "ing app"]
    with runtime.state() as s:
        s += fw.user("I lost my card.") if in_turn else ""
        choice = prompt + fw.select("topic", options)
        s += fw.assistant(choice) if in_turn else choice
        details, context = s.details("topic"), s.text()
    before = context[: context.rindex(prompt) + len(prompt)]
    first = len(tokenizer.encode(before.rstrip(" ")))
    masses = {}
    for option in options:
        ids = tokenizer.encode(before + option + ending)
        first = min(first, len(ids) - 2)
        masses[option] = math.exp(oracle(ids)[range(len(ids) - 1), ids[1:]].sum())
    total = sum(masses.values())
    assert details.probabilities == pytest.approx(
        {option: mass / total for option, mass in masses.items()}, abs=0.01
    )
    assert details.text == max(masses, key=masses.get)
    assert 0 < details.total_probability < 1


def test_total_probability_is_the_options_raw_mass(runtime, oracle, tokenizer):
    with runtime.state() as s:
        s += "The capital of France is" + fw.select("city", [" Paris", " Lyon"], terminator="")
        row = oracle(tokenizer.encode("The capital of France is"))[-1].exp()
        expected = row[tokenizer.encode(" Paris Lyon")].sum().item()
        assert s.details("city").total_probability == pytest.approx(expected, abs=0.01)


@pytest.fixture(scope="module")
def alone(shared_runtime, prose):
    return shared_runtime.run(branching(prose(60)), seed=7, cache_salt="alone").value


def test_same_answer_from_a_warm_cache(runtime, prose, alone):
    result = runtime.run(branching(prose(60)), seed=7, cache_salt="alone")
    assert result.value == alone
    assert result.usage.cached_tokens >= result.usage.prompt_tokens - 4


def test_same_answer_in_a_batch_of_32(runtime, prose, alone):
    calls = [continuation(prose(5 + index, start=index), max_tokens=20) for index in range(31)]
    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(lambda call: runtime.run(call, seed=7), [*calls, branching(prose(60))]))
    assert results[-1].value == alone


@pytest.mark.parametrize(
    "options",
    [{"step_tokens": 1}, {"step_tokens": 23, "prefix_cache": False}, {"kv_cache_tokens": 144}],
    ids=str,
)
def test_same_answer_with_any_chunk_size_and_under_preemption(model_name, prose, alone, options):
    with fw.Runtime(model_name, device="cpu", **options) as other:
        assert other.run(branching(prose(60)), seed=7).value == alone
        assert other.stats().pages_in_use == 0
        assert bool(other.stats().preemptions) == ("kv_cache_tokens" in options)
