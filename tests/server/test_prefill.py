"""`continue_final_message` under a constraint."""

import json
import re

import jsonschema
import pytest

from tests.server.support import CHAT, NINE, chunks, favour, formatted, record

CITY = record(city={"type": "string", "maxLength": 6}, size={"type": "integer", "maximum": 999, "minimum": 0})
JSON = {"response_format": formatted(CITY)}
PHONE = {"structured_outputs": {"regex": r"\d{3}-\d{2}"}}
COLOUR = {"structured_outputs": {"choice": ["dark green", "red"]}}


def post(http, prefill, options, question='Copy exactly: {"city": "Lima", "size": 12}'):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": prefill}]
    body = {"messages": messages, "continue_final_message": True, "temperature": 0, "max_tokens": 40}
    return http.post(CHAT, json=body | options)


def rest_of(http, prefill, options):
    reply = post(http, prefill, options)
    assert reply.status_code == 200, reply.text
    [choice] = reply.json()["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"]


@pytest.mark.parametrize(
    ("prefill", "rest"),
    [
        ('{"city":', ' "Lima", "size": 12}'),
        ('{"city": ', '"Lima", "size": 12}'),
        ('{"city":"Lima","si', 'ze": 12}'),
        ('{"city": "Lima",', ' "size": 12}'),
        ('{"city": "Lima", "size": 1', "2}"),
        ('{"city": "Lima", "size": 1 ', "}"),
        ('{\n  "city": "Lima",\n  "size": 1\n', "}"),
        ('{"city": "Lima", "size": 12}', ""),
        ('```json\n{\n  "city": "Lima",\n  ', '"size": 12}'),
        ('As in [1], the "copy" is {"city": "Lima", "size":', " 12}"),
        ("Here is the copy: ", '{"city": "Lima", "size": 12}'),
    ],
)
def test_the_value_is_continued(http, prefill, rest):
    assert rest_of(http, prefill, JSON) == rest


@pytest.mark.parametrize(
    "prefill", ["{", '{"city": "Lim', '{"city": "1 ', '{"city": "Lima\\', '{"city": "Lima\\u00']
)
def test_prefill_and_output_make_a_valid_value(http, prefill):
    jsonschema.validate(json.loads(prefill + rest_of(http, prefill, JSON)), CITY)


def test_regexes_and_choices_are_continued(http):
    assert rest_of(http, "999-9", PHONE | {"logit_bias": favour(NINE)}) == "9"
    assert re.fullmatch(r"\d{3}-\d{2}", rest_of(http, "Call:\n", PHONE))
    assert rest_of(http, "dark gr", COLOUR) == rest_of(http, "The colour is dark gr", COLOUR) == "een"
    assert rest_of(http, "red", COLOUR) == ""


def test_each_streamed_choice_continues_the_value(http):
    prefill, texts = '{"city": "Lima", "size": 1', ["", ""]
    for chunk in chunks(post(http, prefill, JSON | {"n": 2, "stream": True})):
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["delta"].get("content", "")
    assert texts == ["2}", "2}"]


@pytest.mark.parametrize(
    ("prefill", "options"),
    [
        ('{"city": 5', JSON),
        ('{"town": \n{', JSON),
        ('Here it is: {"town": ', JSON),
        ('{"city": "Lima", "size": 1 2', JSON),
        ('{"city": "Lima\n', JSON),
        ('{"city": "Lima", "size": 12} and', JSON),
        ("[1] ", JSON),
        ("nonsense", JSON),
        ("[tr ", {"response_format": formatted({"type": "array"})}),
        ("[- ", {"response_format": formatted({"type": "array"})}),
        ("abc", PHONE),
        ("999 ", PHONE),
        ("dark blue ", COLOUR),
    ],
)
def test_a_prefill_that_starts_no_valid_value_gets_400(http, prefill, options):
    reply = post(http, prefill, options | {"stream": True})
    assert reply.status_code == 400
    assert "No value that the constraint allows starts with" in reply.json()["error"]["message"]
