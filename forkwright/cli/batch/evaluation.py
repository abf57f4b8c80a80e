"""`forkwright eval`: extracts from labelled rows, and compares."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import forkwright as fw
from forkwright.cli.batch.binding.labelled import Labelled
from forkwright.cli.batch.extraction import Extraction
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.row import Row
from forkwright.cli.batch.scores import Outcome, report
from forkwright.programs.extraction.labels import labels_of
from forkwright.programs.extraction.task import Task
from forkwright.programs.schemas.data import to_data


class Evaluation:
    """Binds labelled rows, so that the model sees each text without its label."""

    def __init__(self, extraction: Extraction, labelled: list[Labelled]) -> None:
        self.wanted = extraction.labels.wanted
        self._extraction = extraction
        self._labelled = labelled
        self._task = Task(extraction.value_type.schema, None, ())
        self._observed = 0
        self._texts: dict[tuple[int, str], str] = {}

    def observe(self, row: Row) -> None:
        self._texts[_key(row)] = self._labelled[self._observed].text
        self._observed += 1

    def settle(self, notes: Notes) -> None:
        examples = {each.text for each in self._extraction.examples}
        for line, text, value in self._labelled:
            if text in examples:
                notes.add(line, "also among the examples, which makes the scores too high")
            if fault := self._task.fault(self._task.completed(value), text):
                notes.add(line, f"no extraction can give this label: {fault}")

    def bind(self, row: Row) -> fw.Call[Any]:
        return self._extraction.program(self._texts[_key(row)])

    def report(self, output: Path) -> str:
        records = map(json.loads, output.read_bytes().splitlines())
        outcomes = [
            Outcome(
                line,
                text,
                self._parsed(value),
                each.get("value"),
                each.get("confidence") or 0.0,
                each.get("error"),
            )
            for (line, text, value), each in zip(self._labelled, records, strict=True)
        ]
        return report(outcomes, by_label=bool(labels_of(self._task)))

    def _parsed(self, value: Any) -> Any:
        """A label gets the defaults and conversions that a class gives an extracted value."""
        with suppress(fw.Error):
            return to_data(self._extraction.value_type.parse(json.dumps(self._task.completed(value))))
        return value


def _key(row: Row) -> tuple[int, str]:
    """The rows of a JSON array may share a line."""
    return row.line, repr(row.data)
