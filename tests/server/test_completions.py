from functools import partial

import pytest

from tests.server.support import COMPLETIONS, HELLO, LETTER_A, chunks, favour

# The SDK marks this whole API as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = "The capital of France is"


@pytest.fixture
def complete(sdk, model_name):
    return partial(sdk.completions.create, model=model_name, temperature=0, max_tokens=4)


def test_the_model_is_listed_under_its_name(sdk, model_name):
    [card] = sdk.models.list()
    assert card == sdk.models.retrieve(model_name)
    assert (card.id, card.max_model_len) == (model_name, 8192)


def test_text_ids_and_lists_of_either_agree(complete, tokenizer):
    prompts = [PROMPT, "One, two,"]
    alone = [complete(prompt=prompt).choices[0].text for prompt in prompts]
    assert " Paris" in alone[0]
    assert complete(prompt=tokenizer.encode(PROMPT)).choices[0].text == alone[0]
    for listed in (prompts, tokenizer(prompts).input_ids):
        reply = complete(prompt=listed, n=2, logprobs=0 if listed is prompts else None)
        assert [(each.index, each.text) for each in reply.choices] == [(i, alone[i // 2]) for i in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (9, 16)


def test_echo_scores_a_prompt_as_transformers_does_even_when_cached(complete, tokenizer, oracle):
    prompt = "<|im_start|>A café 🦔 by the river"
    ids = tokenizer.encode(prompt)
    expected = [row[token].item() for row, token in zip(oracle(ids), ids[1:], strict=False)]
    for _ in range(2):
        [choice] = complete(prompt=prompt, echo=True, logprobs=2, max_tokens=0).choices
        assert (choice.text, choice.finish_reason) == (prompt, "length")
        assert (choice.logprobs.token_logprobs[0], choice.logprobs.top_logprobs[0]) == (None, None)
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.1)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or prompt.startswith(token, offset)


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("logprobs", [None, 0, 2])
def test_a_stream_adds_up_to_the_whole(complete, echo, logprobs):
    ask = partial(complete, prompt="The kettle is ", echo=echo, logprobs=logprobs)
    [whole] = ask().choices
    *pieces, last = ask(stream=True, stream_options={"include_usage": True})
    choices = [piece.choices[0] for piece in pieces]
    assert "".join(choice.text for choice in choices) == whole.text
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 4)


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("logprobs", [0, 2])
def test_a_streams_logprobs_add_up_to_the_whole(complete, echo, logprobs):
    ask = partial(complete, prompt="The kettle is ", echo=echo, logprobs=logprobs)
    [whole] = ask().choices
    choices = [piece.choices[0] for piece in ask(stream=True)]
    assert "".join(whole.logprobs.tokens) == whole.text
    for name, column in whole.logprobs:
        assert [cell for choice in choices for cell in getattr(choice.logprobs, name)] == column


def test_a_stop_string_that_spans_tokens_is_never_streamed(complete):
    pieces = list(complete(prompt="Letters:\n", logit_bias=favour(LETTER_A), stop="aaa", stream=True))
    assert "a" not in "".join(piece.choices[0].text for piece in pieces)
    assert pieces[-1].choices[0].finish_reason == "stop"


def test_vllms_extras_decide_when_output_ends(complete, tokenizer):
    [paris] = tokenizer.encode(" Paris")
    stopped = complete(prompt=PROMPT, extra_body={"stop_token_ids": [paris], "top_k": 1}).choices[0]
    assert (stopped.text, stopped.finish_reason) == ("", "stop")
    eager = partial(complete, prompt=tokenizer.encode(PROMPT), logit_bias=favour(2))
    assert eager().usage.completion_tokens == 1
    assert eager(extra_body={"min_tokens": 2}).usage.completion_tokens == 3
    assert eager(extra_body={"ignore_eos": True}, max_tokens=None).usage.completion_tokens == 16


def test_only_the_same_salt_hits_the_cache(complete, prose):
    def cached(salt):
        usage = complete(prompt=prose(40), max_tokens=1, n=2, extra_body={"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens

    assert (cached("first"), cached("second")) == (0, 0)
    assert cached("first") >= 38


def test_tokenize_agrees_with_transformers_and_detokenize_undoes_it(http, tokenizer):
    text = "<|im_start|>Héllo 🦔"
    reply = http.post("/tokenize", json={"prompt": text}).json()
    assert (reply["tokens"], reply["count"]) == (tokenizer.encode(text), len(tokenizer.encode(text)))
    assert http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": text}
    for opens in (True, False):
        reply = http.post("/tokenize", json={"messages": HELLO, "add_generation_prompt": opens}).json()
        assert (
            reply["tokens"] == tokenizer.apply_chat_template(HELLO, add_generation_prompt=opens)["input_ids"]
        )


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_its_own_prompts_echo_in_a_long_response(http, tokenizer, prose, stream):
    prompts = [tokenizer.encode(prose(260)), tokenizer.encode("Tea 🍵")]
    body = {"prompt": prompts, "n": 2, "echo": True, "logprobs": 1, "max_tokens": 2, "ignore_eos": True}
    reply = http.post(COMPLETIONS, json=body | {"stream": stream})
    choices = [each for part in (chunks(reply) if stream else [reply.json()]) for each in part["choices"]]
    assert sorted(choice["index"] for choice in choices) == [0, 1, 2, 3]
    for choice in choices:
        ids = prompts[choice["index"] // 2]
        assert choice["text"].startswith(echo := tokenizer.decode(ids))
        assert {len(column) for column in choice["logprobs"].values()} == {len(ids) + 2}
        assert choice["logprobs"]["text_offset"][len(ids)] == len(echo)
