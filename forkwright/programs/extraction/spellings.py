"""Checks a record's dates and numbers against those in the text, and recovers any that their format bent.

A model that copies "3/1/2025" into a date, or "1,250.00" into a number, is forced to write something else. A
fork then asks it which of the text's spellings it meant, and that one is converted.
"""

import re
from typing import Any

from jsonpointer import resolve_pointer, set_pointer

from forkwright.programs import parts
from forkwright.programs.extraction.reading import Reading
from forkwright.programs.extraction.task import Task, as_json
from forkwright.programs.schemas.navigation import leaves
from forkwright.programs.schemas.notation import DATE_ORDER, DECIMAL_MARK, Convention
from forkwright.programs.state import State

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"""(?<![\d./-]) (?: \d{{4}}[-/.年]\d\d?[-/.月]\d\d? | \d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?
    | {_DAY}[-/.\ ]*(?:of\ )?{_MONTH}[-/,\ ]*\d\d(?:\d\d)? | {_MONTH}\ {_DAY},?\ \d{{4}} ) (?!\d)""",
    re.IGNORECASE | re.VERBOSE,
)
_NUMBER = re.compile(r"(?<![\d.,])-?\d+(?:[,.'\u00a0\u202f]\d+)+")
_HOLE = "\ue000"
_MOST_SPELLINGS = 32
_NOT_IN_TEXT = 0.25
"""A factor on the confidence of a date that the text does not spell: it was worked out, or made up."""

Spellings = dict[str, list[Any]]
"""The values that each spelling in a text may stand for."""


def check_spellings(question: State, task: Task, reading: Reading, text: str) -> None:
    dates = _values({found: _plain_date(found) for found in _DATE.findall(text)}, DATE_ORDER)
    numbers = _values({found: found for found in _NUMBER.findall(text)}, DECIMAL_MARK)
    for pointer, leaf, options in list(leaves(reading.value, [task.schema], task.schema)):
        formats = [one.get("format") for one in options]
        if isinstance(leaf, str) and ("date" in formats or "date-time" in formats):
            if "date" in formats and not any(leaf in days for days in dates.values()):
                _recover(question, task, reading, pointer, leaf, dates, text)
            _limit_date(reading, pointer, dates)
        elif type(leaf) in (int, float):
            _recover(question, task, reading, pointer, leaf, _cut_short(leaf, numbers), text)


def _plain_date(found: str) -> str:
    day, month, year = re.findall(r"\d+|[a-z]{3}", re.sub(r"(?<=[a-z]{3})[a-z]+", "", found.lower()))
    return f"{day} {month} {'20' * (len(year) == 2 and len(day) < 4)}{year}"


def _values(spellings: dict[str, str], convention: Convention) -> Spellings:
    """A spelling that has one reading shows which convention the text's others follow."""
    readings = {found: convention.readings(plain) for found, plain in spellings.items()}
    shown = {next(iter(each)) for each in readings.values() if len(each) == 1}
    settled = {
        found: [
            value for choice, value in each.items() if len(each) == 1 or len(shown) != 1 or choice in shown
        ]
        for found, each in readings.items()
    }
    return {found: list(dict.fromkeys(values)) for found, values in settled.items() if values}


def _cut_short(number: float, numbers: Spellings) -> Spellings:
    """The text's numbers that this one could be the start of. Three digits after a comma are a group."""
    found = {}
    for spelling, values in numbers.items():
        start = re.match(r"-?\d+(?:\.\d+)?", spelling)
        if start and start[0] != spelling and float(start[0]) == number:
            found[spelling] = [int(max(values)) if max(values) % 1 == 0 else float(max(values))]
    return found


def _recover(
    question: State, task: Task, reading: Reading, pointer: str, leaf: Any, spellings: Spellings, text: str
) -> None:
    def whole(value: Any) -> Any:
        return set_pointer(reading.value, pointer, value, inplace=False) if pointer else value

    meanings = {
        found: [one for one in values if not task.fault(whole(one), text)]
        for found, values in spellings.items()
    }
    if not (options := [(found, values) for found, values in meanings.items() if values][:_MOST_SPELLINGS]):
        return
    before, _, after = as_json(whole(_HOLE)).partition(as_json(_HOLE))
    # A closing quote usually shares its token with what follows it.
    quote, end = '"' * isinstance(leaf, str), after[:1]
    answers = {f"{quote}{found}{quote}{end}": values for found, values in options}
    answers |= {as_json(value) + end: [value] for _, values in options for value in values}
    answers.setdefault(as_json(leaf) + (end if quote else after[:3]), [leaf])
    (branch,) = question.fork(1)
    branch += parts.assistant(before, parts.select("spelling", answers, terminator=""))
    details = branch.details("spelling")
    chances: dict[Any, float] = {}
    for answer, values in answers.items():
        for value in values:
            chances[value] = chances.get(value, 0.0) + details.probabilities[answer] / len(values)
    chances[leaf] *= _NOT_IN_TEXT
    if (best := max(chances, key=chances.__getitem__)) != leaf:
        reading.revise(pointer, best, chances[best] * (details.total_probability or 0.0), overruled=False)


def _limit_date(reading: Reading, pointer: str, dates: Spellings) -> None:
    value = resolve_pointer(reading.value, pointer)
    most = max((1 / len(days) for days in dates.values() if value[:10] in days), default=_NOT_IN_TEXT)
    if most < 1:
        reading.revise(
            pointer, value, reading.confidence_of(pointer) * most, reading.fields[pointer].overruled
        )
