import pytest

from tests.server.support import CHAT, COMPLETIONS, HELLO, formatted, tool

USUAL = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hello"}, "/detokenize": {}, "/tokenize": {}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": HELLO * 5000}, "4096"),
        (CHAT, {"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [PICTURE]}]}, "An image must be JPEG"),
        (CHAT, {"n": 0}, "n is not valid"),
        (CHAT, {"n": 10**12}, "limit is 128"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"max_tokens": -2}, "max_tokens=-2"),
        (CHAT, {"max_completion_tokens": 1.5}, "max_completion_tokens=1.5"),
        (CHAT, {"stop": "a", "stop_token_ids": ["b"]}, "stop_token_ids="),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"49152": 1}}, "logit_bias"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"documents": []}}, "documents"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": "often"}}, "enable_thinking"),
        (CHAT, {"chat_template_kwargs": {"style": "a" * 20_000}}, "16384 characters"),
        (CHAT, {"chat_template_kwargs": {"style": [0] * 2000}}, "1024 names and values"),
        ("/tokenize", {"messages": HELLO, "chat_template_kwargs": {"eos_token": ""}}, "eos_token"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, {"response_format": formatted({"type": "whole"})}, "type"),
        (CHAT, {"response_format": formatted({"$ref": "other.json"})}, "$ref"),
        (CHAT, {"response_format": {"type": "json_object"}, "guided_regex": "a"}, "one constraint"),
        (CHAT, {"structured_outputs": {"whitespace_pattern": " *"}}, "whitespace_pattern"),
        (CHAT, {"structured_outputs": {"json": "[" * 100_000}}, "structured_outputs.json"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [tool("a", {})], "tool_choice": tool("b", {})}, "'b'"),
        (CHAT, {"tools": [tool("a", {})] * 2}, "'a'"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (COMPLETIONS, {"prompt": None}, "prompt is required"),
        (COMPLETIONS, {"prompt": ["Fine", ""]}, "empty"),
        (COMPLETIONS, {"prompt": ["a"] * 129}, "limit is 128"),
        (COMPLETIONS, {"prompt": [1, -1]}, "token -1"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": "7" * 8200}, "too long"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        ("/detokenize", {"tokens": [49152]}, "tokens"),
        ("/tokenize", {}, "prompt"),
    ],
)
def test_a_bad_request_gets_400_and_its_cause_before_any_stream(http, route, body, cause, stream):
    reply = http.post(route, json=USUAL[route] | body | {"stream": stream})
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b'{"prompt": "', b'{"prompt": "\xff"}', b'{"prompt": "\\ud8zz"}', b'{"top_p": NaN}'],
)
def test_a_body_that_is_not_a_json_object_gets_400(http, content):
    assert http.post(COMPLETIONS, content=content).json()["error"]["type"] == "invalid_request_error"


def test_nesting_is_bounded_but_brackets_in_strings_are_not_nesting(http):
    assert "nested" in http.post(COMPLETIONS, content=b'{"a":' * 100_000).json()["error"]["message"]
    assert http.post("/tokenize", json={"user": "\\", "prompt": '"[' * 200}).status_code == 200


def test_the_number_of_arrays_and_keys_is_bounded(http):
    reply = http.post("/tokenize", content=b'{"prompt": "", "user": [' + b'{"a":[]},' * 140_000 + b"0]}")
    assert "more than 400000 arrays, objects and keys" in reply.json()["error"]["message"]
    assert http.post("/tokenize", json={"prompt": "", "user": "{:[" * 140_000}).status_code == 200


def test_labels_nulls_and_neutral_values_are_accepted(http):
    extras = {"user": "me", "store": False, "best_of": 1, "suffix": None, "stop": None, "max_tokens": 1}
    assert http.post(COMPLETIONS, json=USUAL[COMPLETIONS] | extras).status_code == 200


def test_errors_have_openais_fields(http):
    def error(reply):
        return reply.status_code, reply.json()["error"]["param"], reply.json()["error"]["code"]

    assert error(http.post(CHAT, json={"model": "other"})) == (404, "model", "model_not_found")
    assert error(http.post(CHAT, json={"messages": HELLO, "top_p": 2})) == (400, "top_p", None)
    assert error(http.post(COMPLETIONS, json={"prompt": [1] * 9000})) == (
        400,
        None,
        "context_length_exceeded",
    )
    assert error(http.get(CHAT)) == (405, None, "method_not_allowed")
    assert error(http.get("/nowhere")) == (404, None, "not_found")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/v1/nowhere", "There is no route POST '/v1/nowhere'"),
        ("/a%0Ab%1B", "There is no route POST '/a\\nb\\x1b'"),
        ("/" + "x" * 5000, f"There is no route POST '/{'x' * 199}'"),
        ("/chat/completions", f"Did you mean '{CHAT}'? A client's base URL must end in /v1, once"),
        ("/v1" + CHAT, f"Did you mean '{CHAT}'? A client's base URL must end in /v1, once"),
        ("/v1/tokenize", "'/v1/tokenize'. Did you mean '/tokenize'?"),
    ],
    ids=lambda value: value[:20],
)
def test_a_404_names_the_path(http, path, message):
    reply = http.post(path, json={})
    assert reply.status_code == 404
    assert reply.json()["error"]["message"].endswith(message)


def test_a_405_names_the_method_and_those_allowed(http):
    reply = http.put("/v1/programs")
    assert (reply.status_code, reply.headers["allow"]) == (405, "GET, HEAD, POST")
    assert "PUT is not allowed on '/v1/programs'" in reply.json()["error"]["message"]
