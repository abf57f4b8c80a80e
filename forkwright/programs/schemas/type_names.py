"""Names a type in a file, and finds it again without importing anything."""

import sys
from collections import abc
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import Annotated, Any, NewType, Union, get_args, get_origin

import msgspec

_CONTAINERS = {each.__name__: each for each in (list, tuple, set, frozenset, dict)}
_CONCRETE = {abc.Sequence: list, abc.MutableSequence: list, abc.Mapping: dict, abc.Set: frozenset}
_WORDS = {"None": NoneType, "...": Ellipsis}


class TypeName(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    """`module:class`, a container's name, `|`, `None`, `...`, or `Any` for whatever else."""
    arguments: tuple["TypeName", ...] = ()

    @classmethod
    def of(cls, annotation: Any) -> "TypeName":
        if isinstance(annotation, TypeName):
            return annotation
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return cls.of(arguments[0])
        if origin in (Union, UnionType):
            return cls("|", tuple(map(cls.of, arguments)))
        if isinstance(annotation, NewType):
            return cls.of(annotation.__supertype__)
        if (origin := _CONCRETE.get(origin, origin)) in _CONTAINERS.values():
            return cls(origin.__name__, tuple(map(cls.of, arguments)))
        if isinstance(annotation, type) and annotation not in (Any, NoneType):
            return cls(f"{annotation.__module__}:{annotation.__qualname__}")
        return cls(next((word for word, meaning in _WORDS.items() if meaning is annotation), "Any"))

    def find(self) -> Any:
        """The type, with `Any` for each class that this process has not defined."""
        arguments = tuple(each.find() for each in self.arguments)
        if arguments and self.name == "|":
            return reduce(or_, arguments)
        if arguments and self.name in _CONTAINERS:
            return _CONTAINERS[self.name][arguments]
        return _WORDS.get(self.name) or _defined_class(self.name)


def _defined_class(name: str) -> Any:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for step in path.split("."):
        # Not `getattr`, with which a lazy module would import.
        found = getattr(found, "__dict__", {}).get(step)
    return found if isinstance(found, type) else Any
