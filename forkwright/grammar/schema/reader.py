"""Tracks generated JSON through the schema graph, and checks each value when it is complete."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, Self

from jsonpointer import escape
from msgspec import Struct
from msgspec.structs import replace

from forkwright.grammar.quotes import OpenQuote, Source
from forkwright.grammar.reader import END, Delimiter, ValueRead, Violation
from forkwright.grammar.schema import hints
from forkwright.grammar.schema.checks import Checks
from forkwright.grammar.schema.forms import (
    FRACTION_DIGITS,
    Array,
    Form,
    Literals,
    Object,
    SchemaNode,
    String,
    is_quote,
    reachable_forms,
)
from forkwright.grammar.schema.partial_number import DIGITS, PartialNumber

_STRING_STOP = re.compile(rb'["\\]')
_WORD = re.compile(rb"[-+.\w]*")
_IS_CHECKED = attrgetter("checked")
_LONGEST_ESCAPE = len(rb"\u00e9")
_QUOTE, _SPACE = b'"'[0], b" "[0]


class Container(Struct, frozen=True, gc=False):
    """An array or an object that is still open."""

    parent: "Container | None"
    start: int
    nodes: tuple[SchemaNode, ...]
    arrays: tuple[Array, ...]
    objects: tuple[Object, ...]
    """`arrays` and `objects` are the forms that still match the text so far."""
    is_object: bool
    pending_from: int | None
    count: int = 0
    seen: frozenset[Any] = frozenset()
    """An object's names, or a unique array's items."""
    name: str = ""

    @property
    def pointer(self) -> str:
        """The JSON pointer of the member that is being read."""
        step = escape(self.name) if self.is_object else self.count
        return f"{self.parent.pointer if self.parent else ''}/{step}"


class _Ended(Struct, frozen=True):
    """A value that has ended, linked to the one before, so that readers share their history."""

    previous: "_Ended | None"
    container: Container | None
    start: int
    end: int
    is_container: bool
    quote: str | None


class JsonReader(Struct, frozen=True, gc=False):
    """The `Reader` for JSON. It assumes valid syntax, which the matcher guarantees.

    `state` names what comes next ("value", "name", "colon", "after", "done") or what is being read ("in
    string", "in name", "in word").
    """

    checks: Checks | None
    nodes: tuple[SchemaNode, ...]
    """The nodes that the current value may match."""
    container: Container | None = None
    state: str = "value"
    start: int = 0
    """The offset of the current value or name. Between them, the offset of the last delimiter."""
    escaped: bool = False
    number: PartialNumber | None = None
    ended: _Ended | None = None

    def read(self, text: bytes, start: int) -> Self:
        reader, at = self, start
        while at < len(text) and reader.state != "done":
            if reader.state in ("in string", "in name"):
                reader, at = reader._read_string(text, at)
            elif reader.state == "in word":
                reader, at = reader._read_word(text, at)
            elif text[at] == _SPACE:
                at += 1
            else:
                reader = reader._read_delimiter(text, at)
                at += reader.state != "in word"
        if self.checks and self.checks.source:
            reader._check_quote(text, start, self.checks.source)
        return reader

    def check_end(self, text: bytes) -> None:
        if self.state == "in word":
            self._close_value(text + END, len(text), len(text) + 1)

    def verify(self, text: bytes) -> None:
        if self.checks and (reason := self.checks.whole(text)):
            raise Violation(reason, text + END, 0)

    def pending_from(self) -> int | None:
        if self.container and self.container.pending_from is not None:
            return self.container.pending_from
        if self.state in ("name", "in name"):
            # A duplicate name can be fixed by extending it, unless the mask restricts the names.
            assert self.container
            objects = self.container.objects
            may_repeat = any(form.patterned or len(form.tracked) < len(form.optional) for form in objects)
            return self.start if may_repeat else None
        if self.state in ("value", "in string", "in word") and self._is_checked():
            return self.start
        return self.number.pending_from if self.number else None

    def blocked_bytes(self, text: bytes) -> bytes:
        if self.state == "in string" and text[-FRACTION_DIGITS:].isdigit():
            return DIGITS if len(text) - len(text.rstrip(DIGITS)) >= self._most_digits() else b""
        return self.number.blocked_bytes() if self.number else b""

    def offers_escapes(self) -> bool:
        forms = [*self._forms(), *(self.container.objects if self.container else ())]
        return not self.escaped and any(
            isinstance(one, Literals | Object) and one.has_escapes for one in forms
        )

    def in_free_string(self, text: bytes) -> bool:
        if self.state != "in string" or b"\\" in text[-_LONGEST_ESCAPE:] or self.pending_from() is not None:
            return False
        forms = [form for form in self._forms() if "string" in form.kinds]
        return bool(forms) and all(isinstance(form, String) and form.is_free for form in forms)

    def delimiter(self, text: bytes) -> Delimiter | None:
        if self.state not in ("name", "value") or not text or self.start != len(text) - 1:
            return None
        if self.state == "name":
            return Delimiter(text[-1:], may_be_number=False, is_string=True)
        kinds = {kind for form in self._forms() for kind in form.kinds} or {"number"}
        return Delimiter(text[-1:], "number" in kinds, kinds == {"string"})

    def ending_hints(self, text: bytes) -> Iterator[bytes]:
        written = text[self.start :]
        if text.endswith((b",", b":")) and self.state in ("name", "value"):
            yield b" "
        if self.container and self.state not in ("in string", "in name", "colon"):
            yield from (b"}" if self.container.is_object else b"]", b",")
        if self.state in ("name", "in name"):
            assert self.container
            written = written if self.state == "in name" else b""
            yield from hints.names(written, self.container.objects, self.container.seen)
        elif self.state in ("value", "in string", "in word"):
            contains = (
                [node for form in self.container.arrays for node in form.contains] if self.container else []
            )
            forms = [form for node in contains for form in node.forms] + self._forms()
            yield from hints.values(b"" if self.state == "value" else written, forms)

    def without_checks(self) -> Self:
        return replace(self, checks=None)

    def has_quotes(self) -> bool:
        return any(map(is_quote, reachable_forms(self.nodes)))

    def with_source(self, source: Source) -> Self:
        return replace(self, checks=self.checks and dataclasses.replace(self.checks, source=source))

    def open_quote(self, text: bytes) -> OpenQuote | None:
        others = self.beside_quote({"string"}) if self.state == "in string" else None
        return None if others is None else OpenQuote(text[self.start + 1 :], others)

    def beside_quote(self, kinds: set[str]) -> tuple[str, ...] | None:
        """If the current value's forms of these kinds are a quote and listed values, the listed strings."""
        forms = [form for form in self._forms() if form.kinds & kinds]
        if not any(map(is_quote, forms)) or not all(
            is_quote(one) or isinstance(one, Literals) for one in forms
        ):
            return None
        return tuple(str(value) for one in forms if isinstance(one, Literals) for value in one.values)

    def values(self) -> list[ValueRead]:
        values, ended = [], self.ended
        while ended:
            pointer = ended.container.pointer if ended.container else ""
            values.append(ValueRead(pointer, ended.start, ended.end, ended.is_container, ended.quote))
            ended = ended.previous
        return values[::-1]

    def _check_quote(self, text: bytes, start: int, source: Source) -> None:
        """The ban ends at the first byte that leaves the source, and so covers every token with that byte."""
        if (quote := self.open_quote(text)) and not source.continues(quote):
            content = self.start + 1
            ends = range(max(start, content) + 1, len(text) + 1)
            end = next(end for end in ends if not source.continues(quote._replace(written=text[content:end])))
            raise Violation("the quote does not stand in the source", text[:end], content)

    def _forms(self) -> list[Form]:
        nodes = self.nodes
        return nodes[0].forms if len(nodes) == 1 else [form for node in nodes for form in node.forms]

    def _is_checked(self) -> bool:
        return any(map(_IS_CHECKED, self.nodes))

    def _most_digits(self) -> float:
        """The cap on consecutive digits in the current string."""
        forms = (form for form in self._forms() if "string" in form.kinds)
        return max(
            (form.most_digits if isinstance(form, String) else math.inf for form in forms), default=math.inf
        )

    def _read_string(self, text: bytes, at: int) -> tuple[Self, int]:
        if self.escaped:
            return replace(self, escaped=False), at + 1
        if not (stop := _STRING_STOP.search(text, at)):
            return self, len(text)
        end = stop.end()
        if text[end - 1] != _QUOTE:
            return replace(self, escaped=True), end
        if self.state == "in name":
            return self._close_name(text, end), end
        return self._close_value(text, end, end), end

    def _read_word(self, text: bytes, at: int) -> tuple[Self, int]:
        """Read a number, true, false or null, whose end is known only from the byte after it."""
        word = _WORD.match(text, at)
        assert word
        end = word.end()
        is_number = text[self.start] in b"-" + DIGITS
        number = PartialNumber(self.start, text[self.start : end], self._forms()) if is_number else None
        if number and number.is_infinite:
            raise Violation("the number is too large for a float", text[:end], end)
        if end == len(text):
            return replace(self, number=number), end
        return replace(self, number=None)._close_value(text, end, end + 1), end

    def _read_delimiter(self, text: bytes, at: int) -> Self:
        match text[at : at + 1]:
            case b'"':
                return replace(self, state="in name" if self.state == "name" else "in string", start=at)
            case b"{" | b"[" as bracket:
                return self._open(at, is_object=bracket == b"{")
            case b"}" | b"]":
                return self._close_container(text, at + 1)
            case b",":
                return self._next_part(text, at)
            case b":":
                return replace(self, state="value", start=at)
            case _:
                return replace(self, state="in word", start=at)

    def _open(self, at: int, is_object: bool) -> Self:
        forms = self._forms() if not any(node.lists_containers for node in self.nodes) else []
        arrays = tuple(form for form in forms if isinstance(form, Array) and not is_object)
        objects = tuple(form for form in forms if isinstance(form, Object) and is_object)
        container = Container(self.container, at, self.nodes, arrays, objects, is_object, self.pending_from())
        items = tuple(form.item(0) for form in arrays)
        return replace(
            self, container=container, nodes=items, state="name" if is_object else "value", start=at
        )

    def _next_part(self, text: bytes, at: int) -> Self:
        container = self.container
        assert container
        if not container.is_object:
            items = tuple(dict.fromkeys(form.item(container.count) for form in container.arrays))
            return replace(self, nodes=items, state="value", start=at)
        if (
            self.checks
            and container.objects
            and all(container.count >= form.capacity for form in container.objects)
        ):
            raise Violation("the object has too many properties", text[: at + 1], at + 1)
        return replace(self, state="name", start=at)

    def _close_name(self, text: bytes, end: int) -> Self:
        container = self.container
        assert container
        name = _string(text[self.start : end])
        if self.checks and (reason := self.checks.name(name, container.seen, container.objects)):
            raise Violation(reason, text[:end], self.start + 1)
        options = {form: [node for node in form.member(name) if node.forms] for form in container.objects}
        nodes = tuple(dict.fromkeys(node for nodes in options.values() for node in nodes))
        objects = tuple(form for form, nodes in options.items() if nodes)
        container = replace(container, objects=objects, seen=container.seen | {name}, name=name)
        return replace(self, container=container, nodes=nodes, state="colon")

    def _close_container(self, text: bytes, end: int) -> Self:
        container = self.container
        assert container
        if (
            self.checks
            and container.objects
            and all(container.count < form.least for form in container.objects)
        ):
            raise Violation("the object has too few properties", text[:end], end)
        value = replace(self, container=container.parent, nodes=container.nodes, start=container.start)
        return value._close_value(text, end, end)

    def _close_value(self, text: bytes, end: int, known: int) -> Self:
        """Check and finish the value that ends at `end`. A failure bans the text up to `known`."""
        container, value = self.container, text[self.start : end]
        content = self.start + (value[0] in b'"[{')
        if self.checks and self._is_checked() and (reason := self.checks.value(value, self.nodes)):
            raise Violation(reason, text[:known], content)
        quote = _string(value) if value[0] == _QUOTE and any(map(is_quote, self._forms())) else None
        ended = _Ended(self.ended, container, self.start, end, value[0] in b"[{", quote)
        if container is None:
            return replace(self, state="done", ended=ended)
        if len(container.objects) > 1 and value[0] == _QUOTE:
            container = _narrow_by_tag(container, _string(value))
        seen = container.seen
        if self.checks and container.arrays and all(form.unique for form in container.arrays):
            if (item := self.checks.identity(value)) in seen:
                raise Violation("the array repeats an item (uniqueItems)", text[:known], content)
            seen |= {item}
        return replace(
            self,
            container=replace(container, count=container.count + 1, seen=seen),
            state="after",
            ended=ended,
        )


def _string(text: bytes) -> str:
    quoted = text.decode(errors="replace")
    return str(json.loads(quoted, strict=False)) if "\\" in quoted else quoted[1:-1]


def _narrow_by_tag(container: Container, tag: str) -> Container:
    """Narrow a tagged union: keep the object forms whose current property allows the string `tag`."""

    def holds(form: Form) -> bool:
        return isinstance(form, String) or (isinstance(form, Literals) and tag in form.values)

    objects = tuple(
        one
        for one in container.objects
        if any(holds(form) for node in one.member(container.name) for form in node.forms)
    )
    return replace(container, objects=objects)
