from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import Literal

import pytest

import forkwright as fw
from forkwright.cli.batch.binding.binder import ByName
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.notes import Notes
from forkwright.programs.interface import ProgramInterface


class Grade(Enum):
    FIRST = "1"
    NONE = "none"


@pytest.fixture
def read(tmp_path):
    def read(kind, *cells, delimiter=";", flags=None, notes=None):
        @fw.program
        def program(s, id: str, value: kind): ...

        lines = [f"id{delimiter}value", *(f'x{delimiter}"{cell}"' for cell in cells)]
        (tmp_path / "a.csv").write_text("\n".join(lines), encoding="utf-8")
        binder = ByName(ProgramInterface(program), {}, flags)
        rows = list(InputFile(tmp_path / "a.csv", None, binder.wanted).rows())
        for row in rows:
            binder.observe(row)
        binder.settle(notes or Notes())
        return [binder.bind(row)._kwargs["value"] for row in rows]

    return read


@pytest.mark.parametrize(
    ("kind", "cell", "value"),
    [
        (float, "12,5", 12.5),
        (float, "0.125", 0.125),
        (float, "1.234,5", 1234.5),
        (float, "1,234.5", 1234.5),
        (float, "\u22121\u00a0234,5", -1234.5),
        (float, "2.5e-05", 0.000025),
        (float, "-inf", float("-inf")),
        (float | None, "", None),
        (int, "1.234.567", 1234567),
        (int, "12.0", 12),
        (int, "9007199254740993.0", 9007199254740993),
        (Decimal, "12345678901234567.89", Decimal("12345678901234567.89")),
        (str, "007", "007"),
        (str, "1.250", "1.250"),
        (bool, "TRUE", True),
        (bool, "no", False),
        (Grade, "1", Grade.FIRST),
        (Literal["high", "low"], "High", "high"),
        (Literal[1, 2], "2", 2),
        (list[float], "[1.250]", [1.25]),
        (date, "31/01/2024", date(2024, 1, 31)),
        (date, "1/31/2024", date(2024, 1, 31)),
        (date, "2024/01/02", date(2024, 1, 2)),
        (date, "2 Jan 2024", date(2024, 1, 2)),
        (date | None, "", None),
        (datetime, "1/31/2024 9:05 PM", datetime(2024, 1, 31, 21, 5)),
        (datetime, "2024-01-31 09:05:00Z", datetime(2024, 1, 31, 9, 5, tzinfo=UTC)),
        (datetime, "1706691900", datetime(2024, 1, 31, 9, 5, tzinfo=UTC)),
    ],
)
def test_a_clear_spelling_gives_its_value(read, kind, cell, value):
    (result,) = read(kind, cell)
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    ("kind", "cells", "delimiter", "flags", "value"),
    [
        (float, ["1.250"], ";", {"--decimal-mark": ","}, 1250),
        (float, ["1.250", "7"], "\t", {"--decimal-mark": "."}, 1.25),
        (float | Literal["auto"], ["1,250"], ",", {"--decimal-mark": "."}, 1250),
        (int, ["1.000"], ",", {"--decimal-mark": ","}, 1000),
        (date, ["01/02/2024"], ",", {"--date-order": "dmy"}, date(2024, 2, 1)),
    ],
)
def test_an_ambiguous_spelling_needs_a_flag(read, kind, cells, delimiter, flags, value):
    with pytest.raises(fw.InputError, match=f"line 2: its value, '{cells[0]}', .*{next(iter(flags))}"):
        read(kind, *cells, delimiter=delimiter)
    assert read(kind, *cells, delimiter=delimiter, flags=flags)[0] == value


def test_other_values_settle_a_spelling_if_they_agree(read):
    notes = Notes()
    assert read(float, "1.250", "3,50", notes=notes) == [1250, 3.5]
    assert list(notes) == ["line 2: value '1.250' is read as 1250, since line 3 has '3,50' (--decimal-mark)"]
    assert read(float, "1.250", "3.50") == [1.25, 3.5]
    assert read(float, "1.250", delimiter=",") == [1.25]
    assert read(date, "01/02/2024", "01/31/2024")[0] == date(2024, 1, 2)
    with pytest.raises(fw.InputError, match=r"could be 1\.250 .* or 1250"):
        read(float, "1.250", "3,50", "3.50")


@pytest.mark.parametrize(
    ("kind", "cell", "complaint"),
    [
        (float, "12.5", "does not fit --decimal-mark ,"),
        (float, "n/a", "not a number"),
        (float, "1e999", "too large"),
        (int, "true", "not a number"),
        (int, "2,5", "fractional part"),
        (int, "1,23457E+15", "rounded by a spreadsheet"),
        (datetime, "45322", "not a date"),
        (date, "01/02/24", "valid date"),
        (dict[str, int], '{""a"": 1, ""a"": 2}', "two values"),
    ],
)
def test_a_value_is_refused_rather_than_changed(read, kind, cell, complaint):
    with pytest.raises(fw.InputError, match=complaint):
        read(kind, cell, flags={"--decimal-mark": ","})
