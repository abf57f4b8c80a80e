import enum
import threading

import pytest
from pydantic import BaseModel

import forkwright as fw


class Unit(enum.Enum):
    METRES = "m"
    FEET = "ft"


class Place(BaseModel):
    name: str


@fw.tool
def height(place: Place, /, unit: Unit = Unit.METRES, *, lock: threading.Event | None = None) -> str:
    """Look up a height.

    Args:
        place: Where to look.
        unit: What to measure in.
    """
    return f"{place.name} in {unit.name}"


def test_the_schema_comes_from_the_signature_and_the_docstring():
    properties = height.parameters["properties"]
    assert (height.name, height.description) == ("height", "Look up a height.")
    assert height.parameters["required"] == ["place"]
    assert properties["place"]["description"] == "Where to look."
    assert (properties["unit"]["enum"], properties["unit"]["default"]) == (["m", "ft"], "m")
    assert "lock" not in properties


def test_a_tool_is_still_its_function():
    assert height(Place(name="Ben Nevis")) == "Ben Nevis in METRES"


def test_arguments_arrive_in_their_annotated_types():
    assert height._with({"place": {"name": "K2"}, "unit": "ft"})() == "K2 in FEET"


def test_an_argument_that_json_cannot_give_is_refused():
    def wait(event: threading.Event): ...

    with pytest.raises(fw.InputError, match="wait cannot take 'event'"):
        fw.tool(wait)
