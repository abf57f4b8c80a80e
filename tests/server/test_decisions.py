"""`/v1/decisions`, through the `openai` package."""

import openai
import pytest
from openai.types import Decision

from tests.server.support import KEY, metric

NOTE = "My parcel is three weeks late."


def choice(*values, **fields):
    return {
        "type": "choice",
        "instructions": "What is this about?",
        "choices": [{"value": v} for v in values],
    } | fields


@pytest.fixture
def decide(sdk, model_name):
    def decide(given, *questions, **body):
        reply = sdk.decisions.with_raw_response.create(
            model=model_name, input=given, questions=questions, **body
        )
        return Decision.model_validate_json(reply.text)

    return decide


def test_labels_of_many_tokens_get_the_probabilities_that_transformers_gives(decide, tokenizer, oracle):
    labels = ["a late parcel", "a late parcel and a refund", "billing"]
    (answer,) = decide(NOTE, choice(*labels)).answers
    listing = "\n- ".join(["Answer with one of these:", *labels])
    messages = [{"role": "user", "content": f"{NOTE}\n\nWhat is this about?\n\n{listing}"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    chances = []
    for label in labels:
        ids = prompt + tokenizer.encode(f"{label}<|im_end|>")
        logprobs = oracle(ids)
        chances.append(sum(logprobs[at - 1, ids[at]] for at in range(len(prompt), len(ids))).exp().item())
    expected = [chance / sum(chances) for chance in chances]
    assert [each.probability for each in answer.probabilities] == pytest.approx(expected, rel=0.03)
    assert (answer.choice, answer.confidence) == (
        labels[expected.index(max(expected))],
        pytest.approx(max(expected), rel=0.03),
    )


def test_each_kind_of_question_is_answered_in_order(decide):
    levels = [{"label": "calm"}, {"label": "annoyed", "description": "Complains."}, {"label": "furious"}]
    given = [
        {"role": "user", "content": [{"type": "input_json", "data": {"note": NOTE}}]},
        {"type": "function_call", "call_id": "a", "name": "track", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "Lost."},
    ]
    late, typed, mood = decide(
        given,
        {"type": "predicate", "name": "late", "instructions": "The parcel is late."},
        choice(True, "true", ""),
        {
            "type": "score",
            "name": "mood",
            "instructions": [{"type": "input_text", "text": "Mood?"}],
            "levels": levels,
        },
    ).answers
    assert (late.name, typed.name, mood.name) == ("late", None, "mood")
    assert 0 < late.probability < 1
    assert [repr(each.value) for each in typed.probabilities] == ["True", "'true'", "''"]
    assert mood.score == pytest.approx(
        mood.probabilities[1].probability + 2 * mood.probabilities[2].probability
    )


def test_the_input_is_computed_once_and_questions_do_not_affect_each_other(decide, http, prose):
    questions = [{"type": "predicate", "instructions": f"{number} is named?"} for number in range(20)]
    before = metric(http, "computed_tokens_total")
    decision = decide(prose(400), *questions, extra_body={"cache_salt": "decisions"})
    assert 400 < metric(http, "computed_tokens_total") - before == decision.usage.input_tokens < 400 + 20 * 20
    again = decide(prose(400), questions[7], extra_body={"cache_salt": "decisions"})
    assert again.answers == [decision.answers[7]]
    assert again.usage.input_tokens_details.cached_tokens > 400


def test_four_hundred_questions_are_answered(thinker):
    with openai.OpenAI(base_url=f"{thinker.url}/v1", api_key=KEY) as client:
        questions = [choice("a", "b", name=str(number)) for number in range(400)]
        answers = client.decisions.create(model="puppet", input=NOTE, questions=questions).answers
    assert [answer.name for answer in answers] == [question["name"] for question in questions]


@pytest.mark.parametrize(
    ("questions", "complaint"),
    [
        ([], "questions"),
        ([choice("a", "b")] * 401, "length <= 400"),
        ([choice("a")], r"questions\[0\].choices"),
        ([choice("a", "b"), choice("a", "a")], r"questions\[1\].* is listed twice"),
        ([{"type": "essay", "instructions": ""}], "essay"),
    ],
)
def test_bad_questions_are_named(decide, questions, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        decide(NOTE, *questions)
