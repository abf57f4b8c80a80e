"""Regexes for JSON numbers, with or without a fraction or an exponent.

Listed numbers and ranges of integers are exact. For other forms the regex fixes only the sign, since with an
exponent almost any digits can start a valid number, and `PartialNumber` narrows the mask as they are written.
"""

import math
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache

from forkwright.grammar.schema.forms import EXPONENT_DIGITS, MAX_DIGITS, Literals, Number

_WHOLE = "(?:0|[1-9][0-9]*)"
_ZEROS = r"(?:\.0+)?"
_ANY_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
_NO_EXPONENT = "(?:[eE][-+]?0+)?"
_LARGE_INTEGER = r"[1-9][0-9]*(?:\.[0-9]{1,16}0*)?[eE]\+?(?:0?1[6-9]|0?[2-9][0-9]|[1-9][0-9]{2})"
_LARGE_EXPONENT = 16
"""From this exponent on, a number is beyond every bound that is not wide."""


def number_regex(form: Number) -> str:
    low, high = form.low.value, form.high.value
    if form.whole and not form.is_wide():
        signed = [("", max(low, 0), high), ("-", max(-high, 0), -low if low < 0 else -1)]
        return _either([sign + _integers(a, b, form.digits_only) for sign, a, b in signed if a <= b])
    unsigned = _WHOLE if form.digits_only else rf"{_WHOLE}(?:\.[0-9]+)?{_ANY_EXPONENT}"
    options = [unsigned] * (high >= 0) + [f"-{unsigned}"] * (low < 0)
    has_negative_zero = not form.whole and form.low == (0, False)
    return _either(options + [f"-0{_ZEROS}{_ANY_EXPONENT}"] * has_negative_zero)


def listed_regex(number: float, form: Literals) -> str:
    """The spellings of one of the form's numbers."""
    if form.digits_only and type(number) is int:
        return str(number)
    if not number:
        # An optional minus sign would cost a decode step, so a list of natural numbers does not offer it.
        is_signed = any(type(other) is float or other < 0 for other in form.numbers)
        return f"{'-?' * is_signed}0{_ZEROS}{_ANY_EXPONENT}"
    value = Decimal(str(number))
    digits = "".join(map(str, value.as_tuple().digits)).rstrip("0")
    size = value.adjusted() + 1
    options = [_with_point(digits, size) + _NO_EXPONENT]
    for whole in range(1, min(max(len(digits), size), MAX_DIGITS) + 1):
        options += [_with_point(digits, whole) + _exponent(size - whole)] * (whole != size)
    return "-" * (number < 0) + _either(options)


def _with_point(digits: str, whole: int) -> str:
    """The digits, with `whole` places before the decimal point."""
    if whole <= 0:
        return rf"0\.0{{{-whole}}}{digits}0*"
    return (
        digits.ljust(whole, "0") + _ZEROS
        if whole >= len(digits)
        else rf"{digits[:whole]}\.{digits[whole:]}0*"
    )


def _exponent(power: int) -> str:
    digits = str(abs(power))
    return rf"[eE]{'-' if power < 0 else '[+]?'}0{{0,{EXPONENT_DIGITS - len(digits)}}}{digits}"


@lru_cache(256)
def _integers(low: int, high: float, digits_only: bool) -> str:
    """The integers from `low` to `high`, neither of which is negative."""
    options = ["0" if digits_only else f"0{_ZEROS}{_ANY_EXPONENT}"] * (low == 0)
    if high < 1:
        return _either(options)
    if digits_only:
        return _either([*options, *_mantissas(max(low, 1), high, None)])
    options.append(_either(list(_mantissas(max(low, 1), high, 0))) + _NO_EXPONENT)
    for power in range(1, _LARGE_EXPONENT if high == math.inf else len(str(high))):
        options.append(_either(list(_mantissas(max(low, 10**power), high, power))) + _exponent(power))
    return _either(options + [_LARGE_INTEGER] * (high == math.inf))


def _mantissas(low: int, high: float, places: int | None) -> Iterator[str]:
    """The integers from `low` to `high`, with their last `places` digits after a decimal point.

    With None for `places` there is no point at all.
    """
    first, last = str(low), None if high == math.inf else str(high)
    shift = places or 0
    if last and len(first) == len(last):
        yield _between(first, last, len(first) - shift, places)
        return
    is_round = first.rstrip("0") == "1"
    if not is_round:
        yield _between(first, "9" * len(first), len(first) - shift, places)
    fewest = len(first) - shift - is_round
    if not last:
        yield f"[1-9][0-9]{{{fewest},}}{_any_fraction(places)}"
        return
    if fewest <= (most := len(last) - shift - 2):
        yield f"[1-9][0-9]{{{fewest},{most}}}{_any_fraction(places)}"
    yield _between("1".ljust(len(last), "0"), last, len(last) - shift, places)


def _between(low: str, high: str, whole: int, places: int | None) -> str:
    """The digit strings from `low` to `high`, which are equally long, with a point after `whole` digits.

    `whole` is negative once the point has been passed. Zeros at the end of the fraction are optional.
    """
    may_end = not low.strip("0")
    if may_end and not high.strip("9"):
        return (
            f"[0-9]{{0,{len(low)}}}0*"
            if whole < 0
            else f"[0-9]{{{whole}}}" * bool(whole) + _any_fraction(places)
        )
    groups: dict[tuple[str, str], str] = {}
    for digit in map(str, range(int(low[0]), int(high[0]) + 1)):
        rest = len(low) - 1
        bounds = low[1:] if digit == low[0] else "0" * rest, high[1:] if digit == high[0] else "9" * rest
        groups[bounds] = groups.get(bounds, "") + digit
    options = [f"[{digits}]{_between(*bounds, whole - 1, places)}" for bounds, digits in groups.items()]
    regex = r"\." * (whole == 0) + _either(options)
    return f"(?:{regex})?" if may_end and whole <= 0 else regex


def _any_fraction(places: int | None) -> str:
    if places is None:
        return ""
    return rf"(?:\.[0-9]{{1,{places}}}0*)?" if places else _ZEROS


def _either(options: list[str]) -> str:
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"
