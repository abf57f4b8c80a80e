"""What can be added to a state: text, role blocks and model calls."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from importlib import import_module
from typing import Any, Literal, Unpack, get_args, get_origin

import msgspec
import pydantic

from forkwright.programs.schemas.data import to_data
from forkwright.programs.schemas.value_types import ValueType, value_type_of
from forkwright.programs.tools import by_name
from forkwright.protocol.errors import InputError
from forkwright.protocol.messages import Message, operations_of
from forkwright.protocol.operations import AddMessage, Constraint, Ebnf, JsonSchema, Regex
from forkwright.protocol.sampling import Sampling, SamplingArguments
from forkwright.protocol.tools import ReplyOptions, ToolSpec
from forkwright.protocol.transcript import Role


class Part:
    """Something that can be added to a state. Parts and strings are concatenated with `+`."""

    def __add__(self, other: "Part | str") -> "Part":
        return Parts((self, other))

    def __radd__(self, other: str) -> "Part":
        return Parts((other, self))

    def __format__(self, specification: str) -> str:
        raise InputError('A model call cannot go inside an f-string: write fw.assistant("text", fw.gen(...))')


@dataclass(frozen=True)
class Parts(Part):
    parts: tuple[Part | str, ...]


@dataclass(frozen=True)
class TurnPart(Part):
    role: Role
    parts: tuple[Part | str, ...]
    tools: tuple[ToolSpec, ...] = ()


@dataclass(frozen=True)
class MessagesPart(Part):
    messages: tuple[AddMessage, ...]


@dataclass(frozen=True)
class GenPart(Part):
    name: str | None
    sampling: Sampling
    constraint: Constraint | None
    value_type: ValueType | None
    on_budget: Literal["error", "close"]
    reply: ReplyOptions | None = None
    source: str | None = None


@dataclass(frozen=True)
class SelectPart(Part):
    name: str | None
    options: tuple[str, ...]
    terminator: str | None
    descriptions: tuple[str, ...] = ()
    value_type: ValueType | None = None
    """For options that stand for other values, such as an enum's members."""


def system(*parts: Part | str, tools: Iterable[Callable[..., Any]] = ()) -> Part:
    """A system turn in the model's chat template.

    Args:
        *parts: The turn's text and model calls.
        tools: The tools that a later `agent` will use. Templates list tools in the system turn, so declaring
            them here saves prefilling the context again.
    """
    return TurnPart("system", parts, tuple(tool._spec for tool in by_name(tools).values()))


def user(*parts: Part | str) -> Part:
    """A user turn in the model's chat template, made of text and model calls."""
    return TurnPart("user", parts)


def assistant(*parts: Part | str) -> Part:
    """An assistant turn in the model's chat template, made of text and model calls."""
    return TurnPart("assistant", parts)


def messages(conversation: Iterable[Mapping[str, Any] | pydantic.BaseModel]) -> Part:
    """Whole turns, with their tool calls, results and reasoning. It is the inverse of `State.messages`.

    Args:
        conversation: Messages as OpenAI's chat API takes them, or as the `openai` package returns them.
    """
    if isinstance(conversation, str | Mapping | pydantic.BaseModel) or not isinstance(conversation, Iterable):
        raise InputError(f"messages takes a list of messages, not {conversation!r:.60}")
    listed = [one.model_dump() if isinstance(one, pydantic.BaseModel) else one for one in conversation]
    try:
        return MessagesPart(tuple(operations_of(msgspec.convert(listed, list[Message]))))
    except (msgspec.ValidationError, TypeError, UnicodeError) as error:
        raise InputError(f"Bad message: {error!s:.300}") from None


