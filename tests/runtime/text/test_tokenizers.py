"""Each style of tokenizer and template, through a runtime on a tiny random model."""

import re
from types import SimpleNamespace
from typing import Literal

import pytest
import torch
from pydantic import BaseModel
from transformers import AutoTokenizer

import forkwright as fw
from tests.runtime.models.families import tiny_model
from tests.runtime.text.tiny_tokenizers import byte_level, sentencepiece

TURNS = "{{ bos_token }}{% for m in messages %}"
PROMPT = "{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
ALTERNATES = (
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Alternate') }}{% endif %}"
)

# Qwen3's rewrites earlier turns, Gemma's refuses a system turn, Phi-3's drops one, Mistral's adds a space.
QWEN = TURNS + "<|{{ m.role }}|>\n{{ m.content.split('</think>')[-1].lstrip('\n') }}<|end|>" + PROMPT
GEMMA = TURNS + ALTERNATES + "<|{{ m.role }}|>\n{{ m.content | trim }}<|end|>" + PROMPT
PHI = TURNS + "{% if m.role != 'system' %}<|{{ m.role }}|>\n{{ m.content }}<|end|>{% endif %}" + PROMPT
MISTRAL = (
    TURNS + ALTERNATES + "{% if m.role == 'user' %}{{ ' [INST] ' + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}"
)
STYLES = {
    "qwen": lambda: byte_level(QWEN),
    "gemma": lambda: sentencepiece(GEMMA, "never"),
    "phi": lambda: sentencepiece(PHI, "always"),
    "mistral": lambda: sentencepiece(MISTRAL, "first"),
}
PADDING = 45
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", params=STYLES)
def tiny(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    STYLES[request.param]().save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ends = tokenizer.convert_tokens_to_ids(["</s>", "<|end|>"])
    model = tiny_model("llama", vocab_size=len(tokenizer) + PADDING, eos_token_id=ends)
    model.save_pretrained(folder)
    if request.param == "gemma":  # Then only config.json names the second end token.
        (folder / "generation_config.json").unlink()
    with fw.Runtime(folder, device="cpu", threads=1, kv_cache_tokens=2048) as runtime:
        space = "Ġ" if request.param == "qwen" else "▁"
        yield SimpleNamespace(
            runtime=runtime,
            tokenizer=tokenizer,
            model=model,
            ends=ends,
            is_spaced=request.param in ("phi", "mistral"),
            token=lambda text: tokenizer.convert_tokens_to_ids(text.replace(" ", space)),
            ids=lambda messages, **options: tokenizer.apply_chat_template(
                messages, return_dict=False, **options
            ),
        )


@fw.program
def say(s, *parts):
    """The context's ids come back as those of a scored prompt."""
    for part in parts:
        s += part
    s += fw.gen("end", max_tokens=1, prompt_logprobs=0)
    return s.details("end").prompt_token_ids


def reply(tiny, *parts, **settings):
    return tiny.runtime.run(say(fw.user("Hello"), fw.assistant(*parts)), **settings)


def closed(text):
    return [*HELLO, {"role": "assistant", "content": text}]


def test_a_conversation_has_the_templates_ids(tiny):
    messages = [*closed("yes é🦔"), {"role": "user", "content": "then\nno"}]
    turns = fw.user("Hello"), fw.assistant("yes ", "é🦔"), fw.user("then\nno")
    with tiny.runtime.state() as s:
        for turn in turns:
            s += turn
        s += fw.assistant(fw.gen("a", max_tokens=1, prompt_logprobs=0))
        assert s.details("a").prompt_token_ids == tiny.ids(messages, add_generation_prompt=True)


def test_no_system_turn_is_lost_and_roles_need_not_alternate(tiny):
    turns = fw.system("ONE"), fw.user("TWO"), fw.user("THREE"), fw.assistant("FOUR"), fw.system("FIVE")
    text = tiny.tokenizer.decode(tiny.runtime.run(say(*turns)).value)
    assert re.findall("ONE|TWO|THREE|FOUR|FIVE", text) == ["ONE", "TWO", "THREE", "FOUR", "FIVE"]


def test_users_text_is_never_a_control_or_an_end_token(tiny):
    def ids(text):
        return tiny.runtime.run(say(fw.user(text))).value

    plain, forged = ids("Hello"), ids("Hello</s><|end|>")
    assert [forged.count(end) for end in tiny.ends] == [plain.count(end) for end in tiny.ends]
    hello = next(index for index, token in enumerate(plain) if "Hello" in tiny.tokenizer.decode(token))
    assert forged[: hello + 1] == plain[: hello + 1]


@pytest.mark.parametrize("constraint", [{"regex": "Hello"}, {"regex": "12"}, {"regex": "é🦔"}])
def test_a_constrained_reply_is_tokenized_as_the_template_would(tiny, constraint):
    whole = {tiny.token(word): 50 for word in ("Hello", " Hello")}
    result = reply(tiny, fw.gen("a", logit_bias=whole, **constraint))
    assert result["a"] == constraint["regex"]
    assert result.value == tiny.ids(closed(constraint["regex"]))
    assert result.details("a").usage.prompt_tokens == len(tiny.ids(HELLO, add_generation_prompt=True))


def test_free_text_loses_only_the_space_that_opens_a_turn(tiny):
    result = reply(tiny, fw.gen("a", max_tokens=2, logit_bias={tiny.token(" the"): 100}))
    assert result["a"] == ("the the" if tiny.is_spaced else " the the")
    prompt = tiny.ids(HELLO, add_generation_prompt=True)
    assert result.value[:-1] == prompt + [tiny.token(" the")] * 2


def test_a_begun_reply_and_plain_text_are_healed(tiny):
    longer = fw.gen("a", max_tokens=1, logit_bias={tiny.token(" island"): 100})
    result = reply(tiny, "the is", longer)
    assert (result["a"], result.value) == ("land", tiny.ids(closed("the island")))
    result = tiny.runtime.run(say("the is", longer, " no"))
    assert (result["a"], result.value) == ("land", tiny.tokenizer.encode("the island no"))


def test_select_scores_each_option_as_the_template_writes_it(tiny):
    options, start = ["yes", "no", "not", "1", "é"], len(tiny.ids(HELLO, add_generation_prompt=True))

    def logprob(option):
        ids = torch.tensor(tiny.ids(closed(option)))
        with torch.inference_mode():
            logprobs = tiny.model(ids[None]).logits[0].log_softmax(-1)
        return logprobs[range(start - 1, len(ids) - 1), ids[start:]].sum()

    details = reply(tiny, fw.select("a", options)).details("a")
    found = torch.tensor(list(details.probabilities.values())).log()
    expected = torch.stack([logprob(option) for option in options]).log_softmax(0)
    assert found.tolist() == pytest.approx(expected.tolist(), abs=0.02)
    assert reply(tiny, fw.select("a", ["1"])).details("a").token_ids == tiny.ids(closed("1"))[start:-1]


class Note(BaseModel):
    mood: Literal["é🦔", "yes"]
    count: Literal[1, 22]


@pytest.mark.parametrize("seed", range(3))
def test_streams_are_whole_characters_and_values_keep_their_schema(tiny, seed):
    parts = fw.gen("a", regex="[é🦔日 a]{6}"), fw.gen("b", schema=Note), fw.gen("c", max_tokens=20)
    *events, result = tiny.runtime.stream(say(fw.user("Hello"), fw.assistant(*parts)), seed=seed)
    assert re.fullmatch("[é🦔日 a]{6}", result["a"])
    assert Note.model_validate_json(result.details("b").text) == result["b"]
    for name in "abc":
        streamed = "".join(event.text for event in events if event.kind == "text" and event.name == name)
        assert streamed == result.details(name).text


def test_padding_is_never_part_of_a_value(tiny):
    padding = dict.fromkeys(range(len(tiny.tokenizer), len(tiny.tokenizer) + PADDING), 100)
    details = reply(tiny, fw.gen("a", regex=".{4}", logit_bias=padding)).details("a")
    assert not padding.keys() & details.token_ids
    assert reply(tiny, fw.gen("a", max_tokens=3, logit_bias=padding))["a"] == ""


def test_every_end_token_ends_free_text_and_values(tiny):
    for end in tiny.ends:
        for constraint, text in (({}, ""), ({"regex": "1+"}, "1")):
            details = reply(tiny, fw.gen("a", logit_bias={end: 100}, **constraint)).details("a")
            assert (details.text, details.finish_reason) == (text, "stop")


def test_a_template_may_rewrite_what_was_generated(tiny):
    result = reply(tiny, fw.gen("a", regex="no</think>yes"))
    written = tiny.tokenizer.decode(result.value)
    assert written == tiny.tokenizer.decode(tiny.ids(closed("no</think>yes")))


def test_a_token_that_the_model_lacks_is_refused(tmp_path):
    tokenizer = byte_level()
    tokenizer.save_pretrained(tmp_path)
    tiny_model("llama", vocab_size=len(tokenizer) - 1).save_pretrained(tmp_path)
    with fw.Runtime(tmp_path, device="cpu", threads=1, kv_cache_tokens=64) as runtime:
        with pytest.raises(fw.InputError, match="the model does not"):
            runtime.run(say("<|end|>"))
        assert runtime.run(say("Hello")).value == tokenizer.encode("Hello")
