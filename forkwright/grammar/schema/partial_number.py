"""What may follow the start of a JSON number.

A plain number is one without an exponent. With an exponent almost any digits can start a valid number, so
the grammar allows them, and the rules here keep a model that means a plain number from being led astray.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, lru_cache

from forkwright.grammar.reader import CLOSERS
from forkwright.grammar.schema.forms import (
    EXPONENT_DIGITS,
    FRACTION_DIGITS,
    MAX_DIGITS,
    Form,
    Literals,
    Number,
)

DIGITS = b"0123456789"

_LEAST_EXPONENT, _GREATEST_EXPONENT = -324, 308
"""The range of a float."""


@dataclass(frozen=True)
class PartialNumber:
    """The `OpenNumber` whose bytes so far are `written`, and which must match one of `forms`."""

    start: int
    written: bytes
    forms: Sequence[Form]

    @property
    def is_infinite(self) -> bool:
        return _is_infinite(self.written)

    @cached_property
    def pending_from(self) -> int | None:
        written = self.written
        if self._has_exponent or not self._ranges or written == b"-":
            return None
        if self._is_whole and b"." in written:
            return self.start + written.index(b".")
        if self._is_whole and not self._is_approximate:
            return None
        kept = self._plain_start()
        return None if kept == written else self.start + len(kept)

    @cached_property
    def may_end(self) -> bool:
        if not self._is_approximate:
            return True
        mantissa, has_exponent, exponent = self.written.lower().partition(b"e")
        if not self.written[-1:].isdigit():
            return False
        return (
            any(int(exponent) in self.exponents(one) for one in self._ranges)
            if has_exponent
            else self._holds(mantissa)
        )

    def detours(self) -> list[bytes]:
        """A valid number ends, as does an integer before its point: `3.7` becomes `3`, never `37`.

        Any other number goes back to where it was last the start of a valid plain number, and must stay one.
        """
        kept = self.written[: None if self.pending_from is None else self.pending_from - self.start]
        if self.pending_from is None or (self._is_whole and kept.lstrip(b"-") and self._holds(kept)):
            return [kept + bytes([byte]) for byte in DIGITS + b".eE"]
        options = [kept + bytes([byte]) for byte in DIGITS + b"." * kept.lstrip(b"-").isdigit()]
        return [one for one in options if not self._starts_plain(one)]

    def blocked_bytes(self) -> bytes:
        """The bytes that would pass the digit cap, overflow a float, or lead to no valid value."""
        blocked, written = self._digits_past_limit(), self.written
        if not self._is_approximate:
            return blocked
        blocked += b"" if self.may_end else CLOSERS
        if self._has_exponent:
            exponent, powers = written.lower().partition(b"e")[2], list(map(self.exponents, self._ranges))
            return blocked + bytes(
                b for b in b"+-" + DIGITS if not _starts_exponent(exponent + bytes([b]), powers)
            )
        if self._is_whole and b"." not in written:
            blocked += bytes(digit for digit in DIGITS if not self._starts_plain(written + bytes([digit])))
        is_hopeless = (
            written[-1:].isdigit() and not self.may_end and not any(map(self.exponents, self._ranges))
        )
        return blocked + b"eE" * is_hopeless

    def respellings(self) -> bytes:
        if any(isinstance(form, Number) and not form.whole for form in self.forms):
            return b""
        texts = [text.encode() for form in self.forms if isinstance(form, Literals) for text in form.texts]
        options = b".eE" + DIGITS * (b"." in self.written or self._has_exponent)
        return bytes(
            b for b in options if not any(one.startswith(self.written + bytes([b])) for one in texts)
        )

    def remaining_digits(self) -> bytes | None:
        written = self.written
        if not written.lstrip(b"-").isdigit() or not self._is_whole:
            return None
        value, rests = int(written), set()
        for form in self.forms:
            if isinstance(form, Literals):
                texts = [str(number).encode() for number in form.numbers]
                rests |= {text.removeprefix(written) for text in texts if text.startswith(written)}
            elif isinstance(form, Number):
                if 0 < 10 * abs(value) <= (form.negated if value < 0 else form).high.value:
                    return None
                rests |= {b""} if form.holds(value) else set()
        return rests.pop() if len(rests) == 1 else None

    def exponents(self, form: Number) -> range:
        """The exponents that make a number of `form` from the digits before the `e`."""
        return _exponents(self.written.lower().partition(b"e")[0], form)

    @cached_property
    def _ranges(self) -> list[Number]:
        ranges = [form for form in self.forms if isinstance(form, Number)]
        return ranges + [one for form in self.forms if isinstance(form, Literals) for one in form.ranges]

    @cached_property
    def _is_whole(self) -> bool:
        return bool(self._ranges) and all(one.whole for one in self._ranges)

    @property
    def _is_approximate(self) -> bool:
        return any(isinstance(form, Number) and form.is_approximate for form in self.forms)

    @property
    def _has_exponent(self) -> bool:
        return b"e" in self.written.lower()

    def _holds(self, plain: bytes) -> bool:
        return any(one.holds(_value(plain)) for one in self._ranges)

    def _plain_start(self) -> bytes:
        """The longest start of the number that a valid plain number shares."""
        kept = self.written
        while kept.lstrip(b"-") and not self._starts_plain(kept):
            kept = kept[:-1]
        return kept

    def _starts_plain(self, written: bytes) -> bool:
        """Whether a valid plain number starts with `written`, which holds a digit."""
        first = _value(written.lstrip(b"-"))
        _, has_point, fraction = written.partition(b".")
        forms = [one.negated for one in self._ranges] if written.startswith(b"-") else self._ranges
        if has_point or not first:
            return any(form.holds_any(first, first + Fraction(1, 10 ** len(fraction))) for form in forms)
        for form in forms:
            scale, cap = 1, 10 ** max(MAX_DIGITS, form.digits_needed)
            while first * scale < cap and not form.is_exceeded_by(first * scale):
                if form.holds_any(first * scale, (first + 1) * scale):
                    return True
                scale *= 10
        return False

    def _digits_past_limit(self) -> bytes:
        written = self.written
        run = len(written) - len(written.rstrip(DIGITS))
        if self._has_exponent:
            return bytes(d for d in DIGITS if run >= EXPONENT_DIGITS or _is_infinite(written + bytes([d])))
        digits = written.translate(None, b"-.")
        is_long = len(digits) >= MAX_DIGITS or (
            b"." in written and len(digits.lstrip(b"0")) >= FRACTION_DIGITS
        )
        is_capped = run and is_long and all(len(digits) >= one.digits_needed for one in self._ranges)
        return DIGITS if is_capped else b""


def _is_infinite(written: bytes) -> bool:
    return written[-1:].isdigit() and b"e" in written.lower() and math.isinf(float(written))


def _value(written: bytes) -> Fraction | int:
    whole, _, fraction = written.partition(b".")
    return Fraction(int(whole + fraction), 10 ** len(fraction)) if fraction else int(whole)


@lru_cache(256)
def _exponents(mantissa: bytes, form: Number) -> range:
    """The exponents that make a valid number of `mantissa`.

    They are consecutive, because ten times a multiple is a multiple too.
    """
    size, form = _value(mantissa.lstrip(b"-")), form.negated if mantissa.startswith(b"-") else form
    if not size:
        return range(1 - 10**EXPONENT_DIGITS, 10**EXPONENT_DIGITS) if form.holds(0) else range(0)
    offset = Decimal(mantissa.decode()).adjusted()
    powers = range(_LEAST_EXPONENT - offset, _GREATEST_EXPONENT - offset + 1)
    powers = powers[: bisect_left(powers, True, key=lambda p: form.is_exceeded_by(size * Fraction(10) ** p))]
    return powers[bisect_left(powers, True, key=lambda p: form.holds(size * Fraction(10) ** p)) :]


def _starts_exponent(written: bytes, powers: Sequence[range]) -> bool:
    """Whether one of the exponents can be spelled with `written` as its start."""
    digits = written[1:] if written[0] in b"+-" else written
    if digits and not digits.isdigit():
        return False
    for missing in range(EXPONENT_DIGITS - len(digits) + 1):
        first = int(digits or 0) * 10**missing
        last = first + 10**missing - 1
        first, last = (-last, -first) if written.startswith(b"-") else (first, last)
        if any(one and first <= one[-1] and one[0] <= last for one in powers):
            return True
    return False
