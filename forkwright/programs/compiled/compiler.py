"""`Program.compile`: trace the program twice, and keep the result only if the traces agree."""

import dis
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, NoneType
from typing import Any, NamedTuple

import msgspec

from forkwright.programs.compiled import annotations
from forkwright.programs.compiled.placeholders import ADVICE, SENTINEL, Placeholders
from forkwright.programs.compiled.symbols import Symbol, SymbolInfo
from forkwright.programs.compiled.tracing import ProgramRecorder, TracedState
from forkwright.programs.schemas.data import hoist_definitions, to_data
from forkwright.programs.schemas.parameters import Parameters
from forkwright.programs.state import Call
from forkwright.protocol import compiled
from forkwright.protocol.errors import CompileError, InputError


class ProgramSource(NamedTuple):
    name: str
    body: Callable[..., Any]
    signature: inspect.Signature


def compile_program(program: ProgramSource, fixed: Mapping[str, Any]) -> dict[str, Any]:
    _, *parameters = program.signature.parameters.values()
    if unknown := sorted(fixed.keys() - {parameter.name for parameter in parameters}):
        raise CompileError(f"{program.name} has no argument {unknown[0]!r} to fix")
    try:
        free = Parameters(program.name, program.body, [one for one in parameters if one.name not in fixed])
    except InputError as error:
        raise CompileError(f"{error}. Fix that argument in compile(), or run it with fw.connect.") from None
    plain, recorder = _traced(program, fixed, free, Placeholders(sensitive=False))
    _check_identity_and_type_tests(recorder)
    words = [word for code in _code_objects(recorder) for word in code.co_consts if isinstance(word, str)]
    sensitive, _ = _traced(program, fixed, free, Placeholders(sensitive=True, words=sorted(words)))
    if plain != sensitive:
        raise CompileError(
            f"{program.name} took another course when it was traced again: it inspects an argument "
            f"or a generated value, or depends on chance, the time or an earlier run. {ADVICE}"
        )
    data: dict[str, Any] = json.loads(plain)
    return data


def _traced(
    program: ProgramSource, fixed: Mapping[str, Any], free: Parameters, placeholders: Placeholders
) -> tuple[str, ProgramRecorder]:
    recorder = ProgramRecorder(placeholders)
    recorder.bodies.add(program.body)
    try:
        call = _call(program, {**fixed, **_symbols(recorder, free)})
        result = _expression(call._run(TracedState(recorder, 0, 0, {})), placeholders)
        whole = compiled.Compiled(
            compiled.VERSION, program.name, _arguments_schema(free), tuple(recorder.steps), result
        )
        text = json.dumps(
            msgspec.to_builtins(whole, enc_hook=_refuse_misplaced), ensure_ascii=False, allow_nan=False
        )
    except CompileError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error!s:.200}".replace(SENTINEL, "")
        failure = CompileError(f"Tracing {program.name} with unknown values raised {cause}. {ADVICE}")
        raise recorder.symbols.refusal or failure from error
    if recorder.symbols.refusal:
        raise recorder.symbols.refusal
    if SENTINEL in text:
        _refuse_misplaced(text)
    return text, recorder


def _symbols(recorder: ProgramRecorder, free: Parameters) -> dict[str, Any]:
    symbols = {}
    for name, value_type in free.value_types.items():
        recorder.check_type(f"the argument {name}", value_type.annotation)
        symbols[name] = recorder.symbols.make(name, compiled.Reference(name), value_type.annotation)
    return symbols


def _call(program: ProgramSource, arguments: dict[str, Any]) -> Call[Any]:
    bound = program.signature.bind_partial(None)
    bound.arguments.update(arguments)
    bound.apply_defaults()
    return Call(program.body, bound.args[1:], bound.kwargs)


def _arguments_schema(free: Parameters) -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    properties = {
        name: free.schema["properties"][name]
        | hoist_definitions(annotations.schema_with_defaults(value_type), definitions)
        for name, value_type in free.value_types.items()
    }
    return free.schema | {"properties": properties} | ({"$defs": definitions} if definitions else {})


def _refuse_misplaced(value: object) -> Any:
    raise CompileError(
        "An argument or a generated value may go into text, options and the result, but not into a name, "
        f"a key, a constraint or a sampling argument. {ADVICE}"
    )


def _expression(value: object, placeholders: Placeholders) -> compiled.Expression:
    if isinstance(value, Symbol) and value._info_.is_whole:
        return value._info_.reference
    if isinstance(value, str):
        return placeholders.read(value)
    if isinstance(value, list | tuple):
        return compiled.ArrayExpression(tuple(_expression(item, placeholders) for item in value))
    if isinstance(value, dict):
        keys = to_data(dict.fromkeys(value))
        return compiled.ObjectExpression(
            {k: _expression(v, placeholders) for k, v in zip(keys, value.values(), strict=True)}
        )
    data = to_data(value)
    return _expression(data, placeholders) if isinstance(data, str | list | dict) else data


def _check_identity_and_type_tests(recorder: ProgramRecorder) -> None:
    """Search the bytecode for `is` and `isinstance`, which a symbol cannot intercept."""
    instructions = [
        instruction for code in _code_objects(recorder) for instruction in dis.get_instructions(code)
    ]
    tests_identity = any(one.opname == "IS_OP" or one.opname.endswith("_NONE") for one in instructions)
    tests_class = any(map(_tests_class, instructions))
    for info in recorder.symbols.made:
        if tests_identity and _may_be_singleton(info):
            info.refuse("use `is` while it also uses")
        if tests_class and not annotations.is_text(info.annotation):
            info.refuse("test types while it also uses")


def _tests_class(instruction: dis.Instruction) -> bool:
    is_builtin = instruction.opname == "LOAD_GLOBAL" and instruction.argval in ("isinstance", "type")
    return is_builtin or instruction.opname in ("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE")


def _may_be_singleton(info: SymbolInfo) -> bool:
    return any(
        one in (NoneType, bool) or annotations.is_enum(one) or annotations.is_unknown(one)
        for one in annotations.alternatives(info.annotation)
    )


def _code_objects(recorder: ProgramRecorder) -> list[CodeType]:
    """The code of the program, of its sub-programs, and of the functions in their modules that they name."""
    functions: list[Callable[..., Any]] = [inspect.unwrap(body) for body in recorder.bodies]
    codes: list[CodeType] = []
    for function in functions:
        if not inspect.isfunction(function):
            continue
        codes += (own := list(_nested(function.__code__)))
        for name in {name for code in own for name in code.co_names}:
            helper = function.__globals__.get(name)
            if (
                inspect.isfunction(helper)
                and helper.__globals__ is function.__globals__
                and helper not in functions
            ):
                functions.append(helper)
    return codes


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
