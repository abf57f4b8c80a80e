"""Builds the grammar of tool calls: each tool's schema is analysed separately, then all are joined."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

from forkwright.grammar.engines.base import GrammarSource
from forkwright.grammar.reader import END, Delimiter, OpenNumber, Reader, Violation
from forkwright.grammar.schema.checks import Checks
from forkwright.grammar.schema.document import Document, Keywords
from forkwright.grammar.schema.forms import Array, Form, Literals, Object, SchemaNode
from forkwright.grammar.schema.graph import Graph
from forkwright.grammar.schema.nodes import Nodes, Precision
from forkwright.grammar.schema.objects import ARGUMENTS
from forkwright.grammar.schema.plan import READING_STEPS, at_each_precision, bounded, schema_text, source_of
from forkwright.grammar.schema.reader import JsonReader
from forkwright.grammar.schema.repairs import repaired_for_tool
from forkwright.grammar.schema.validation import Validator
from forkwright.grammar.work import BackgroundWorkBudget, WorkBudget, WorkBudgetExceeded
from forkwright.protocol.errors import GrammarError
from forkwright.protocol.tools import ToolSpec


class CallLayout(NamedTuple):
    """The text format of a model's tool calls.

    It is `before`, the JSON, then `after`. The JSON is one call if `most` is None, and otherwise an array of
    1 to `most` calls.
    """

    before: str
    after: str
    arguments_key: str
    most: int | None


def calls_text(tools: Sequence[ToolSpec], layout: CallLayout) -> str:
    """Serialize the tools and the layout as JSON, which is the compiler's cache key."""
    schemas: dict[str, str] = {}
    for tool in tools:
        with _errors_for_tool(tool.name):
            if tool.name in schemas:
                raise GrammarError("another tool has the same name")
            schemas[tool.name] = schema_text(tool.parameters)
    if not schemas:
        raise GrammarError("a call needs at least one tool")
    return json.dumps([layout, schemas], ensure_ascii=False)


def call_plans(text: str, trusted: bool) -> Iterator[tuple[GrammarSource, Reader]]:
    """Like `schema.plan.plans`, for the output of `calls_text`."""
    fields, schemas = json.loads(text)
    layout = CallLayout(*fields)
    with bounded():
        documents = _read_documents(schemas)
        validator = Validator(*documents.values())

        def analyse(work: WorkBudget, precision: Precision) -> SchemaNode:
            calls = {}
            for name, document in documents.items():
                with _errors_for_tool(name):
                    nodes = Nodes(document, validator, work, precision, declared_only=True)
                    calls[name] = Graph(nodes, ARGUMENTS).checked_root(trusted)
            return _calls_node(calls, layout)

        for root in at_each_precision(analyse):
            reader = JsonReader(Checks(validator, root.terms[0]), (root,))
            source = source_of(root, trusted, layout.before, layout.after)
            yield source, _FramedReader(reader, len(layout.before.encode()), len(layout.after.encode()))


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
    for name, node in arguments.items():
        literal = _node({"const": name}, [Literals([name], [json.dumps(name, ensure_ascii=False)])])
        members = {"name": literal, layout.arguments_key: node}
        forms.append(Object(members, list(members), [], nothing, 0, 2, [], [list(members)]))
        properties = {key: {"allOf": list(member.terms)} for key, member in members.items()}
        schemas.append({"type": "object", "properties": properties, "required": list(members)})
    call = _node({"anyOf": schemas}, forms)
    if layout.most is None:
        return call
    array = {"type": "array", "items": call.terms[0], "minItems": 1, "maxItems": layout.most}
    return _node(array, [Array([], call, 1, layout.most, False, [])])


def _node(schema: Keywords, forms: list[Form]) -> SchemaNode:
    forms = sorted(forms, key=lambda form: form.cost())
    return SchemaNode((schema,), forms, cost=forms[0].cost())


class _FramedReader(NamedTuple):
    """Reads JSON between a fixed prefix and suffix. `before` and `after` are their lengths in bytes."""

    inner: JsonReader
    before: int
    after: int

    @property
    def number(self) -> OpenNumber | None:
        return self.inner.number

    def read(self, text: bytes, start: int) -> Self:
        inner = self.inner.read(text, max(start, self.before))
        return self if inner is self.inner else self._replace(inner=inner)

    def check_end(self, text: bytes) -> None:
        self.inner.check_end(text)

    def verify(self, text: bytes) -> None:
        try:
            self.inner.verify(text[self.before : len(text) - self.after])
        except Violation as violation:
            raise Violation(str(violation), text + END, self.before) from None

    def pending_from(self) -> int | None:
        return self.inner.pending_from()

    def blocked_bytes(self, text: bytes) -> bytes:
        return self.inner.blocked_bytes(text)

    def offers_escapes(self) -> bool:
        return self.inner.offers_escapes()

    def delimiter(self, text: bytes) -> Delimiter | None:
        return self.inner.delimiter(text) if len(text) > self.before else None

    def ending_hints(self, text: bytes) -> Iterator[bytes]:
        return self.inner.ending_hints(text) if len(text) >= self.before else iter(())

    def without_checks(self) -> Self:
        return self._replace(inner=self.inner.without_checks())
