"""`/v1/messages`, through the `anthropic` package."""

import json
import re

import anthropic
import pytest
from anthropic.types import Message
from pydantic import BaseModel

import forkwright as fw
from forkwright.protocol.errors import EngineError, Failure
from forkwright.protocol.events import Details, Done, Failed, Started
from forkwright.protocol.operations import AddMessage
from forkwright.protocol.tools import ToolCall
from forkwright.server.wire import encode_event
from tests.server.support import HELLO, KEY, NO_THOUGHT, THOUGHT, call, record
from tests.server.test_scripted import Scripted

WEATHER = {"name": "weather", "input_schema": record(city={"type": "string"})}
THINKING = {"type": "enabled", "budget_tokens": 50}


def connect(url, key=KEY):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)


@pytest.fixture
def messages(thinker):
    with connect(thinker.url) as client:
        yield client.messages


@pytest.fixture(params=["whole", "streamed"])
def create(request, messages):
    def create(**given):
        body = {"model": "puppet", "max_tokens": 200, "messages": HELLO} | given
        if request.param == "whole":
            return Message.model_validate(messages.create(**body).to_dict())
        with messages.stream(**body) as stream:
            return stream.get_final_message()

    return create


def test_a_tool_round_trip_with_thinking(thinker, messages, create):
    thinker.say(f"{THOUGHT}Let me see.\n{call('weather', city='Oslo')}", f"{THOUGHT}It rains.")
    body = {"tools": [WEATHER, {"type": "web_search_20250305", "name": "web_search"}], "thinking": THINKING}
    first = create(**body)
    thought, text, use = first.content
    assert (thought.thinking, text.text.strip(), use.input) == ("Hm, so.", "Let me see.", {"city": "Oslo"})
    assert (first.stop_reason, bool(thought.signature)) == ("tool_use", True)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Rain"}]}
    body["messages"] = [
        *HELLO,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = create(**body)
    assert (second.content[-1].text.strip(), second.stop_reason) == ("It rains.", "end_turn")
    cached, counted = second.usage.cache_read_input_tokens, messages.count_tokens(model="puppet", **body)
    assert cached >= first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert cached + second.usage.input_tokens == counted.input_tokens


def test_thinking_is_off_unless_asked_for_and_a_stop_sequence_is_named(thinker, create):
    thinker.say(f"{NO_THOUGHT}One, two, three.")
    reply = create(stop_sequences=["four", "two"])
    assert [block.text for block in reply.content] == ["One, "]
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "two")


def test_a_call_that_is_cut_off_has_its_arguments_so_far(thinker, create):
    thinker.say(NO_THOUGHT + call("weather", city="a long name " * 20))
    reply = create(tools=[WEATHER], tool_choice={"type": "tool", "name": "weather"}, max_tokens=30)
    assert (reply.stop_reason, reply.content[0].name) == ("max_tokens", "weather")
    assert isinstance(reply.content[0].input, dict)


def test_a_real_model_continues_a_prefill_and_fills_a_format(server_url, model_name):
    class Age(BaseModel):
        is_adult: bool

    with connect(server_url) as client:
        body = {"model": model_name, "max_tokens": 20, "extra_body": {"temperature": 0}}
        assert isinstance(client.messages.parse(messages=HELLO, output_format=Age, **body).parsed_output, Age)
        prefill = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3,"}]
        assert client.messages.create(messages=prefill, **body).content[0].text.startswith(" 4")


@pytest.mark.parametrize("prefill", ["", "Let me"])
def test_a_prefill_may_go_on_to_a_call(thinker, create, prefill):
    thinker.say(f"{NO_THOUGHT}Let me see.\n{call('weather', city='Oslo')}")
    message = create(messages=[*HELLO, {"role": "assistant", "content": prefill}], tools=[WEATHER])
    text, use = message.content
    assert (prefill + text.text).strip() == "Let me see."
    assert (use.input, message.stop_reason) == ({"city": "Oslo"}, "tool_use")


def test_no_tokens_only_cache_the_prompt(thinker, messages):
    thinker.say("Hi")
    body = {"model": "puppet", "messages": [{"role": "user", "content": "Cache me. " * 50}]}
    first, second = (messages.create(max_tokens=count, **body) for count in (0, 1))
    assert (first.content, first.usage.output_tokens, first.stop_reason) == ([], 0, "max_tokens")
    assert second.usage.input_tokens == 1


