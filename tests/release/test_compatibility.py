"""What earlier releases exported, sent and stored still works. Each folder here was made by `record.py`."""

import json
from pathlib import Path

import msgspec
import pytest

from forkwright.programs.compiled.reading import read_compiled
from tests.release.messages import round_trip
from tests.release.surface import describe, incompatibilities, parameter_facts

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
CHANGED_DEFAULTS = (
    "fw.Details has lost: usage=Usage(",  # It is still all zeros, in more fields.
    "forkwright demo has lost: --model=",  # The demo shows the best small model of the day.
)


def load(path):
    return json.loads(path.read_text(encoding="utf-8"))


def without_added_fields(current, released):
    if isinstance(current, dict) and isinstance(released, dict):
        return {key: without_added_fields(current[key], released[key]) for key in released if key in current}
    if isinstance(current, list) and isinstance(released, list) and len(current) == len(released):
        return list(map(without_added_fields, current, released))
    return current


def test_the_first_release_is_recorded():
    assert "3c6590a" in [folder.name for folder in RELEASES]


@for_each_release
def test_names_parameters_flags_routes_and_metrics_remain(release):
    found = incompatibilities(load(release / "surface.json"), describe())
    broken = [line for line in found if not line.startswith(CHANGED_DEFAULTS)]
    assert not broken, "\n".join([f"Incompatible with release {release.name}:", *broken])


@for_each_release
def test_wire_messages_decode_and_encode_as_they_did(release):
    for kind, messages in load(release / "messages.json").items():
        for message in messages:
            assert without_added_fields(round_trip(message, kind), message) == message, kind


@for_each_release
def test_compiled_programs_are_read_whole(release):
    for program in load(release / "compiled.json")["programs"]:
        encoded = json.loads(msgspec.json.encode(read_compiled(program, 128)))
        assert without_added_fields(encoded, program) == program


@pytest.mark.parametrize(
    ("changed", "report"),
    [
        (lambda a, b=1, c=2: None, []),
        (lambda a=0, b=1: None, []),
        (lambda a, b=2: None, ["f has lost: b=1"]),
        (lambda a, *, b=1: None, ["f has lost: b at position 1"]),
        (lambda a, /, b=1: None, ["f has lost: keyword a"]),
        (lambda a, b=1, *, c: None, ["f now requires c"]),
    ],
)
def test_only_changes_that_break_callers_are_reported(changed, report):
    released = {"f": list(parameter_facts(lambda a, b=1: None))}
    assert list(incompatibilities(released, {"f": list(parameter_facts(changed))})) == report
