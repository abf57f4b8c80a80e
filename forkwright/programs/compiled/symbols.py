"""Stand-ins for arguments and generated values. They allow what can be compiled, and refuse the rest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from msgspec.structs import replace

from forkwright.programs.compiled import annotations
from forkwright.programs.compiled.placeholders import ADVICE, SIGIL, Member, Placeholders
from forkwright.protocol.compiled import Formatted, Reference
from forkwright.protocol.errors import CompileError

_REFUSED = {
    "branch on": "bool",
    "compare": "eq ne lt le gt ge hash",
    "search": "contains",
    "take the length of": "len reversed",
    "count with": "int float index round neg pos abs invert",
    "calculate with": "sub mul truediv floordiv mod pow and or xor rsub rmul rtruediv rfloordiv rand ror",
    "change": "setitem delitem",
    "call": "call",
}


@dataclass
class Symbols:
    """The symbols of one trace."""

    markers: Placeholders
    made: list["Facts"] = field(default_factory=list)
    refusal: CompileError | None = None
    """Kept, because the program might catch it."""

    def make(self, label: str, reference: Reference, annotation: Any) -> Any:
        self.made.append(facts := Facts(self, label, reference, annotation))
        if annotations.is_text(annotation) or annotations.is_unknown(annotation):
            return TextSymbol(facts, self.markers.make(reference))
        return Symbol(facts)

    def refuse(self, problem: str, advice: str = ADVICE) -> NoReturn:
        self.refusal = self.refusal or CompileError(f"{problem}. {advice}")
        raise self.refusal


@dataclass(frozen=True)
class Facts:
    """All that is known of a symbol. It is kept apart so that no name of ours hides a field's."""

    symbols: Symbols
    label: str
    reference: Reference
    annotation: Any
    is_whole: bool = True
    """False for text that merely holds the value, and for a list's member."""

    def refuse(self, deed: str) -> NoReturn:
        source = self.reference.source
        fix = f"Fix the argument, as in compile({source}=...). Or: " if isinstance(source, str) else ""
        problem = f"A compiled program cannot {deed} {self.label}, which is not known until it runs"
        self.symbols.refuse(problem, fix + ADVICE)

    def text(self, content: str) -> "TextSymbol":
        return TextSymbol(Facts(self.symbols, self.label, self.reference, str, is_whole=False), content)

    def formatted(self) -> Formatted:
        members = annotations.alternatives(self.annotation)
        if not all(annotations.is_enum(one) or annotations.prints_as_json(one) for one in members):
            self.refuse("write out, other than field by field,")
        labels = [(item.value, format(item)) for one in members if annotations.is_enum(one) for item in one]
        return Formatted(replace(self.reference, labels=(*self.reference.labels, *labels)))

    def attribute(self, name: str) -> Any:
        label, annotation = f"{self.label}.{name}", annotations.bare(self.annotation)
        if annotations.is_enum(annotation) and name == "name":
            labels = tuple((item.value, item.name) for item in annotation)
            return self.symbols.make(label, replace(self.reference, labels=labels), str)
        if annotations.is_enum(annotation) and name == "value":
            is_text = all(isinstance(item.value, str) for item in annotation)
            return self.symbols.make(label, self.reference, str if is_text else Any)
        if name not in (fields := annotations.attributes(annotation)):
            self.refuse(f"use .{name} of")
        return self._part(label, *fields[name])

    def item(self, key: object) -> Any:
        if not (type(key) is int or type(key) is str):
            self.refuse("slice" if isinstance(key, slice) else "look up anything but a constant in")
        if (annotation := annotations.item(self.annotation, key)) is None:
            self.refuse(f"take [{key!r}] of")
        return self._part(f"{self.label}[{key!r}]", key, annotation)

    def members(self) -> list["ListMember"]:
        annotation = annotations.item(self.annotation, 2**31)
        if not (annotations.is_text(annotation) or annotations.is_unknown(annotation)):
            self.refuse("loop over")
        markers = self.symbols.markers
        facts = Facts(self.symbols, f"an item of {self.label}", self.reference, str, is_whole=False)
        return [
            ListMember(facts, markers.make(Member(self.reference, i))) for i in range(markers.list_length)
        ]

    def _part(self, label: str, key: str | int, annotation: Any) -> Any:
        return self.symbols.make(label, replace(self.reference, path=(*self.reference.path, key)), annotation)


class Symbol:
    _facts_: Facts

    # Not `__init__`, which `str(symbol)` would call again on what it gets.
    def __new__(cls, facts: Facts) -> Self:
        symbol = object.__new__(cls)
        symbol._facts_ = facts
        return symbol

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._facts_.attribute(name)

    def __getitem__(self, key: Any) -> Any:
        return self._facts_.item(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._facts_.members())

    def __format__(self, specification: str) -> str:
        facts = self._facts_
        if specification:
            facts.refuse(f"apply the format {specification!r} to")
        if isinstance(self, str) and annotations.is_text(facts.annotation):
            return self
        return facts.text(facts.symbols.markers.make(facts.formatted()))

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        """Harmless to print. In a prompt, its sigil gives it away."""
        return f"<{SIGIL}{self._facts_.label}>"

    def __add__(self, other: Any) -> Any:
        self._facts_.refuse("use + on")

    __radd__ = __add__

    def __deepcopy__(self, memo: object = None) -> "Symbol":
        return self

    __copy__ = __deepcopy__


class TextSymbol(Symbol, str):
    """A real string, since `str.join` takes nothing else."""

    def __new__(cls, facts: Facts, content: str) -> Self:
        symbol = str.__new__(cls, content)
        symbol._facts_ = facts
        return symbol

    def __add__(self, other: Any) -> Any:
        return self._facts_.text(str.__add__(self, other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return self._facts_.text(str.__add__(other, self)) if isinstance(other, str) else NotImplemented


class ListMember(TextSymbol):
    """Anything done to one member would have to be done to an unknown number."""

    def __format__(self, specification: Any) -> NoReturn:
        self._facts_.refuse("do anything but str.join with")

    __add__ = __radd__ = __format__


def _refusal(deed: str) -> Callable[..., NoReturn]:
    def refuse(symbol: Symbol, *arguments: object) -> NoReturn:
        symbol._facts_.refuse(deed)

    return refuse


for _deed, _names in _REFUSED.items():
    for _name in _names.split():
        setattr(Symbol, f"__{_name}__", _refusal(_deed))
