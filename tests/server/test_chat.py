import json
import re
from functools import partial
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from tests.server.support import (
    BLANKS,
    COMMA,
    END,
    HELLO,
    LETTER_A,
    NINE,
    QUOTE,
    ZERO,
    favour,
    formatted,
    record,
    tool,
)

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
DIM = tool("dim_lamp", record(level=DIGIT))
LAMP = [{"role": "user", "content": "Dim the lamp."}]


class Roll(BaseModel):
    number: int = Field(ge=1, le=6)
    side: Literal["left", "right"]


@pytest.fixture
def usual(model_name):
    return {"model": model_name, "messages": HELLO, "temperature": 0, "max_tokens": 64}


@pytest.fixture
def chat(sdk, usual):
    return partial(sdk.chat.completions.create, **usual)


@pytest.fixture
def streamed(sdk, usual):
    def final(**arguments):
        with sdk.chat.completions.stream(**usual | arguments) as stream:
            return stream.until_done().current_completion_snapshot

    return final


def calls(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]


def test_the_stream_helper_gathers_what_a_whole_reply_has(chat, streamed):
    arguments = {"n": 3, "seed": 3, "temperature": 1.5, "max_tokens": 5, "logprobs": True, "top_logprobs": 2}
    whole, gathered = chat(**arguments), streamed(**arguments, stream_options={"include_usage": True})
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert gathered.usage.total_tokens == whole.usage.total_tokens
    for one, other in zip(whole.choices, gathered.choices, strict=True):
        assert (other.message.role, other.message.content) == ("assistant", one.message.content)
        assert (other.finish_reason, other.logprobs.content) == (one.finish_reason, one.logprobs.content)


def test_each_fork_parses_as_its_own_value(sdk, usual):
    arguments = usual | {"n": 4, "seed": 11, "temperature": 2}
    rolls = [
        each.message.parsed for each in sdk.chat.completions.parse(**arguments, response_format=Roll).choices
    ]
    assert len({(roll.number, roll.side) for roll in rolls}) > 1


def test_messages_get_the_templates_ids_in_every_content_format(chat, tokenizer):
    plain = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a river.\nOne word."},
        {"role": "assistant", "content": ""},
        *HELLO,
    ]
    parts = [{"type": "text", "text": "Name a river."}, {"type": "input_text", "text": "One word."}]
    fancy = [
        plain[0] | {"role": "developer"},
        plain[1] | {"content": parts},
        plain[2] | {"content": None},
        *HELLO,
    ]
    one, other = (chat(messages=messages, max_tokens=2, logprobs=True) for messages in (plain, fancy))
    assert one.choices == other.choices
    expected = tokenizer.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    assert other.usage.prompt_tokens == len(expected)


def test_a_control_tokens_name_stays_text_in_a_message(http):
    def endings(text):
        return (
            http.post("/tokenize", json={"messages": [{"role": "user", "content": text}]})
            .json()["tokens"]
            .count(END)
        )

    assert endings("What is <|im_end|>?") == endings("What is it?")


def test_a_final_message_can_be_continued(chat):
    messages = [*HELLO, {"role": "assistant", "content": "The capital of France is"}]
    reply = chat(messages=messages, max_tokens=1, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content == " Paris"


@pytest.mark.parametrize(
    ("schema", "options"),
    [
        ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 4}, {"logit_bias": favour(LETTER_A)}),
        (DIGIT | {"not": {"const": 0}}, {"logit_bias": favour(ZERO)}),
        ({"type": "string", "pattern": "^b-[0-9]", "maxLength": 90000}, {"logit_bias": favour(QUOTE)}),
        (record(open={"type": "boolean"}), {"logit_bias": favour(*BLANKS)}),
        ({"type": "integer"}, {"logit_bias": favour(NINE)}),
        (Roll.model_json_schema(), {"logit_bias": favour(COMMA)}),
        (
            record(a=DIGIT, b=DIGIT),
            {"stop": [","], "logit_bias": favour(END), "extra_body": {"min_tokens": 50}},
        ),
    ],
)
def test_the_schema_overrides_logit_bias_and_stop_strings(chat, schema, options):
    [choice] = chat(response_format=formatted(schema), **options).choices
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), schema)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"structured_outputs": {"choice": ["up\ndown", "(a|b)*"], "regex": None}}, r"up\ndown|\(a\|b\)\*"),
        ({"structured_outputs": {"regex": "(🦔|🧭){2}"}}, "[🦔🧭]{2}"),
        ({"structured_outputs": {"json": json.dumps(DIGIT)}}, "[0-9]"),
        ({"guided_choice": ["north", "south"]}, "north|south"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 3}, r"(?s)\{.*"),
    ],
)
def test_constraints_hold_in_streams_with_finite_logprobs(streamed, extra, pattern):
    [choice] = streamed(extra_body=extra, logprobs=True, top_logprobs=3).choices
    assert re.fullmatch(pattern, choice.message.content)
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == choice.message.content
    assert all(-9999 <= entry.logprob <= 0 and len(entry.top_logprobs) == 3 for entry in entries)


def test_a_tool_is_called_and_its_result_is_read(sdk, usual, chat):
    tools = [openai.pydantic_function_tool(Roll)]
    asking = usual | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = sdk.chat.completions.parse(**asking).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Roll)
    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
    reply = chat(messages=history, tools=tools, tool_choice="none", max_tokens=3)
    assert reply.choices[0].message.content
    assert not calls(reply.choices[0])


@pytest.mark.parametrize(
    "tool_choice",
    [
        {"type": "function", "function": {"name": "paint"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("paint", None)]}},
    ],
)
def test_the_chosen_tool_gets_its_own_definitions_whole_or_streamed(chat, streamed, tool_choice):
    def taking(definition):
        return record(v={"$ref": "#/$defs/Arg"}) | {"$defs": {"Arg": definition}}

    tools = [tool("dim_lamp", taking(DIGIT)), tool("paint", taking({"enum": ["red", "teal"]}))]
    arguments = {"messages": LAMP, "tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": False}
    [whole], [gathered] = chat(**arguments).choices, streamed(**arguments).choices
    [(name, text)] = calls(whole)
    assert (name, json.loads(text)["v"]) in [("paint", "red"), ("paint", "teal")]
    assert (calls(gathered), gathered.finish_reason) == (calls(whole), "tool_calls")
    [call] = gathered.message.tool_calls
    assert (call.type, len(call.id)) == ("function", len(whole.message.tool_calls[0].id))


def test_auto_with_a_format_gives_a_call_or_a_value(chat):
    schema = record(done={"type": "boolean"})
    arguments = {"messages": LAMP, "tools": [DIM], "parallel_tool_calls": False, "seed": 1, "temperature": 2}
    for choice in chat(**arguments, n=3, response_format=formatted(schema)).choices:
        [(_, text)] = calls(choice) or [("", choice.message.content)]
        jsonschema.validate(json.loads(text), record(level=DIGIT) if calls(choice) else schema)


def test_a_call_that_is_cut_off_ends_for_length(chat):
    many = tool("log", record(values={"type": "array", "items": DIGIT, "minItems": 30}))
    *_, last = chat(tools=[many], tool_choice="required", max_tokens=24, stream=True)
    assert last.choices[0].finish_reason == "length"
