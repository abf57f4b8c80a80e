"""Sampling arguments, stops, healing and budgets, on the real model. `logit_bias` makes it misbehave."""

import json
import re

import pytest

import forkwright as fw
from forkwright.protocol.sampling import Sampling
from forkwright.runtime.decoding.sampler import Sampler

END, LETTER_A, ZERO = 2, 81, 32
COUNTING = "one, two, three, four,"


@pytest.fixture
def generate(runtime):
    def run(prompt, **arguments):
        with runtime.state(temperature=0, max_tokens=8) as s:
            s += prompt + fw.gen("out", **arguments)
            return s.details("out")

    return run


def test_greedy_text_is_transformers_own(generate, oracle, tokenizer):
    details = generate(COUNTING)
    ids = tokenizer.encode(COUNTING) + details.token_ids
    assert oracle(ids)[-9:-1].argmax(-1).tolist() == details.token_ids
    assert (details.text, details.finish_reason) == (tokenizer.decode(details.token_ids), "length")


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-6}], ids=str
)
def test_the_narrowest_filters_are_greedy(generate, narrow):
    assert generate(COUNTING, **{"temperature": 2, **narrow}).text == generate(COUNTING).text


def test_seeds_decide_the_sample(generate):
    first, again, other = (generate("A story:\n", temperature=1, seed=seed).text for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("penalty", [{"frequency_penalty": 2}, {"repetition_penalty": 50}], ids=str)
def test_penalties_cut_repetition(generate, penalty):
    plain, penalised = (
        generate("Go\n", logit_bias={LETTER_A: 12}, **more).token_ids for more in ({}, penalty)
    )
    assert len(set(penalised)) / len(penalised) > len(set(plain)) / len(plain)


def test_presence_counts_once_and_frequency_each_time_in_the_output_only():
    sampler = Sampler(Sampling(presence_penalty=0.5, frequency_penalty=1, logit_bias={8: 4, 9: 1}), ())
    bias = sampler.params([6, 7, 7, 8], output_start=1, mask=None).bias
    assert sorted(zip(bias.tokens, bias.values, strict=True)) == [(7, -2.5), (8, 2.5), (9, 1)]


def test_a_stop_string_may_span_tokens_and_cut_one(runtime):
    with runtime.state(temperature=0) as s:
        s += COUNTING + fw.gen("out", stop="ix, se", max_tokens=12) + "!"
        assert (s["out"], s.details("out").finish_reason) == (" five, s", "stop")
        assert s.text() == COUNTING + " five, s!"


def test_stop_tokens_and_keeping_the_stop(generate, tokenizer):
    assert generate(COUNTING, stop_token_ids=tokenizer.encode(",")).text == " five"
    assert generate(COUNTING, stop=[","], include_stop_str_in_output=True).text == " five,"


def test_the_end_token_min_tokens_and_ignore_eos(generate):
    def length(**arguments):
        return len(generate(fw.user("Hello"), logit_bias={END: 100}, **arguments).token_ids)

    assert (length(), length(min_tokens=3), length(ignore_eos=True)) == (0, 3, 8)


def test_min_tokens_holds_off_stop_strings(generate):
    assert generate(COUNTING, stop=",", min_tokens=2).text == " five, six"


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        ("The capital of Fra", "nce"),
        ("See http:", "//"),
        ("The capital of France is ", "Paris"),
        ("It is", " "),
    ],
)
def test_healing_finishes_the_last_token(runtime, tokenizer, prompt, start):
    with runtime.state(temperature=0) as s:
        s += prompt + fw.gen("out", max_tokens=2) + fw.gen("next", max_tokens=0, prompt_logprobs=0)
        assert s["out"].startswith(start)
        assert s.details("next").prompt_token_ids == tokenizer.encode(prompt + s["out"])


def test_healing_under_a_constraint(generate):
    assert generate("The capital of France is ", regex="Paris|Lyon").text == "Paris"


def test_the_grammar_wins_over_stops_and_min_tokens(generate):
    fighting = {"stop": ",", "stop_token_ids": [0], "logit_bias": {0: 100, END: 100}, "min_tokens": 30}
    assert (
        len(json.loads(generate("Two flags:\n", schema=tuple[bool, bool], max_tokens=40, **fighting).text))
        == 2
    )


def test_a_cut_value_is_an_error_with_its_text(generate):
    with pytest.raises(fw.ConstraintError, match="max_tokens=8") as caught:
        generate("A word:\n", schema=str, logit_bias={LETTER_A: 100})
    assert re.fullmatch('".*aaaa', caught.value.text)


def test_a_value_can_be_steered_to_an_end(generate):
    details = generate(
        "Words:\n", schema=tuple[str, str], logit_bias={LETTER_A: 100}, max_tokens=10, on_budget="close"
    )
    assert isinstance(json.loads(details.text), list)
    assert (details.steered, details.finish_reason) == (True, "length")
    assert len(details.token_ids) <= 10


def test_a_value_that_fails_a_check_is_rewound_and_never_streamed(runtime, oracle):
    @fw.program
    def zeros(s):
        schema = {
            "type": "array",
            "items": {"type": "integer"},
            "minItems": 3,
            "maxItems": 3,
            "uniqueItems": True,
        }
        s += "Zeros:\n" + fw.gen("out", schema=schema, logit_bias={ZERO: 100}, prompt_logprobs=0)
        return s.details("out")

    *events, result = runtime.stream(zeros(), temperature=0)
    details = result.value
    assert len(set(result["out"])) == 3
    assert "".join(event.text for event in events) == details.text
    ids = details.prompt_token_ids + details.token_ids
    expected = oracle(ids)[range(len(ids) - 1), ids[1:]].tolist()
    assert details.prompt_logprobs[1:] + details.logprobs == pytest.approx(expected, abs=0.03)


def test_dictated_text_takes_no_steps_of_its_own(runtime, generate):
    before = runtime.stats().steps
    details = generate(
        "Go:\n", regex="The answer to the question is (yes|no), and that is all", max_tokens=40
    )
    assert runtime.stats().steps - before <= 3 < details.usage.forced_tokens


def test_a_bias_decides_the_first_token_too(generate):
    assert generate("The URL is http:", logit_bias={LETTER_A: 100}, max_tokens=2).text == "aa"


def test_options_that_merge_with_the_first_token_are_still_scored(runtime, tokenizer, oracle):
    with runtime.state() as s:
        s += "Y" + fw.select("rest", ["es", "ou"], terminator="")
        probabilities = s.details("rest").probabilities
    first, *options = (tokenizer.encode(text)[0] for text in ("Y", "es", "ou"))
    expected = oracle([first])[0, options].softmax(-1).tolist()
    assert list(probabilities.values()) == pytest.approx(expected, abs=0.01)
