"""Speculative decoding changes how many steps an output takes, and nothing else."""

import json
import random

import pytest

import forkwright as fw
from tests.puppet import puppet_runtime

LIST = "Oslo, Lima, Perth, Osaka, Denver, Krakow, Nairobi, Lisbon, Tromso."
CITIES = {"type": "array", "items": {"type": "string", "maxLength": 12}, "uniqueItems": True, "maxItems": 4}


@fw.program
def copying(s):
    s += f"{LIST}\n{LIST}\n" + fw.gen("copy", max_tokens=30, temperature=0.5, stop="Tromso", top_logprobs=2)
    s += '\n["Oslo", "Oslo", "Lima"]\n' + fw.gen("list", schema=CITIES, temperature=0, presence_penalty=0.2)
    return [
        (one.text, one.token_ids, one.logprobs, one.top_logprobs) for one in map(s.details, ["copy", "list"])
    ]


def value_and_steps(runtime, call):
    before = runtime.stats().steps
    return runtime.run(call, seed=5).value, runtime.stats().steps - before


@pytest.fixture(scope="module")
def without_drafts(model_name):
    with fw.Runtime(model_name, device="cpu", draft=None) as plain:
        return value_and_steps(plain, copying())


def test_ngram_drafts_save_steps_where_the_output_copies_the_input(runtime, without_drafts):
    value, steps = value_and_steps(runtime, copying())
    assert value == without_drafts[0]
    assert steps < 0.7 * without_drafts[1]


@pytest.mark.slow
def test_a_draft_model_saves_steps(model_name, without_drafts, monkeypatch):
    monkeypatch.setattr(
        "forkwright.runtime.speculation.ngram.NgramProposer.extend", lambda proposer, drafts: None
    )
    with fw.Runtime(model_name, device="cpu", draft=model_name) as drafted:
        drafted._backend.context._speculator.proposers[-1]._cost = 0.05  # As if it were a smaller model.
        value, steps = value_and_steps(drafted, copying())
        assert drafted.stats().pages_in_use == 0
    assert value == without_drafts[0]
    assert steps < 0.5 * without_drafts[1]


def test_a_draft_model_must_share_the_vocabulary(model_name, tokenizer, tmp_path):
    from huggingface_hub import hf_hub_download

    with open(hf_hub_download(model_name, "config.json")) as file:
        (tmp_path / "config.json").write_text(json.dumps(json.load(file) | {"vocab_size": 49216}))
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(fw.InputError, match="another vocabulary"):
        fw.Runtime(model_name, draft=tmp_path)


def test_drafting_backs_off_while_drafts_are_rejected(tokenizer, tmp_path):
    words = random.Random(1).choices([f" {letter}" for letter in "abcdefghijklmnop"], k=300)

    @fw.program
    def babble(s):
        s += fw.user("Go.") + fw.assistant(fw.gen("text", max_tokens=300))

    with puppet_runtime(tokenizer, tmp_path, "assistant\n") as puppet:
        puppet.say("".join(words))
        usage = puppet.run(babble()).usage
    assert usage.generated_tokens == 300
    assert usage.computed_tokens < usage.prompt_tokens + 1.25 * 300
