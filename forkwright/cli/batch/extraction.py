"""The program behind `forkwright extract`."""

import json
from typing import Any

import forkwright as fw
from forkwright.cli.batch.binding.binder import available_fields, field_named
from forkwright.cli.batch.readers.row import Row
from forkwright.programs.client import Client
from forkwright.protocol.errors import InputError

_DEFAULT_FIELD = "text"


@fw.program
def extract(s: fw.State, instruction: str, schema: Any, document: str) -> Any:
    s += fw.system(
        f"{instruction}\nReply with JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    )
    s += fw.user(document)
    s += fw.assistant(fw.gen("value", schema=schema))
    return s["value"]


class Extraction:
    """Binds rows to `extract`. The document is `field`, or else `text`, the only field or the whole row."""

    def __init__(self, instruction: str, schema: Any, field: str | None) -> None:
        self.wanted = [field or _DEFAULT_FIELD]
        self._instruction = instruction
        self._schema = schema
        self._field = field

    def bind(self, row: Row) -> fw.Call[Any]:
        document = self._document(row)
        if document is None or (isinstance(document, str) and not document.strip()):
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
        if self._field:
            raise InputError(f"it has no field {self._field!r}{available_fields(row)}")
        is_single = isinstance(row.data, dict) and len(row.data) == 1
        return next(iter(row.data.values())) if is_single else row.data
