"""`/v1/responses`, through the `openai` package."""

import json
import re

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from forkwright.protocol.errors import EngineError, Failure, NotFoundError
from forkwright.protocol.events import Delta, Failed, Started
from forkwright.server.openai.responses.store import ResponseStore
from forkwright.server.openai.responses.tools import Toolset
from tests.server.support import KEY, THOUGHT, call, record
from tests.server.test_scripted import Scripted

EVENT = TypeAdapter(ResponseStreamEvent)
WEATHER = {"type": "function", "name": "weather", "parameters": record(city={"type": "string"})}
SUM = 'start: NUMBER " + " NUMBER\nNUMBER: /[0-9]{1,3}/'


@pytest.fixture
def responses(thinker):
    with openai.OpenAI(base_url=f"{thinker.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client.responses


@pytest.fixture(params=["whole", "streamed"])
def create(request, responses):
    """Whatever the server sends is checked against the package's types, and deltas against their items."""

    def whole(**body):
        return Response.model_validate_json(responses.with_raw_response.create(model="puppet", **body).text)

    def streamed(**body):
        with responses.stream(model="puppet", **body) as stream:
            events = [EVENT.validate_python(event.to_dict(warnings=False)) for event in stream]
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert [item.id for item in done] == [item.id for item in response.output]
        for item in done:
            deltas = [one.delta for one in events if one.type.endswith(".delta") and one.item_id == item.id]
            assert "".join(deltas) == text_of(item)
        return response

    return whole if request.param == "whole" else streamed


def text_of(item):
    if item.type in ("message", "reasoning"):
        return (item.content or item.summary)[0].text
    return item.arguments if item.type == "function_call" else item.input


def shown(response):
    return [(item.type, text_of(item).strip()) for item in response.output]


def custom(syntax, definition):
    return {
        "type": "custom",
        "name": "calc",
        "format": {"type": "grammar", "syntax": syntax, "definition": definition},
    }


def test_reasoning_text_and_calls_are_items_in_order(thinker, create):
    thinker.say(f"{THOUGHT}Let me see.\n{call('weather', city='Oslo')}\n{call('weather', city='Lima')}")
    response = create(input="Weather?", tools=[WEATHER, {"type": "web_search"}])
    assert shown(response) == [
        ("reasoning", "Hm, so."),
        ("message", "Let me see."),
        ("function_call", '{"city": "Oslo"}'),
        ("function_call", '{"city": "Lima"}'),
    ]
    assert [tool.type for tool in response.tools] == ["function"]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < 10 < response.usage.output_tokens


def test_a_client_that_asks_for_a_summary_gets_the_reasoning_there(thinker, create):
    thinker.say(f"{THOUGHT}Yes.")
    thought, _ = create(input="So?", reasoning={"effort": "low", "summary": "auto"}).output
    assert (thought.summary[0].text, thought.content) == ("Hm, so.", None)


def test_a_repeated_call_is_dropped_and_ends_the_turn(thinker, create):
    thinker.say(THOUGHT + "\n".join(call("weather", city=city) for city in ("Oslo", "Lima", "Oslo", "Rome")))
    response = create(input="Weather?", tools=[WEATHER], tool_choice="required")
    assert [json.loads(item.arguments)["city"] for item in response.output[1:]] == ["Oslo", "Lima"]
    assert response.status == "completed"


@pytest.mark.parametrize("history", ["chained", "resent", "referenced"])
def test_a_tool_round_trip(thinker, create, history):
    thinker.say(THOUGHT + call("weather", city="Oslo"), f"{THOUGHT}It rains.")
    question = {"role": "user", "content": "Weather?"}
    first = create(input=[question], tools=[WEATHER], store=history != "resent")
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Rain"}
    body = {
        "chained": {"input": [result], "previous_response_id": first.id},
        "resent": {"input": [question, *(item.to_dict(warnings=False) for item in first.output), result]},
        "referenced": {"input": [question, *({"id": item.id} for item in first.output), result]},
    }[history]
    second = create(tools=[WEATHER], **body)
    assert second.output_text.strip() == "It rains."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_a_function_keeps_its_namespace(thinker, create):
    thinker.say(THOUGHT + call("sky__weather", city="Oslo"))
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}, WEATHER]
    item = create(input="Weather?", tools=tools).output[1]
    assert (item.namespace, item.name) == ("sky", "weather")


@pytest.mark.parametrize(
    ("tool", "draft", "pattern"),
    [
        ({"type": "custom", "name": "calc"}, 'say "hi"\n', 'say "hi"\n'),
        (custom("regex", r"\d{2}|none"), "many", r"\d{2}|none"),
        (custom("regex", "(?i)yes|no"), "No", "No"),
        (custom("lark", SUM), "12 + 30", r"12 \+ 30"),
        (custom("lark", SUM), "twelve plus 30", r"\d+ \+ \d+"),
    ],
)
def test_a_custom_tools_input_obeys_its_grammar(thinker, responses, create, tool, draft, pattern):
    thinker.say(THOUGHT + call("calc", input=draft))
    response = create(input="Add.", tools=[tool], tool_choice={"type": "custom", "name": "calc"})
    item = response.output[-1]
    assert (item.type, response.status) == ("custom_tool_call", "completed")
    assert re.fullmatch(pattern, item.input)
    thinker.say(f"{THOUGHT}Done.")
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "42"}
    assert create(input=[result], previous_response_id=response.id).output_text.strip() == "Done."


