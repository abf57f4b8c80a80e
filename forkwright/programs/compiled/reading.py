"""Decodes a compiled program, and validates all of it before any of it runs."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import msgspec

from forkwright.programs.compiled.replay import part_of
from forkwright.programs.compiled.values import Completer
from forkwright.protocol import compiled
from forkwright.protocol.errors import InputError

MAX_OPERATIONS = 10_000
MAX_BRANCHES = 1024
MAX_DEPTH = 32
"""The limit on nested forks."""

_Defined = ChainMap[tuple[str, str | int], int]
"""The states and values that a step may use. A state maps to its fork depth."""


def read_compiled(data: Any, max_fan_out: int) -> compiled.Compiled:
    if not isinstance(data, dict) or "version" not in data:
        raise InputError("The program must be what program.compile() returned: an object with a version")
    if data["version"] != compiled.VERSION:
        raise InputError(
            f"The program has version {data['version']!r:.20}; this server reads version {compiled.VERSION}"
        )
    try:
        program = msgspec.convert(data, compiled.Compiled)
    except msgspec.ValidationError as error:
        raise InputError(f"Bad compiled program: {error!s:.300}") from None
    names, required = program.arguments.get("properties"), program.arguments.get("required")
    if not (isinstance(names, dict) and isinstance(required, list) and all(type(n) is str for n in required)):
        raise InputError("Bad compiled program: the schema of its arguments needs properties and required")
    defined = _Defined({("state", 0): 0, **{("value", name): 0 for name in names}})
    _Checker(max_fan_out).check(program.operations, defined)
    _use_values(program.result, defined)
    return program


class _Checker:
    def __init__(self, max_fan_out: int) -> None:
        self._max_fan_out = max_fan_out
        self._operations = 0
        self._branches = 0
        self._ever_defined: set[tuple[str, int]] = {("state", 0)}

    def check(self, steps: tuple[compiled.Step, ...], defined: _Defined) -> None:
        self._operations += len(steps)
        _check_limit(self._operations, MAX_OPERATIONS, "operations")
        for step in steps:
            if isinstance(step, compiled.TogetherStep):
                self._check_lanes(step, defined)
            else:
                self._check_step(step, defined)

    def _check_lanes(self, step: compiled.TogetherStep, defined: _Defined) -> None:
        _check_limit(len(step.lanes), self._max_fan_out, "sub-programs in one map")
        self._operations += len(step.lanes)
        views = [defined.new_child() for _ in step.lanes]
        for lane, view in zip(step.lanes, views, strict=True):
            self.check(lane, view)
        for view in views:
            defined.update(view.maps[0])

    def _check_step(self, step: compiled.StateStep, defined: _Defined) -> None:
        depth = _use(defined, "state", step.state)
        _use_values(step, defined)
        match step:
            case compiled.ForkStep(branches=branches):
                self._branches += len(branches)
                _check_limit(len(branches), self._max_fan_out, "branches in one fork")
                _check_limit(self._branches, MAX_BRANCHES, "branches")
                _check_limit(depth + 1, MAX_DEPTH, "levels of forks")
                for branch in branches:
                    self._define(defined, "state", branch, depth + 1)
            case compiled.EnterStep(inner=inner):
                self._define(defined, "state", inner, depth)
            case compiled.ReadStep(value=value):
                self._define(defined, "value", value)
            case compiled.AdoptStep(branch=branch):
                _use(defined, "state", branch)
            case compiled.GenStep():
                part_of(step, Completer())

    def _define(self, defined: _Defined, kind: str, number: int, depth: int = 0) -> None:
        if (kind, number) in self._ever_defined:
            raise InputError(f"Bad compiled program: {kind} {number} is made twice")
        self._ever_defined.add((kind, number))
        defined[kind, number] = depth


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"A compiled program may have {limit} {what}, and this one has more")


def _use(defined: _Defined, kind: str, name: str | int) -> int:
    if (kind, name) not in defined:
        raise InputError(f"Bad compiled program: {kind} {name!r:.60} is used before it is made")
    return defined[kind, name]


def _use_values(node: object, defined: _Defined) -> None:
    for reference in _references(node):
        _use(defined, "value", reference.source)


def _references(node: object) -> Iterator[compiled.Reference]:
    if isinstance(node, compiled.Reference):
        yield node
    elif isinstance(node, compiled.ObjectExpression):
        yield from _references(tuple(node.fields.values()))
    elif isinstance(node, msgspec.Struct):
        yield from _references(msgspec.structs.astuple(node))
    elif isinstance(node, tuple):
        for child in node:
            yield from _references(child)
