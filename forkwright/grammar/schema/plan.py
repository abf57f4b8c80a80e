"""Plans how to enforce a schema: a source for the grammar engine, and a reader that checks the rest."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from forkwright.grammar.engines.base import GrammarSource
from forkwright.grammar.schema.checks import Checks
from forkwright.grammar.schema.document import Document
from forkwright.grammar.schema.forms import SchemaNode
from forkwright.grammar.schema.graph import Graph
from forkwright.grammar.schema.lark.values import lark_source
from forkwright.grammar.schema.nodes import Nodes, Precision
from forkwright.grammar.schema.reader import JsonReader
from forkwright.grammar.schema.rewrite import plain_schema
from forkwright.grammar.schema.validation import Validator
from forkwright.grammar.work import BackgroundWorkBudget, WorkBudget, WorkBudgetExceeded
from forkwright.protocol.errors import GrammarError

MAX_DEPTH = 128
MAX_VALUES = 100_000

READING_STEPS = 200_000
_ANALYSIS_STEPS = 100_000
_COARSE_STEPS = 200_000
SERIALIZING_STEPS = 200_000

_Analysis = TypeVar("_Analysis")


def schema_text(schema: Any) -> str:
    """Serialize the schema with its key order kept. Raises `GrammarError` if it is too large or too deep."""
    if not isinstance(schema, dict | bool):
        raise GrammarError(f"a schema is an object or a boolean, not {type(schema).__name__}", pointer="")
    level, values = [schema], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        values += sum(map(len, containers))
        if values > MAX_VALUES:
            raise GrammarError(f"the schema is too large: it holds over {MAX_VALUES} values")
        if not containers:
            try:
                return json.dumps(schema, ensure_ascii=False)
            except (TypeError, ValueError) as error:
                raise GrammarError(f"the schema is not JSON: {error}") from None
        level = [part for one in containers for part in (one.values() if isinstance(one, dict) else one)]
    raise GrammarError(f"the schema is too deep: it nests over {MAX_DEPTH} levels")


def plans(text: str, trusted: bool, declared_only: bool) -> Iterator[tuple[GrammarSource, JsonReader]]:
    """Yield (source, reader) pairs to try in order. Each masks less and checks more than the last."""
    with bounded():
        document = Document(json.loads(text), BackgroundWorkBudget(READING_STEPS))
        validator = Validator(document)

        def analyse(work: WorkBudget, precision: Precision) -> SchemaNode:
            return Graph(Nodes(document, validator, work, precision, declared_only)).checked_root(trusted)

        for root in at_each_precision(analyse):
            yield source_of(root, trusted), JsonReader(Checks(validator, document.root), (root,))


def at_each_precision(analyse: Callable[[WorkBudget, Precision], _Analysis]) -> Iterator[_Analysis]:
    try:
        yield analyse(BackgroundWorkBudget(_ANALYSIS_STEPS), Precision())
        yield analyse(BackgroundWorkBudget(_ANALYSIS_STEPS), Precision(separate_key_patterns=False))
    except (WorkBudgetExceeded, RecursionError):
        yield analyse(BackgroundWorkBudget(_COARSE_STEPS), Precision(False, False))
    yield analyse(BackgroundWorkBudget(_COARSE_STEPS), Precision(False, False, False))


def source_of(root: SchemaNode, trusted: bool, before: str = "", after: str = "") -> GrammarSource:
    """The engine's source for a value of `root` between two literal texts. Only llguidance is `trusted`."""
    if trusted:
        return lark_source(root, before, after, BackgroundWorkBudget(SERIALIZING_STEPS))
    return GrammarSource("json_schema", json.dumps(plain_schema(root), ensure_ascii=False), before, after)


@contextmanager
def bounded() -> Iterator[None]:
    """Report a schema that exhausts the work budget or the stack as a `GrammarError`."""
    try:
        yield
    except (WorkBudgetExceeded, RecursionError, OverflowError) as error:
        raise GrammarError(f"the schema is too complex: {error}") from None
