import enum
import math
from typing import Literal

import pytest

import forkwright as fw


@fw.program
def answer(s, schema, shown, question):
    for asked, reply in shown:
        s += fw.user(asked) + fw.assistant(reply)
    s += fw.user(question) + fw.assistant(fw.gen("value", schema=schema, temperature=0, max_tokens=40))
    return s["value"]


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


SHOWN = [
    ("Ann is in Oslo.", '{"city": "Oslo", "pin": 4821}'),
    ("Bo is in Lima.", '{"city": "Lima", "pin": 9305}'),
]


def test_a_copied_field_is_surer_than_a_guessed_one(client):
    schema = record(city={"type": "string"}, pin={"type": "integer", "maximum": 9999})
    details = client.run(answer(schema, SHOWN, "Cy is in Paris.")).details("value")
    city, pin = details.fields["/city"], details.fields["/pin"]
    assert city.confidence > 0.8 > 0.1 > pin.confidence >= details.confidence
    assert details.confidence >= math.exp(sum(details.logprobs)) * 0.999
    assert not city.overruled


def test_a_field_that_the_mask_forces_is_overruled(runtime):
    schema = record(city={"enum": ["Cairo", "Quito"]}, pin={"type": "integer", "maximum": 9999})
    result = runtime.run(answer(schema, SHOWN, "Cy is in Paris."))
    city = result.details("value").fields["/city"]
    assert city.overruled
    assert city.confidence < 0.05
    assert "overruled" in result.trace._repr_html_()


class City(enum.Enum):
    ROME = "Rome"
    PARIS = "Paris"


@pytest.mark.parametrize(
    ("options", "expected"),
    [(City, City.PARIS), (Literal["Rome", "Paris"], "Paris"), ({"x": "Rome", "y": "Paris"}, "y")],
)
def test_select_takes_types_and_descriptions(client, options, expected):
    @fw.program
    def choose(s):
        s += fw.user("What is the capital of France?") + fw.assistant(fw.select("city", options))
        return s["city"], s.text()

    result = client.run(choose())
    value, text = result.value
    assert value == expected
    assert "Rome" not in text
    details = result.details("city")
    assert details.confidence == pytest.approx(max(details.probabilities.values()))
