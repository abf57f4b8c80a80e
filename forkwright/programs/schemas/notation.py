"""Numbers and dates as people write them. One spelling can have two readings: `1.250`, or `01/02/2024`."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

_GROUP_MARKS = " \u00a0\u202f'\u2019_"
_DATE_AND_TIME = re.compile(r"(.{8,20}?)(?:[ T,]+(\d\d?:\d\d.*))?")
_CLEAR_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIMES = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")


class Convention(NamedTuple):
    """A choice that differs between countries, and the flag that makes it."""

    flag: str
    choices: tuple[str, str]
    parse: Callable[[str, str], Any]
    """From a text and a choice to the value, or to None if the text is not written that way."""

    def readings(self, text: str) -> dict[str, Any]:
        values = {choice: self.parse(text, choice) for choice in self.choices}
        return {choice: value for choice, value in values.items() if value is not None}


def _number(text: str, decimal_mark: str) -> Decimal | None:
    groups = _GROUP_MARKS + ".,".replace(decimal_mark, "")
    grouped = rf"(?!0)\d{{1,3}}([{groups}])\d{{3}}(\1\d{{3}})*([{decimal_mark}]\d+)?"
    plain = rf"(\d+([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)([eE][-+]?\d{{1,3}})?"
    text = text.replace("\u2212", "-")
    if not re.fullmatch(rf"[-+]?(?:{grouped}|{plain})", text):
        return None
    return Decimal(re.sub(f"[{groups}]", "", text).replace(decimal_mark, "."))


def _date(text: str, order: str) -> str | None:
    """The date in ISO 8601, with its time if it has one. A year must have four digits."""
    if not (parts := _DATE_AND_TIME.fullmatch(text)):
        return None
    numeric = "%d %m %Y" if order == "dmy" else "%m %d %Y"
    if not (day := _first_match(re.sub(r"[-/., ]+", " ", parts[1]), (*_CLEAR_DATES, numeric))):
        return None
    if not parts[2]:
        return str(day.date())
    time = _first_match(parts[2], _TIMES)
    return f"{day.date()}T{time.time() if time else parts[2]}"


def _first_match(text: str, formats: Iterable[str]) -> datetime | None:
    for format in formats:
        with suppress(ValueError):
            return datetime.strptime(text, format)
    return None


DECIMAL_MARK = Convention("--decimal-mark", (".", ","), _number)
DATE_ORDER = Convention("--date-order", ("dmy", "mdy"), _date)
