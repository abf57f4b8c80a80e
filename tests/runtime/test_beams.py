import json

import pytest
import torch

import forkwright as fw


@fw.program
def search(s, prompt, **arguments):
    s += prompt + fw.gen("text", **arguments)
    return s.details("text")


@pytest.mark.parametrize(
    ("question", "width", "length_penalty"),
    [("Name the primary colours.", 4, 1.0), ("Say only yes.", 3, 0.5)],
)
def test_beams_match_transformers(runtime, oracle_model, tokenizer, question, width, length_penalty):
    call = search(fw.user(question), beam_width=width, length_penalty=length_penalty, max_tokens=8)
    result = runtime.run(call, cache_salt=question)
    messages = [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = oracle_model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids)),
        num_beams=width,
        num_return_sequences=width,
        length_penalty=length_penalty,
        max_new_tokens=8,
        return_dict_in_generate=True,
        output_scores=True,
    )
    texts = tokenizer.batch_decode(expected.sequences[:, len(ids) :], skip_special_tokens=True)
    assert [beam.text for beam in result.value.beams] == texts
    assert [beam.score for beam in result.value.beams] == pytest.approx(
        expected.sequences_scores.tolist(), abs=0.03
    )
    assert result.usage.computed_tokens <= len(ids) + 7 * width
    assert result.usage == result.value.usage


def test_every_beam_under_a_grammar_is_valid(runtime):
    schema = {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 2}
    details = runtime.run(search("Numbers:\n", schema=schema, beam_width=3)).value
    values = [json.loads(beam.text) for beam in details.beams]
    assert len(values) >= 2
    assert all(len(set(value)) == len(value) >= 2 for value in values)


def test_beams_that_are_all_cut_off_are_an_error(runtime):
    with pytest.raises(fw.ConstraintError, match="max_tokens=2"):
        runtime.run(search("Digits:\n", regex="[0-9]{9}", beam_width=2, max_tokens=2))


def test_what_beam_search_cannot_honour_is_refused(runtime):
    with pytest.raises(fw.InputError, match="takes no stop"):
        runtime.run(search("Hello", beam_width=2, stop="."))