def gen(
    name: str | None = None,
    *,
    schema: Any = None,
    regex: Any = None,
    grammar: str | None = None,
    source: str | None = None,
    on_budget: Literal["error", "close"] = "error",
    reasoning_tokens: int | None = None,
    **sampling: Unpack[SamplingArguments],
) -> Part:
    """A model call that generates text, or a value that satisfies one of `schema`, `regex` and `grammar`.

    Args:
        name: The variable that receives the value.
        schema: A JSON Schema, or a Python type such as a pydantic model. The value is parsed accordingly.
        regex: A pattern or an Outlines term.
        grammar: A grammar in llama.cpp's GBNF or in Lark.
        source: The text that `Quote` fields are copied from. By default, the last user turn.
        on_budget: What happens when a constrained value would exceed `max_tokens`. "error" raises
            `ConstraintError` where the value is read; "close" steers the value to a valid end in time.
        reasoning_tokens: Makes the call a whole assistant turn, in which a reasoning model may first reason
            for this many tokens. Zero turns reasoning off.
        **sampling: Sampling arguments under OpenAI's and vLLM's names, such as `max_tokens`, `temperature`,
            `stop` and `seed`. Defaults come from the run's arguments, then from the model's generation
            config.

    Raises:
        InputError: An argument is invalid, or more than one constraint is given.
        GrammarError: `schema` cannot be converted to a JSON Schema.
    """
    _check_name(name)
    if sum(given is not None for given in (schema, regex, grammar)) > 1:
        raise InputError("gen takes only one of schema, regex and grammar")
    if not isinstance(source, str | None):
        raise InputError(f"source must be a string, not {source!r:.60}")
    if on_budget not in ("error", "close"):
        raise InputError(f"on_budget must be 'error' or 'close', not {on_budget!r}")
    if reasoning_tokens is not None and (type(reasoning_tokens) is not int or reasoning_tokens < 0):
        raise InputError(f"reasoning_tokens must be a whole number, not {reasoning_tokens!r}")
    reply = None if reasoning_tokens is None else ReplyOptions("none", reasoning_tokens=reasoning_tokens)
    value_type = None if schema is None else value_type_of(schema)
    constraint = JsonSchema(value_type.schema) if value_type else _text_constraint(regex, grammar)
    return GenPart(name, Sampling.of(sampling), constraint, value_type, on_budget, reply, source)


def select(name: str | None, options: Any, *, terminator: str | None = None) -> Part:
    """A model call that chooses the most probable of `options` and appends it.

    Args:
        name: The variable that receives the option. Its `Details` hold every option's probability.
        options: The strings to choose from; an `Enum` or a `Literal`, whose member is then the value; or
            `{label: description}`, which the model is shown for this call only.
        terminator: Text that is scored after each option but not appended. The default is the end of the turn
            inside a turn, and a newline outside one.
    """
    _check_name(name)
    if not isinstance(terminator, str | None):
        raise InputError(f"select's terminator must be a string, not {terminator!r:.60}")
    if (members := _members(options)) is not None:
        labels, member_of = tuple(text for text, _ in members), dict(members).__getitem__
        value_type = ValueType(
            {"enum": list(labels)}, options, member_of, lambda text: json.dumps(to_data(member_of(text)))
        )
        return SelectPart(name, labels, terminator, value_type=value_type)
    is_list = isinstance(options, Iterable) and not isinstance(options, str)
    listed = tuple(options) if is_list else ()
    if not (is_list and all(isinstance(option, str) for option in listed)):
        raise InputError(f"select's options must be a list of strings, not {options!r:.60}")
    is_described = isinstance(options, Mapping) and all(isinstance(one, str) for one in options.values())
    return SelectPart(name, listed, terminator, tuple(options.values()) if is_described else ())


def _members(options: Any) -> list[tuple[str, Any]] | None:
    """An enum's or a `Literal`'s members, each with the text that the model chooses it by."""
    if isinstance(options, type) and issubclass(options, Enum):
        return [(_label(member), member) for member in options]
    return [(_label(one), one) for one in get_args(options)] if get_origin(options) is Literal else None


def _label(member: object) -> str:
    if isinstance(member, Enum):
        return member.value if isinstance(member.value, str) else member.name
    return str(member)


def _check_name(name: object) -> None:
    if not isinstance(name, str | None):
        raise InputError(f"A variable's name must be a string, not {name!r:.60}")


def _text_constraint(regex: Any, grammar: object) -> Constraint | None:
    if regex is not None:
        return Regex(_pattern(regex))
    if not isinstance(grammar, str | None):
        raise InputError(f"grammar must be a string of EBNF, not {grammar!r:.60}")
    return None if grammar is None else Ebnf(grammar)


def _pattern(regex: Any) -> str:
    if isinstance(regex, str):
        return regex
    if isinstance(regex, re.Pattern) and isinstance(regex.pattern, str):
        flags = "".join(letter for letter in "aimsx" if regex.flags & getattr(re, letter.upper()))
        return f"(?{flags}){regex.pattern}" if flags else regex.pattern
    if type(regex).__module__.startswith("outlines."):  # So Outlines is installed.
        return str(import_module("outlines.types.dsl").to_regex(regex))
    raise InputError(f"regex must be a pattern or an Outlines term, not {regex!r:.60}")
