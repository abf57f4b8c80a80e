"""Finds the document in a row."""

import json
from contextlib import suppress
from typing import Any

from forkwright.cli.batch.binding.binder import field_named, missing_field
from forkwright.cli.batch.readers.row import Row
from forkwright.protocol.errors import InputError


class DocumentField:
    """The document is the field that is named, or else `text`, the only field or the whole row."""

    def __init__(self, field: str | None) -> None:
        self.name = field or "text"
        self._is_named = bool(field)
        self._other_keys: set[str] = set()
        """The keys of the first row that has the document's field."""

    def observe(self, row: Row) -> None:
        with suppress(InputError):  # `text` reports it.
            if not self._other_keys and field_named(self.name, row):
                self._other_keys = set(row.data)

    def text(self, row: Row) -> str:
        document = self._document(row)
        if document in (None, [], {}) or (isinstance(document, str) and not document.strip()):
            raise InputError("its text is empty")
        return document if isinstance(document, str) else json.dumps(document, ensure_ascii=False)

    def _document(self, row: Row) -> Any:
        if key := field_named(self.name, row):
            return row.data[key]
        # Beside `{"id": 1, "text": "..."}`, the row `{"id": 2}` lacks its document: it is not one.
        if self._is_named or (
            isinstance(row.data, dict) and row.data and row.data.keys() <= self._other_keys
        ):
            raise missing_field(self.name, row)
        is_single = isinstance(row.data, dict) and len(row.data) == 1
        return next(iter(row.data.values())) if is_single else row.data
