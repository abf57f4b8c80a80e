"""What an extraction is asked for, and the prompt that asks it."""

import json
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from forkwright.programs import parts
from forkwright.programs.schemas.data import to_data
from forkwright.programs.schemas.navigation import (
    allows_null,
    applied,
    item_schemas,
    leaves,
    listed,
    member_schemas,
    properties,
)
from forkwright.programs.schemas.value_types import value_type_of
from forkwright.programs.state import State
from forkwright.protocol.errors import Error, GrammarError, InputError
from forkwright.protocol.operations import JsonSchema
from forkwright.protocol.sampling import Sampling

T = TypeVar("T")

MAX_EXAMPLES = 10_000
_DEFAULTS = Sampling(temperature=0.0, max_tokens=1024)


class Example(NamedTuple):
    text: str
    value: Any
    """As JSON data."""


class ExampleError(InputError):
    def __init__(self, index: int, reason: str) -> None:
        super().__init__(f"examples[{index}]: {reason}")
        self.index, self.reason = index, reason


class Task:
    """Shared by every document of one `extract` program, on any thread."""

    def __init__(self, schema: Any, instruction: str | None, examples: Iterable[Any]) -> None:
        if not isinstance(instruction, str | None):
            raise InputError(f"instruction must be a string, not {instruction!r:.60}")
        self.schema = value_type_of(schema).schema
        self.options = applied([self.schema], self.schema)
        self.instruction = instruction
        self.examples = [self._example(index, given) for index, given in enumerate(examples)]
        self._learned: WeakKeyDictionary[object, dict[object, Any]] = WeakKeyDictionary()
        self._lock = threading.RLock()

    def learned(self, s: State, learn: Callable[[State, "Task"], T]) -> T:
        """What `learn` finds out from the examples. It runs once for each runtime, in the first program."""
        session = s._handle.session
        with self._lock:
            known, key = self._learned.setdefault(session.backend, {}), (learn, session.options.adapter)
            if key not in known:
                known[key] = learn(s, self)
            return cast(T, known[key])

    def fault(self, value: Any, text: str) -> str | None:
        """Why the value is not a valid one for this text, if it is not."""
        try:
            errors = [one for one in self._validator.iter_errors(value) if not _is_excused(one)]
        except Exception as error:  # jsonschema takes a schema on trust, and fails on a bad one in any way.
            raise GrammarError(f"The schema cannot be checked: {error!s:.200}") from None
        if worst := best_match(errors):
            return f"{'/'.join(map(str, ['value', *worst.absolute_path]))}: {worst.message:.200}"
        for pointer, quote in self.quotes(value).items():
            if quote not in text:
                return f"value{pointer}: the quote {quote!r:.80} does not stand in the text"
        return None

    def quotes(self, value: Any) -> dict[str, str]:
        """The strings for which the schema allows only a quote, by pointer."""
        return {
            pointer: leaf
            for pointer, leaf, options in leaves(value, [self.schema], self.schema)
            if isinstance(leaf, str)
            and is_quote(options)
            and not any(leaf in listed(one, "enum") + listed(one, "const") for one in options)
        }

    def completed(self, value: Any, schemas: list[Any] | None = None) -> Any:
        """The value with its keys in the schema's order, and null for required ones that it leaves out."""
        options = applied(schemas or [self.schema], self.schema)
        if isinstance(value, list):
            return [
                self.completed(item, item_schemas(options, at) or [True]) for at, item in enumerate(value)
            ]
        if not isinstance(value, dict):
            return value
        objects = [one for one in options if "properties" in one]
        required = listed(objects[0], "required") if len(objects) == 1 else []
        members = {name: member_schemas(options, name) or [True] for name in [*properties(options), *value]}
        return {
            name: self.completed(value.get(name), each)
            for name, each in members.items()
            if name in value or (name in required and allows_null(applied(each, self.schema)))
        }

    @cached_property
    def _validator(self) -> Any:
        # An empty registry keeps jsonschema from fetching a reference's address.
        kind = validator_for(self.schema, Draft202012Validator)
        return kind(self.schema, format_checker=FormatChecker(["date", "date-time"]), registry=Registry())

    def _example(self, index: int, given: Any) -> Example:
        if index == MAX_EXAMPLES:
            raise InputError(f"extract takes at most {MAX_EXAMPLES} examples")
        if not (isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str)):
            raise ExampleError(index, f"an example is a text and its value, not {given!r:.60}")
        try:
            example = Example(given[0], self.completed(to_data(given[1])))
        except Error as error:
            raise ExampleError(index, str(error)) from None
        if (
            fault := "its text is empty"
            if not example.text.strip()
            else self.fault(example.value, example.text)
        ):
            raise ExampleError(index, fault)
        return example


def is_quote(options: list[dict[str, Any]]) -> bool:
    strings = [
        one for one in options if "string" in listed(one, "type") and not one.keys() & {"enum", "const"}
    ]
    return bool(strings) and all(one.get("format") == "quote" for one in strings)


def _is_excused(error: Any) -> bool:
    """jsonschema does not know `nullable`, and its `multipleOf` divides floats."""
    is_nullable = error.instance is None and isinstance(error.schema, dict) and error.schema.get("nullable")
    return bool(is_nullable) or (error.validator == "multipleOf" and isinstance(error.validator_value, float))


def ask(s: State, system: str, shown: Sequence[tuple[str, str]], text: str) -> State:
    """A branch that has read the instructions, the examples with their replies, and then the text."""
    (branch,) = s.fork(1)
    branch += parts.system(system)
    for example, reply in shown:
        branch += parts.user(example) + parts.assistant(reply)
    branch += parts.user(text)
    return branch


def generate(s: State, schema: Any) -> parts.Part:
    """It is greedy and has a limit, unless the run says otherwise."""
    sampling = Sampling(logprobs=True).over(s._handle.session.options.defaults.over(_DEFAULTS))
    part = cast(parts.GenPart, parts.gen("value", schema=schema))
    # In an open object, a small model goes on to invent keys.
    return replace(part, sampling=sampling, constraint=JsonSchema(schema, declared_only=True))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
