"""Rules for JSON objects, whose required keys keep their order while the others may come anywhere."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from forkwright.grammar.schema.forms import Object
from forkwright.grammar.schema.lark.definitions import Definitions, repeated

_MOST_EARLY_UNDECLARED = 8
"""The cap on undeclared keys before the last required one.

A model that does not know the required keys would otherwise invent others until its tokens run out.
"""


class Members(NamedTuple):
    """The expressions for an object's `"name": value` pairs, and for its punctuation."""

    declared: dict[str, str]
    undeclared: str | None
    comma: str
    opening: str = '"{"'
    closing: str = '"}"'


def object_options(form: Object, members: Members, definitions: Definitions) -> list[str]:
    has_free_order = (
        form.optional or len(form.sequences) > 1 or (members.undeclared and form.mixes_undeclared)
    )
    if not has_free_order:
        return _in_order(form, members)
    options = [f"{members.opening} {members.closing}"] * (not form.required and not form.least)
    if form.most:
        options.append(f"{members.opening} {_FreeOrder(form, members).define(definitions)}")
    return options


def _in_order(form: Object, members: Members) -> list[str]:
    pairs = [members.declared[name] for sequence in form.sequences for name in sequence]
    options = [f"{members.opening} {members.closing}"] * (not pairs and not form.least)
    if not pairs and members.undeclared and form.most:
        pairs = [members.undeclared]
    if not pairs:
        return options
    least, most = max(form.least - len(pairs), 0), form.most - len(pairs)
    others = repeated(f"{members.comma} {members.undeclared}", least, most) if members.undeclared else ""
    return [*options, f"{members.opening} {f' {members.comma} '.join(pairs)} {others} {members.closing}"]


class _FreeOrder:
    """A pair of llguidance's parametric rules, whose 64-bit parameter records the keys written so far.

    The parameter has a bit for each tracked optional key, then a counter for each sequence of required keys,
    then a counter of undeclared keys.
    """

    def __init__(self, form: Object, members: Members) -> None:
        self._form = form
        self._members = members
        self._used_bits = len(form.tracked)
        self._counters = [self._new_counter(len(sequence)) for sequence in form.sequences]
        self._has_required = _all(
            *(
                f"eq({counter}, {len(names)})"
                for counter, names in zip(self._counters, form.sequences, strict=True)
            )
        )

    def define(self, definitions: Definitions) -> str:
        """Define the rules, and return the expression for all that follows the opening brace."""
        pair, rest = definitions.new_name(), definitions.new_name()
        comma, closing = self._members.comma, self._members.closing
        definitions.define(
            f"{pair}::_", (_when(f"{one} {rest}::{state}", test) for one, state, test in self._pairs())
        )
        definitions.define(
            f"{rest}::_", [_when(closing, self._may_close()), _when(f"{comma} {pair}::_", self._has_more())]
        )
        return f"{pair}::0x0"

    def _pairs(self) -> Iterator[tuple[str, str, str]]:
        """Each pair that may come next, with the parameter after it and the condition for it."""
        form, declared, undeclared = self._form, self._members.declared, self._members.undeclared
        for counter, names in zip(self._counters, form.sequences, strict=True):
            for index, name in enumerate(names):
                yield declared[name], f"incr({counter})", f"eq({counter}, {index})"
        has_room = self._count("lt", form.most) if form.most < form.declared_count else ""
        for bit, name in enumerate(form.tracked):
            yield declared[name], f"set_bit({bit})", _all(f"bit_clear({bit})", has_room)
        for name in form.optional[len(form.tracked) :]:
            yield declared[name], "_", ""
        if undeclared and form.mixes_undeclared:
            counter = self._new_counter(_MOST_EARLY_UNDECLARED)
            yield (
                undeclared,
                f"incr({counter})",
                f"or({self._has_required}, lt({counter}, {_MOST_EARLY_UNDECLARED}))",
            )
        elif undeclared:
            yield undeclared, "_", self._has_required

    def _may_close(self) -> str:
        needs_optional = self._tracks_every_key() and self._form.least > len(self._form.required)
        return _all(self._has_required, self._count("ge", self._form.least) if needs_optional else "")

    def _has_more(self) -> str:
        form = self._form
        most = min(form.most, form.declared_count if self._tracks_every_key() else math.inf)
        if most > len(form.required) + len(form.tracked):
            return ""
        return f"not({_all(self._has_required, self._count('ge', most)) or 'true'})"

    def _tracks_every_key(self) -> bool:
        return not self._members.undeclared and self._form.tracked == self._form.optional

    def _count(self, comparison: str, total: float) -> str:
        """Compare the count of tracked optional keys with what `total` leaves beside the required ones."""
        form = self._form
        if not form.tracked:
            return ""
        count = min(total - len(form.required), len(form.tracked))
        return f"bit_count_{comparison}([0:{len(form.tracked)}], {count})"

    def _new_counter(self, most: int) -> str:
        start, self._used_bits = self._used_bits, self._used_bits + most.bit_length()
        return f"[{start}:{self._used_bits}]"


def _all(*conditions: str) -> str:
    """The conjunction of the conditions. The empty string is always true."""
    first, *others = [condition for condition in conditions if condition] or [""]
    return f"and({first}, {_all(*others)})" if others else first


def _when(option: str, condition: str) -> str:
    return f"{option} %if {condition}" if condition else option