def test_a_pdf_is_refused_with_advice(messages):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}}
    with pytest.raises(anthropic.BadRequestError, match="reads no files"):
        messages.create(model="puppet", max_tokens=1, messages=[{"role": "user", "content": [pdf]}])


def test_blocks_become_turns():
    document = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Body"}}
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No", "is_error": True}
    body = {
        "max_tokens": 1,
        "system": [
            {"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1", "Be brief.")
        ],
        "messages": [
            {"role": "user", "content": [document]},
            {"role": "user", "content": "Read it."},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "?"}, use]},
            {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]},
        ],
    }
    backend = Scripted([Done(0, Details("", "stop"))])
    assert backend.request("POST", "/v1/messages", body).json()["content"][0]["text"] == ""
    assert [each for each in backend.sent if isinstance(each, AddMessage)] == [
        AddMessage(0, "system", "Be brief."),
        AddMessage(0, "user", "Note\nBody\nRead it."),
        AddMessage(0, "assistant", "", (ToolCall("a", "f", '{"x":1}'),)),
        AddMessage(0, "tool", "Error: No", (), "a"),
        AddMessage(0, "user", "Go on."),
    ]


@pytest.mark.parametrize(
    ("path", "key", "body", "kind", "complaint"),
    [
        ("", "wrong", {}, "authentication_error", "x-api-key"),
        ("/v1", KEY, {}, "not_found_error", "base URL has no /v1"),
        ("", KEY, {"model": "claude"}, "not_found_error", "this server has 'puppet'"),
        ("", KEY, {"messages": []}, "invalid_request_error", "messages"),
        ("", KEY, {"extra_body": {"max_tokens": None}}, "invalid_request_error", "max_tokens is required"),
        ("", KEY, {"tool_choice": {"type": "any"}, "stream": True}, "invalid_request_error", "no tools"),
        ("", KEY, {"system": "word " * 9000}, "invalid_request_error", "prompt is too long"),
        ("", KEY, {"system": "x" * 2**23}, "request_too_large", "larger than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_have_anthropics_shape(thinker, path, key, body, kind, complaint):
    with connect(thinker.url + path, key) as client, pytest.raises(anthropic.APIStatusError) as caught:
        client.messages.create(**{"model": "puppet", "max_tokens": 5, "messages": HELLO} | body)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)
    assert complaint in caught.value.body["error"]["message"]


def test_a_stream_that_fails_ends_with_an_error_event():
    backend = Scripted([Started(0, 1), Failed(0, Failure.of(EngineError("Lost")), 0)])
    reply = backend.request("POST", "/v1/messages", {"messages": HELLO, "max_tokens": 1, "stream": True})
    assert reply.text.endswith(
        'event: error\ndata: {"type":"error","error":{"type":"api_error","message":"Lost"}}\n\n'
    )


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_falls_back_from_threads_to_whole_conversations(thinker, stream):
    def echo(word: str) -> str:
        """Echo a word."""
        return word

    thinker.say(*(NO_THOUGHT + call("echo", word=word) for word in "abc"), f"{NO_THOUGHT}Done.")
    with connect(thinker.url) as client:
        given = {"model": "puppet", "max_tokens": 99, "messages": HELLO, "tools": [anthropic.beta_tool(echo)]}
        assert (
            client.beta.messages.tool_runner(**given, stream=stream, max_iterations=5)
            .until_done()
            .content[0]
            .text
            == "Done."
        )


def test_a_template_that_reads_one_system_turn_loses_none(thinker):
    with thinker.state() as s:
        s += fw.system("ONE") + fw.system("TWO") + fw.user("THREE") + fw.assistant("FOUR") + fw.system("FIVE")
        assert re.findall("ONE|TWO|THREE|FOUR|FIVE", s.text()) == ["ONE", "TWO", "THREE", "FOUR", "FIVE"]


def test_no_character_breaks_an_events_line():
    text = "a\u2028b\u2029c\x85"
    line, _ = encode_event(text).decode().splitlines()
    assert json.loads(line.removeprefix("data: ")) == text
