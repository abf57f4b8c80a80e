"""The program behind `forkwright extract`."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import forkwright as fw
from forkwright.cli.batch.binding.binder import field_named, missing_field
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.row import Row
from forkwright.programs.client import Client
from forkwright.programs.parts import GenPart
from forkwright.protocol.errors import InputError
from forkwright.protocol.operations import JsonSchema

_DEFAULT_FIELD = "text"


@fw.program
def extract(s: fw.State, instruction: str, schema: Any, document: str) -> Any:
    s += fw.system(
        f"{instruction}\nReply with JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    )
    s += fw.user(document)
    # In an open object, a small model goes on to copy keys such as `required` from the prompt's schema.
    value = cast(GenPart, fw.gen("value", schema=schema))
    s += fw.assistant(replace(value, constraint=JsonSchema(schema, declared_only=True)))
    return s["value"]


class Extraction:
    """Binds rows to `extract`. The document is `field`, or else `text`, the only field or the whole row."""

    def __init__(self, instruction: str, schema: Any, field: str | None) -> None:
        self.wanted = [field or _DEFAULT_FIELD]
        self._instruction = instruction
        self._schema = schema
        self._field = field
        self._other_keys: set[str] = set()
        """The keys of the first row that has the document's field."""

    def observe(self, row: Row) -> None:
        with suppress(InputError):  # `bind` reports it.
            if not self._other_keys and field_named(self.wanted[0], row):
                self._other_keys = set(row.data)

    def settle(self, notes: Notes) -> None:
        pass

    def bind(self, row: Row) -> fw.Call[Any]:
        document = self._document(row)
        if document in (None, [], {}) or (isinstance(document, str) and not document.strip()):
            raise InputError("its text is empty")
        text = document if isinstance(document, str) else json.dumps(document, ensure_ascii=False)
        return extract(self._instruction, self._schema, text)

    def check(self, client: Client) -> None:
        """Raises for a schema that cannot be enforced, which would otherwise fail every row alike."""
        try:
            client.run(extract("", self._schema, "Nothing."), max_tokens=0)
        except fw.ConstraintError:
            return

    def _document(self, row: Row) -> Any:
        if key := field_named(self.wanted[0], row):
            return row.data[key]
        # Beside `{"id": 1, "text": "..."}`, the row `{"id": 2}` lacks its document: it is not one.
        if self._field or (isinstance(row.data, dict) and row.data and row.data.keys() <= self._other_keys):
            raise missing_field(self.wanted[0], row)
        is_single = isinstance(row.data, dict) and len(row.data) == 1
        return next(iter(row.data.values())) if is_single else row.data
