"""Builds the grammar of tool calls: each tool's schema is analysed separately, then all are joined."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

import msgspec

from forkwright.grammar.calls.lark import CallSerializer
from forkwright.grammar.calls.readers import FramedReader, TranslatingReader
from forkwright.grammar.calls.syntax import CallLayout, CallSyntax
from forkwright.grammar.calls.translator import Tools, Translator
from forkwright.grammar.engines.base import GrammarSource
from forkwright.grammar.reader import Reader
from forkwright.grammar.schema.checks import Checks
from forkwright.grammar.schema.document import Document, Keywords
from forkwright.grammar.schema.forms import Array, Form, Literals, Object, SchemaNode
from forkwright.grammar.schema.graph import Graph
from forkwright.grammar.schema.nodes import Nodes, Precision
from forkwright.grammar.schema.objects import ARGUMENTS
from forkwright.grammar.schema.plan import (
    READING_STEPS,
    SERIALIZING_STEPS,
    at_each_precision,
    bounded,
    schema_text,
    source_of,
)
from forkwright.grammar.schema.reader import JsonReader
from forkwright.grammar.schema.repairs import repaired_for_tool
from forkwright.grammar.schema.validation import Validator
from forkwright.grammar.work import BackgroundWorkBudget, WorkBudget, WorkBudgetExceeded
from forkwright.protocol.errors import GrammarError
from forkwright.protocol.tools import ToolSpec


def calls_text(tools: Sequence[ToolSpec], layout: CallLayout | CallSyntax) -> str:
    """Serialize the tools and the layout as JSON, which is the compiler's cache key."""
    schemas: dict[str, str] = {}
    for tool in tools:
        with _errors_for_tool(tool.name):
            if tool.name in schemas:
                raise GrammarError("another tool has the same name")
            schemas[tool.name] = schema_text(tool.parameters)
    if not schemas:
        raise GrammarError("a call needs at least one tool")
    return json.dumps([msgspec.to_builtins(layout), schemas], ensure_ascii=False)


def call_plans(text: str, trusted: bool) -> Iterator[tuple[GrammarSource, Reader]]:
    """Like `schema.plan.plans`, for the output of `calls_text`."""
    fields, schemas = json.loads(text)
    layout = CallLayout(*fields) if isinstance(fields, list) else msgspec.convert(fields, CallSyntax)
    with bounded():
        documents = _read_documents(schemas)
        validator = Validator(*documents.values())

        def analyse(work: WorkBudget, precision: Precision) -> dict[str, SchemaNode]:
            arguments = {}
            for name, document in documents.items():
                with _errors_for_tool(name):
                    nodes = Nodes(document, validator, work, precision, declared_only=True)
                    arguments[name] = Graph(nodes, ARGUMENTS).checked_root(trusted)
            return arguments

        for arguments in at_each_precision(analyse):
            if isinstance(layout, CallLayout):
                yield _json_plan(arguments, layout, validator, trusted)
            elif trusted:
                yield _translated_plan(arguments, layout, validator)


def _json_plan(
    arguments: dict[str, SchemaNode], layout: CallLayout, validator: Validator, trusted: bool
) -> tuple[GrammarSource, Reader]:
    root = _calls_node(arguments, layout)
    reader = JsonReader(Checks(validator, root.terms[0]), (root,))
    source = source_of(root, trusted, layout.before, layout.after)
    return source, FramedReader(reader, len(layout.before.encode()), len(layout.after.encode()))


def _translated_plan(
    arguments: dict[str, SchemaNode], syntax: CallSyntax, validator: Validator
) -> tuple[GrammarSource, Reader]:
    source = CallSerializer(syntax, BackgroundWorkBudget(SERIALIZING_STEPS)).calls(arguments)
    root = _calls_node(arguments, CallLayout(most=syntax.most))
    checks = Checks(validator, root.terms[0])
    return source, TranslatingReader(
        Translator(Tools(syntax, arguments, checks)), JsonReader(checks, (root,))
    )


def _read_documents(schemas: dict[str, str]) -> dict[str, Document]:
    work, documents = BackgroundWorkBudget(READING_STEPS), {}
    for index, (name, text) in enumerate(schemas.items()):
        with _errors_for_tool(name):
            document = documents[name] = Document(json.loads(text), work, f"{index}.", repaired_for_tool)
            if isinstance(document.root, dict) and "object" not in document.root.get("type", "object"):
                raise document.error(document.root, "type", "must be object")
    return documents


@contextmanager
def _errors_for_tool(tool: str) -> Iterator[None]:
    """Add the tool's name to any error raised in the block."""
    try:
        yield
    except GrammarError as error:
        raise GrammarError(f"the tool {tool!r}: {error}", error.keyword, error.pointer) from None
    except WorkBudgetExceeded as error:
        raise WorkBudgetExceeded(f"at the tool {tool!r}, {error}") from None


def _calls_node(arguments: dict[str, SchemaNode], layout: CallLayout) -> SchemaNode:
    """The node for `{"name": ..., "arguments": ...}` over all tools, or for an array of such calls.

    It needs no check of its own, because the name selects the schema that checks the arguments.
    """
    nothing = SchemaNode((False,))
    forms: list[Form] = []
    schemas: list[Keywords] = []
    heads = [{}, {"type": _constant("function")}] if layout.may_state_type else [{}]
    for head, (name, node) in product(heads, arguments.items()):
        members = head | {"name": _constant(name), layout.arguments_key: node}
        forms.append(Object(members, list(members), [], nothing, 0, len(members), [], [list(members)]))
        properties = {key: {"allOf": list(member.terms)} for key, member in members.items()}
        schemas.append({"type": "object", "properties": properties, "required": list(members)})
    call = _node({"anyOf": schemas}, forms)
    if layout.most is None:
        return call
    array = {"type": "array", "items": call.terms[0], "minItems": 1, "maxItems": layout.most}
    return _node(array, [Array([], call, 1, layout.most, False, [])])


def _constant(text: str) -> SchemaNode:
    return _node({"const": text}, [Literals([text], [json.dumps(text, ensure_ascii=False)])])


def _node(schema: Keywords, forms: list[Form]) -> SchemaNode:
    forms = sorted(forms, key=lambda form: form.cost())
    return SchemaNode((schema,), forms, cost=forms[0].cost())
