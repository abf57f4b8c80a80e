"""Which digits a number may go on with, and which numbers are short."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction

from forkwright.grammar.schema.forms import MAX_DIGITS, Form, Literals, Number, String

DIGITS = b"0123456789"

_EXPONENT_DIGITS = 3


def barred_digits(written: bytes, forms: Sequence[Form]) -> bytes:
    """The digits that would run past the cap, to infinity, or to no number that masks hold only roughly."""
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


def barred_in_string(written: bytes, forms: Sequence[Form]) -> bytes:
    """The same cap on a number that a pattern or a format puts inside a string."""
    caps = (
        form.most_digits if isinstance(form, String) else math.inf for form in forms if "string" in form.kinds
    )
    return DIGITS if len(written) - len(written.rstrip(DIGITS)) >= max(caps, default=math.inf) else b""


def is_infinite(written: bytes) -> bool:
    has_exponent = written[-1:].isdigit() and b"e" in written.lower()
    return has_exponent and math.isinf(float(written))


def short_numbers(form: Number) -> Iterator[bytes]:
    """A few numbers near zero, whole ones first, most of which the form holds."""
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
        # A far bound on a fraction needs none: an exponent reaches it.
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
