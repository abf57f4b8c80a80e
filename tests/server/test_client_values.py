"""Values that real clients send, and that have one clear meaning."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkwright.protocol.sampling import Sampling
from forkwright.server.openai.conversation import chat_of
from forkwright.server.parsing import decode_body
from forkwright.server.service import Limits
from tests.server.support import CHAT, COMPLETIONS, HELLO, tool

PLAIN = {"prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}


def text_of(http, **body):
    reply = http.post(COMPLETIONS, json=PLAIN | body)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


@pytest.mark.parametrize(
    "body",
    [
        {"top_p": 0, "temperature": 5},
        {"stop": "", "logit_bias": {}, "top_k": 0, "n": None, "response_format": {}, "seed": 2**70},
        {"stop": ["", None, "\n\n"], "logit_bias": [], "top_k": 2**40, "repetition_penalty": 0, "seed": -1},
        {"max_tokens": 3.0, "n": 1.0, "top_k": 40.0, "seed": 7.0, "logprobs": 1.0, "temperature": "0"},
        {"max_tokens": None, "n_predict": 3, "n": 2, "best_of": 2, "function_call": "auto"},
        {"response_format": "text", "modalities": [], "allowed_token_ids": []},
        {"response_format": {"type": "text", "json_schema": {}}, "guided_grammar": "", "chat_template": ""},
    ],
    ids=str,
)
def test_a_harmless_value_leaves_the_answer_as_it_is(http, body):
    assert text_of(http, **body) == text_of(http)


@pytest.mark.parametrize("max_tokens", [-1, 2**53])
def test_max_tokens_may_mean_no_limit(http, max_tokens):
    body = {"prompt": "1, 2, 3,", "max_tokens": max_tokens, "stop": ", 10", "temperature": 0}
    assert text_of(http, **body) == " 4, 5, 6, 7, 8, 9"


@pytest.mark.parametrize("field", ["grammar", "ebnf", "guided_grammar"])
def test_other_engines_fields_for_gbnf(http, field):
    assert text_of(http, max_tokens=9, **{field: 'root ::= " Lyon"'}) == " Lyon"


@pytest.mark.parametrize(
    "body", [{"reasoning_effort": "default"}, {"reasoning_effort": "", "tool_choice": ""}], ids=str
)
def test_a_value_that_means_the_default_leaves_a_chat_as_it_is(http, body):
    plain = {"messages": HELLO, "max_tokens": 3, "temperature": 0}
    found, expected = (http.post(CHAT, json=each).json()["choices"] for each in (plain | body, plain))
    assert found == expected


FUNCTION = {"name": "read", "arguments": "{}"}
CALLING = {"role": "assistant", "tool_calls": [{"id": "7", "function": FUNCTION}]}
RESULT = {"role": "tool", "tool_call_id": "7", "content": '{"é": [1, null]}'}
THOUGHT = {"role": "assistant", "reasoning": "Hm.", "content": "Yes."}


def thinking(value):
    return {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": value, "signature": ""}, "Yes."],
    }


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (
            [{"role": "user", "content": ["a", {"type": "text", "text": "b"}]}],
            [{"role": "user", "content": "a\nb"}],
        ),
        ([thinking("Hm.")], [THOUGHT]),
        ([thinking([{"type": "text", "text": "Hm."}])], [THOUGHT]),
        ([CALLING, RESULT | {"content": {"é": [1, None]}}], [CALLING, RESULT]),
        (
            [CALLING, {"role": "function", "name": "read", "content": RESULT["content"]}],
            [CALLING, RESULT | {"name": "read"}],
        ),
        (
            [{"role": "assistant", "function_call": FUNCTION}, {"role": "function", "name": "read"}],
            [
                CALLING | {"tool_calls": [{"function": FUNCTION}]},
                {"role": "tool", "tool_call_id": "", "name": "read"},
            ],
        ),
    ],
)
def test_other_spellings_of_a_message(http, sent, meant):
    assert chat_of({"messages": sent}).edits() == chat_of({"messages": meant}).edits()
    assert http.post("/tokenize", json={"messages": [*HELLO, *sent]}).status_code == 200


@pytest.mark.parametrize("content", [{"text": "Hi"}, thinking("Hm.")["content"]])
def test_a_user_has_no_object_or_thinking_as_content(http, content):
    error = http.post(CHAT, json={"messages": [{"role": "user", "content": content}]}).json()["error"]
    assert (error["param"], "only a" in error["message"]) == ("messages[0]", True)


def test_a_seed_of_minus_one_is_random(http):
    assert text_of(http, seed=-1, temperature=50) != text_of(http, seed=-1, temperature=50)


def test_a_call_can_override_the_runs_greedy_top_p_and_stop():
    merged = Sampling.of({"top_p": 0.9, "stop": ""}).over(Sampling.of({"top_p": 0, "stop": "."}))
    assert merged == Sampling(top_p=0.9, stop=())


def test_half_an_emoji_is_a_replacement_character_wherever_it_stands(http):
    def tokens(half):
        call = {"id": "1", "function": {"name": "read", "arguments": f'{{"path": "{half}"}}'}}
        messages = [
            *HELLO,
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": f"Tea 🍵{half}"},
        ]
        body = {"messages": messages, "tools": [tool("read", {"description": half})]}
        return http.post("/tokenize", content=json.dumps(body)).json()["tokens"]

    assert tokens("\ud83c") == tokens("\udf75") == tokens("\ufffd")


@given(
    st.lists(st.sampled_from(["\ud83c", "\udf75", "\udbff", "\ud7ff", "\\", "ud83c", '"[', "é"])),
    st.booleans(),
)
def test_only_lone_surrogates_are_replaced(parts, is_upper):
    text = "".join(parts)
    body = json.dumps([text, text])
    body = body.replace("\\udf75", "\\uDF75") if is_upper else body
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert decode_body(body.encode(), list[str], Limits(max_nesting=1)) == [expected, expected]


def test_a_byte_order_mark_is_skipped(http):
    assert http.post("/tokenize", content='{"prompt": "Hi"}'.encode("utf-8-sig")).json()["count"] == 1
