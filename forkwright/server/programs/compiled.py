"""Validates an untrusted compiled program and its arguments, and binds them into a call."""

from typing import Any

from forkwright.grammar.schema.document import Document
from forkwright.grammar.schema.validation import Validator
from forkwright.grammar.work import BackgroundWorkBudget, WorkBudgetExceeded
from forkwright.programs.compiled.reading import read_compiled
from forkwright.programs.compiled.replay import replay
from forkwright.programs.compiled.values import Completer
from forkwright.programs.schemas.data import check_names
from forkwright.programs.state import Call
from forkwright.protocol.compiled import Compiled
from forkwright.protocol.errors import InputError

_VALIDATION_STEPS = 500_000


def bind_compiled(data: object, arguments: Any, max_fan_out: int) -> Call[Any]:
    program = read_compiled(data, max_fan_out)
    check_names(program.name[:80], arguments, program.arguments)
    try:
        _validate(program, arguments)
    except (WorkBudgetExceeded, RecursionError) as error:
        raise InputError(f"The arguments cannot be checked against their schema: {error}") from None
    return replay(program, Completer().complete(arguments, program.arguments))


def _validate(program: Compiled, arguments: dict[str, Any]) -> None:
    """The schema is untrusted too, so this validator has a work budget and never fetches a `$ref`."""
    work = BackgroundWorkBudget(_VALIDATION_STEPS)
    document = Document(program.arguments, work)
    validator = Validator(document)
    schemas = document.root.get("properties", {}) if isinstance(document.root, dict) else {}
    for name, value in arguments.items():
        if error := validator.first_error(schemas.get(name, True), value, work):
            raise InputError(f"Bad argument {name!r:.80} for {program.name:.80}: {error}")
