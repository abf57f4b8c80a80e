"""Histories and schemas as clients send them, on templates that would refuse or garble them."""

import re
from typing import Literal

import pytest
from pydantic import BaseModel

from forkwright.protocol.tools import ToolCall, ToolSpec
from forkwright.protocol.transcript import Text, Transcript, Turn
from tests.runtime.replies import templates
from tests.runtime.replies.test_formats import tokenizer_with
from tests.runtime.text.test_encoder import encoder_for

ALTERNATES = """
{%- set said = messages | rejectattr('role', 'in', ['tool', 'system']) | rejectattr('tool_calls') | list %}
{%- for m in said %}
{{- raise_exception('must alternate') if (m.role == 'user') != loop.index is odd or not m.content }}
{%- endfor %}"""
SYSTEM_IF_ASKED = """
{%- set messages = messages[(messages[0].role == 'system' and messages[-1].role != 'user') | int :] %}"""
WALKS_SCHEMA = """
{%- for tool in tools or [] %}{{ tool.function.description }}
{%- for name, one in tool.function.parameters.properties.items() recursive %}
{{- ' ' + name + ':' + one.type | default('any') + '?' * (one.nullable is true) }}
{{- '=' + one.default if one.enum and 'default' in one }}{{ loop(one.properties.items()) if one.properties }}
{%- endfor %}{% endfor %}{% set tools = none %}"""


def said(role, text="", *calls, id=None):
    return Turn(role, (Text(text),) if text else (), tuple(ToolCall(*call, "{}") for call in calls), id)


def shown(template, *turns, tools=()):
    transcript = Transcript((said("user", "Q1"), *turns)).recounted().declare(tools)
    return encoder_for(tokenizer_with(template)).text(transcript)


def marks(text):
    return " ".join(re.findall(r"[A-Z]\d|OK", text))


@pytest.mark.parametrize("template", [templates.QWEN_XML, templates.HARMONY], ids=["qwen", "harmony"])
@pytest.mark.parametrize(
    ("turns", "together", "one_each"),
    [
        (
            [
                said("assistant", "", ("a", "F1"), ("b", "F2")),
                said("tool", "R2", id="b"),
                said("tool", "R1", id="a"),
            ],
            "Q1 F2 F1 R2 R1",
            "Q1 F2 R2 F1 R1",
        ),
        (
            [
                said("assistant", "", ("", "F1")),
                said("assistant", "", ("", "F2")),
                said("tool", "R1"),
                said("tool", "R2"),
            ],
            "Q1 F1 F2 R1 R2",
            "Q1 F1 R1 F2 R2",
        ),
        (
            [said("assistant", "", ("a", "F1"), ("b", "F2")), said("tool", "R2", id="b"), said("user", "Q2")],
            "Q1 F2 F1 R2 Q2",
            "Q1 F2 R2 F1 Q2",
        ),
    ],
    ids=["reversed", "no ids", "unanswered"],
)
def test_each_result_is_paired_with_its_call(template, turns, together, one_each):
    assert marks(shown(template, *turns)) == (one_each if template is templates.HARMONY else together)


def test_a_strict_template_takes_a_question_after_a_result_or_an_empty_reply():
    turns = said("assistant", "", ("a", "F1")), said("tool", "R1", id="a"), said("user", "Q2")
    text = shown(ALTERNATES + templates.MISTRAL, *turns, said("assistant"), said("user", "Q3"))
    assert marks(text) == "Q1 F1 R1 OK Q2 Q3"


def test_a_system_turn_outlasts_a_call():
    turns = (
        said("system", "S1"),
        said("user", "Q1"),
        said("assistant", "", ("a", "F1")),
        said("tool", "R1", id="a"),
    )
    text = encoder_for(tokenizer_with(SYSTEM_IF_ASKED + templates.MISTRAL)).text(
        Transcript(turns).recounted()
    )
    assert marks(text) == "S1 Q1 F1 R1"


class Place(BaseModel):
    city: str
    within: "Place | None" = None


class Parcel(BaseModel):
    to: Place
    speed: Literal[1, 2] = 1


def test_a_template_that_knows_few_keywords_gets_a_simpler_schema():
    text = shown(WALKS_SCHEMA + templates.GEMMA, tools=(ToolSpec("ship", "", Parcel.model_json_schema()),))
    assert text.startswith(" to:object city:string within:any? speed:integer=1")