def test_rewritten_inputs_do_not_repeat_a_call(thinker, create):
    calls = call("calc", input="a"), call("calc", input="b"), call("weather", city="Oslo")
    thinker.say(THOUGHT + "\n".join(calls))
    response = create(input="Add.", tools=[custom("lark", 'start: "1 + 2"'), WEATHER])
    assert [item.name for item in response.output[1:]] == ["calc", "weather"]


def test_the_model_reads_a_namespaces_description_once():
    tools = [{"type": "function", "name": name} for name in "ab"]
    toolset = Toolset(
        [{"type": "namespace", "name": "crm", "description": "Sales", "tools": tools}], "auto", True
    )
    assert [spec.description for spec in toolset.specs()] == ["About all crm__* tools: Sales", ""]


def test_a_cut_response_is_incomplete(thinker, create):
    thinker.say(THOUGHT + call("weather", city="a very long name " * 20))
    response = create(input="Weather?", tools=[WEATHER], max_output_tokens=40)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_a_response_is_kept_until_it_is_deleted(thinker, responses):
    thinker.say(f"{THOUGHT}Yes.")
    first = responses.create(model="puppet", input="So?", metadata={"a": "b"})
    second = responses.create(model="puppet", input="And?", previous_response_id=first.id)
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    for id in (first.id, responses.create(model="puppet", input="So?", store=False).id):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(id)
        with pytest.raises(openai.NotFoundError, match=id) as caught:
            responses.create(model="puppet", input="And?", previous_response_id=id)
        assert caught.value.code == "previous_response_not_found"
    third = responses.create(model="puppet", input="Or?", previous_response_id=second.id)
    assert third.usage.input_tokens > second.usage.input_tokens > first.usage.input_tokens


def test_the_store_evicts_the_least_recently_used():
    store = ResponseStore(3500)
    for id, size in (("a", 1000), ("b", 1000), ("too large", 9000)):
        store.add({"id": id, "text": "x" * size}, ())
    store.response("a")
    store.add({"id": "c", "text": "x" * 1000}, ())
    assert store.response("a")
    for id in ("b", "too large"):
        with pytest.raises(NotFoundError):
            store.response(id)


def test_a_chained_response_computes_only_its_new_tokens(sdk, model_name):
    body = {"model": model_name, "instructions": "Ramble.", "temperature": 3, "max_output_tokens": 24}
    first = sdk.responses.create(input="Hello!", extra_body={"seed": 1}, **body)
    second = sdk.responses.create(input="Go on.", previous_response_id=first.id, **body)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    other = sdk.responses.create(
        input="Go on.", previous_response_id=first.id, **body | {"instructions": "Ramble on."}
    )
    assert other.usage.input_tokens == second.usage.input_tokens + 1


def test_a_real_model_fills_a_text_format_with_logprobs(sdk, model_name):
    class Age(BaseModel):
        is_adult: bool

    include = ["message.output_text.logprobs"]
    response = sdk.responses.parse(model=model_name, input="Ada is 36.", text_format=Age, include=include)
    assert isinstance(response.output_parsed, Age)
    assert "".join(each.token for each in response.output[0].content[0].logprobs) == response.output_text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"input": []}, "input is required"),
        ({"input": [{"type": "computer_call"}]}, r"input\[0\].type .*computer_call"),
        ({"input": [{"type": "function_call_output", "call_id": "x", "output": ""}]}, "which no call has"),
        ({"background": True}, "background"),
        ({"tools": [WEATHER, WEATHER]}, "two that are named"),
        ({"tools": [custom("lark", "start: missing")]}, "the tool .*calc"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "x", "schema": {"type": 5}}}}, "type"),
        ({"input": "word " * 9000}, "too long"),
    ],
)
def test_a_bad_request_is_refused_before_any_event(responses, body, complaint, stream):
    with pytest.raises(openai.BadRequestError, match=complaint):
        responses.create(**{"model": "puppet", "input": "So?", "stream": stream} | body)


def test_a_stream_that_fails_ends_with_an_error_and_a_failed_response():
    backend = Scripted([Started(0, 1), Delta(0, "Hi"), Failed(0, Failure.of(EngineError("Lost")), 0)])
    lines = backend.request(
        "POST", "/v1/responses", {"model": "m", "input": "Hi", "stream": True}
    ).text.splitlines()
    *_, error, failed = (EVENT.validate_json(line[6:]) for line in lines if line.startswith("data: "))
    assert (error.message, failed.response.status, failed.response.error.message) == (
        "Lost",
        "failed",
        "Lost",
    )
