"""Limits the digits that may extend a JSON number, and finds short numbers for ending hints."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction

from forkwright.grammar.schema.forms import MAX_DIGITS, Form, Literals, Number, String

DIGITS = b"0123456789"

_EXPONENT_DIGITS = 3


def blocked_digits(written: bytes, forms: Sequence[Form]) -> bytes:
    """The digits that must not follow `written`.

    They would exceed the digit cap, overflow a float, or lead to no valid value where the mask is
    approximate.
    """
    run = len(written) - len(written.rstrip(DIGITS))
    if b"e" in written.lower():
        return (
            DIGITS
            if run >= _EXPONENT_DIGITS
            else bytes(d for d in DIGITS if is_infinite(written + bytes([d])))
        )
    count = len(written.translate(None, b"-."))
    if run and count >= MAX_DIGITS and count >= max(map(_digits_needed, forms), default=0):
        return DIGITS
    rough = (form.is_wide() or (form.whole and form.multiple) for form in forms if isinstance(form, Number))
    if any(rough) and b"." not in written:
        return bytes(d for d in DIGITS if not any(_can_start(written + bytes([d]), form) for form in forms))
    return b""


def blocked_digits_in_string(written: bytes, forms: Sequence[Form]) -> bytes:
    """The digits that must not follow `written`, a string whose run of digits may have reached its cap."""
    caps = (
        form.most_digits if isinstance(form, String) else math.inf for form in forms if "string" in form.kinds
    )
    return DIGITS if len(written) - len(written.rstrip(DIGITS)) >= max(caps, default=math.inf) else b""


def is_infinite(written: bytes) -> bool:
    has_exponent = written[-1:].isdigit() and b"e" in written.lower()
    return has_exponent and math.isinf(float(written))


def short_numbers(form: Number) -> Iterator[bytes]:
    """A few short numbers near zero, integers first. Most of them, but not all, satisfy the form."""
    nearest = Fraction(str(min(max(0, form.low.value), form.high.value)))
    if form.multiple:
        steps = [Fraction(form.multiple.numerator), form.multiple]
    else:
        steps = [Fraction(1, 10**places) for places in range(1 if form.whole else 4)]
    for step in steps:
        for offset in (0, 1, -1, 2):
            if form.low.value <= (value := (round(nearest / step) + offset) * step) <= form.high.value:
                yield _positional(value)
    yield _positional(nearest)


def _positional(value: Fraction) -> bytes:
    return (str(value) if value.denominator == 1 else format(Decimal(repr(float(value))), "f")).encode()


def _digits_needed(form: Form) -> int:
    numbers: list[object] = []
    if isinstance(form, Literals):
        numbers += form.values
    elif isinstance(form, Number):
        # A large bound on a non-integer needs no extra digits, since an exponent can reach it.
        bounds = [form.low.value, form.high.value]
        numbers += [bound for bound in bounds if form.whole or abs(bound) < 1]
        numbers += [max(form.low.value, -form.high.value, 0), form.multiple]
    finite = (
        Fraction(str(n))
        for n in numbers
        if type(n) in (int, float, Fraction) and n not in (math.inf, -math.inf)
    )
    return max((len(_positional(number)) + 1 for number in finite), default=0)


def _can_start(written: bytes, form: Form) -> bool:
    if isinstance(form, Literals):
        return any(text.encode().startswith(written) for text in form.texts)
    if not isinstance(form, Number):
        return False
    low, high = (
        (-form.high.value, -form.low.value) if written[0] == ord("-") else (form.low.value, form.high.value)
    )
    step = form.multiple.numerator if form.whole and form.multiple else 1
    first, scale = abs(int(written)), 1
    cap = 10 ** max(MAX_DIGITS, _digits_needed(form))
    while first * scale <= min(high, cap - 1):
        if (first + 1) * scale > low:
            least = -(-math.floor(max(first * scale, low)) // step) * step
            if least < (first + 1) * scale and least <= high:
                return True
        if not first:
            break
        scale *= 10
    return False
