"""Symbolic values for arguments and generated values. Uses that cannot be compiled raise `CompileError`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from msgspec.structs import replace

from forkwright.programs.compiled import annotations
from forkwright.programs.compiled.placeholders import ADVICE, SENTINEL, Member, Placeholders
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

    placeholders: Placeholders
    made: list["SymbolInfo"] = field(default_factory=list)
    refusal: CompileError | None = None
    """The first error, kept so that it is raised even if the program catches it."""

    def make(self, label: str, reference: Reference, annotation: Any) -> Any:
        self.made.append(info := SymbolInfo(self, label, reference, annotation))
        if annotations.is_text(annotation) or annotations.is_unknown(annotation):
            return TextSymbol(info, self.placeholders.make(reference))
        return Symbol(info)

    def refuse(self, problem: str, advice: str = ADVICE) -> NoReturn:
        self.refusal = self.refusal or CompileError(f"{problem}. {advice}")
        raise self.refusal


@dataclass(frozen=True)
class SymbolInfo:
    """A symbol's source and type, kept apart so that these attributes cannot shadow a user's fields."""

    symbols: Symbols
    label: str
    reference: Reference
    annotation: Any
    is_whole: bool = True
    """Whether the symbol is the value itself. False for text that contains it, and for a list member."""

    def refuse(self, action: str) -> NoReturn:
        source = self.reference.source
        fix = f"Fix the argument, as in compile({source}=...). Or: " if isinstance(source, str) else ""
        problem = f"A compiled program cannot {action} {self.label}, which is not known until it runs"
        self.symbols.refuse(problem, fix + ADVICE)

    def text(self, content: str) -> "TextSymbol":
        return TextSymbol(SymbolInfo(self.symbols, self.label, self.reference, str, is_whole=False), content)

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
        placeholders = self.symbols.placeholders
        info = SymbolInfo(self.symbols, f"an item of {self.label}", self.reference, str, is_whole=False)
        return [
            ListMember(info, placeholders.make(Member(self.reference, i)))
            for i in range(placeholders.list_length)
        ]

    def _part(self, label: str, key: str | int, annotation: Any) -> Any:
        return self.symbols.make(label, replace(self.reference, path=(*self.reference.path, key)), annotation)


class Symbol:
    _info_: SymbolInfo

    # Not `__init__`, which `str(symbol)` would call again on the symbol that `__str__` returns.
    def __new__(cls, info: SymbolInfo) -> Self:
        symbol = object.__new__(cls)
        symbol._info_ = info
        return symbol

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._info_.attribute(name)

    def __getitem__(self, key: Any) -> Any:
        return self._info_.item(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._info_.members())

    def __format__(self, specification: str) -> str:
        info = self._info_
        if specification:
            info.refuse(f"apply the format {specification!r} to")
        if isinstance(self, str) and annotations.is_text(info.annotation):
            return self
        return info.text(info.symbols.placeholders.make(info.formatted()))

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        """Safe to print. If it ends up in a prompt, the sentinel in it makes compilation fail."""
        return f"<{SENTINEL}{self._info_.label}>"

    def __add__(self, other: Any) -> Any:
        self._info_.refuse("use + on")

    __radd__ = __add__

    def __deepcopy__(self, memo: object = None) -> "Symbol":
        return self

    __copy__ = __deepcopy__


class TextSymbol(Symbol, str):
    """A symbol that is a real `str`, since `str.join` accepts nothing else."""

    def __new__(cls, info: SymbolInfo, content: str) -> Self:
        symbol = str.__new__(cls, content)
        symbol._info_ = info
        return symbol

    def __add__(self, other: Any) -> Any:
        return self._info_.text(str.__add__(self, other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return self._info_.text(str.__add__(other, self)) if isinstance(other, str) else NotImplemented


class ListMember(TextSymbol):
    """An item of a list of unknown length. It can only be passed to `str.join`."""

    def __format__(self, specification: Any) -> NoReturn:
        self._info_.refuse("do anything but str.join with")

    __add__ = __radd__ = __format__


def _refusal(action: str) -> Callable[..., NoReturn]:
    def refuse(symbol: Symbol, *arguments: object) -> NoReturn:
        symbol._info_.refuse(action)

    return refuse


for _action, _names in _REFUSED.items():
    for _name in _names.split():
        setattr(Symbol, f"__{_name}__", _refusal(_action))
