"""Suggests short ways to finish a JSON value or property name. The caller must validate them."""

import json
from collections.abc import Iterator, Sequence, Set

from forkwright.grammar.reader import remainders, suffixes
from forkwright.grammar.schema.formats import FORMAT_EXAMPLES
from forkwright.grammar.schema.forms import Array, Form, Literals, Number, Object, String
from forkwright.grammar.schema.numbers import short_numbers

_FILLER = b"a"


def values(written: bytes, forms: Sequence[Form]) -> Iterator[bytes]:
    if written.startswith(b'"') and not written.endswith(b"\\"):
        yield b'"'
    for form in forms:
        match form:
            case Literals():
                yield from remainders(written, [text.encode() for text in form.texts])
            case Number():
                yield from remainders(written, list(short_numbers(form)))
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
