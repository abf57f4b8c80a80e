"""Suggests short ways to finish a JSON value or property name. The caller must validate them."""

import json
from collections.abc import Iterator, Sequence, Set
from fractions import Fraction

from forkwright.grammar.reader import remainders, suffixes
from forkwright.grammar.schema.formats import FORMAT_EXAMPLES
from forkwright.grammar.schema.forms import Array, Form, Literals, Number, Object, String, positional
from forkwright.grammar.schema.partial_number import PartialNumber

_FILLER = b"a"


def values(written: bytes, forms: Sequence[Form]) -> Iterator[bytes]:
    if written.startswith(b'"') and not written.endswith(b"\\"):
        yield b'"'
    for form in forms:
        match form:
            case Literals():
                yield from remainders(written, [text.encode() for text in form.texts])
            case Number() if written[:1] in b"-0123456789":
                yield from _number_endings(written, form)
            case String() if written.startswith(b'"'):
                yield from _string_endings(written, form)
            case String() | Array() | Object() if not written:
                yield {String: b'"', Array: b"[", Object: b"{"}[type(form)]


def names(written: bytes, forms: Sequence[Object], seen: Set[str]) -> Iterator[bytes]:
    for form in forms:
        missing = set(form.required) - seen
        yield from remainders(written, [_quoted(name) for name in form.members if name in missing])
    if written and not written.endswith(b"\\"):
        yield b'"'
    for form in forms:
        unused = [name for name, node in form.members.items() if node.forms and name not in seen]
        unused.sort(key=lambda name: len(name) + form.members[name].cost)
        yield from remainders(written, [_quoted(name) for name in unused])
        if written:
            yield from (
                suffix + b'"' for suffix in suffixes([_content(one.example) for one, _ in form.patterned])
            )
    if not written:
        yield b'"'


def _number_endings(written: bytes, form: Number) -> Iterator[bytes]:
    _, has_exponent, exponent = written.lower().partition(b"e")
    if not has_exponent:
        yield from remainders(written, list(_short_numbers(form)))
    elif powers := PartialNumber(0, written, [form]).exponents(form):
        yield from remainders(exponent, [b"%d" % min(max(0, powers[0]), powers[-1])])


def _short_numbers(form: Number) -> Iterator[bytes]:
    """A few short numbers near zero, integers first. Most of them, but not all, satisfy the form."""
    nearest = Fraction(str(min(max(0, form.low.value), form.high.value)))
    if form.multiple:
        steps = [Fraction(form.multiple.numerator), form.multiple]
    else:
        steps = [Fraction(1, 10**places) for places in range(1 if form.whole else 4)]
    for step in steps:
        for offset in (0, 1, -1, 2):
            if form.low.value <= (value := (round(nearest / step) + offset) * step) <= form.high.value:
                yield positional(value)
    yield positional(nearest)


def _string_endings(written: bytes, form: String) -> Iterator[bytes]:
    examples = [_content(pattern.example) for pattern in form.patterns]
    examples += [FORMAT_EXAMPLES[name].encode() for name in form.formats if name in FORMAT_EXAMPLES]
    yield from (suffix + b'"' for suffix in suffixes(examples))
    if (missing := form.least - len(written[1:].decode(errors="ignore"))) > 0:
        for example in [*examples, b""]:
            padding = max(missing - len(example), 0)
            yield example + (example[-1:] or _FILLER) * padding + b'"'
            yield (example[:1] or written[1:][-1:]) * padding + example + b'"'


def _quoted(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False).encode()


def _content(text: str) -> bytes:
    return _quoted(text)[1:-1]
