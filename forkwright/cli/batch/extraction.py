"""What `extract` and `eval` ask of `fw.extract`, from their flags."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

import forkwright as fw
from forkwright.cli.batch.binding.document import DocumentField
from forkwright.cli.batch.binding.labelled import Labelled, LabelReader
from forkwright.cli.batch.output.manifest import Job
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.pictures import pages
from forkwright.cli.batch.readers.row import Row
from forkwright.cli.batch.readers.schema import load_schema, names_class
from forkwright.hub.digests import file_digest
from forkwright.programs.client import Client
from forkwright.programs.extraction.records import DEFAULT_INSTRUCTION
from forkwright.programs.extraction.task import ExampleError
from forkwright.programs.loading import source_files
from forkwright.programs.schemas.value_types import value_type_of
from forkwright.protocol.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ExtractionFlags:
    schema: str
    """A JSON Schema file, or `FILE.py:CLASS`."""
    examples: Path | None
    instruction: str | None
    field: str | None
    optional: bool

    @property
    def is_class(self) -> bool:
        return names_class(self.schema)

    def files(self) -> list[tuple[str, Path]]:
        schemas = source_files(self.schema) if self.is_class else [Path(self.schema)]
        examples = [("--examples", self.examples)] if self.examples else []
        return [*(("--schema", path) for path in schemas), *examples]


class Extraction:
    """Binds rows to an `fw.extract` program."""

    def __init__(self, flags: ExtractionFlags, encoding: str | None, conventions: Job) -> None:
        self.flags = flags
        self._document = DocumentField(flags.field)
        self.wanted = [self._document.name]
        given = load_schema(flags.schema, encoding)
        given = _or_null(given) if flags.optional else given
        self.value_type = value_type_of(given)
        self.labels = LabelReader(self.value_type.schema, flags.field, conventions)
        self.examples = self._read_examples(flags.examples, encoding) if flags.examples else []
        try:
            self.program = fw.extract(given, instruction=flags.instruction, examples=self._pairs())
        except ExampleError as error:
            raise InputError(
                f"{flags.examples}, line {self.examples[error.index].line}: {error.reason}"
            ) from None

    def job(self) -> Job:
        schema: object = self.value_type.schema
        if self.flags.is_class:  # Its validators can change a value without changing its schema.
            schema = [schema, list(map(file_digest, source_files(self.flags.schema)))]
        return {
            "program": "extract",
            "schema": _digest(schema),
            "set of examples": _digest(self._pairs()) if self.examples else None,
            "--instruction": self.flags.instruction or DEFAULT_INSTRUCTION,
            "--field": self.flags.field,
        }

    def observe(self, row: Row) -> None:
        self._document.observe(row)

    def settle(self, notes: Notes) -> None:
        pass

    def bind(self, row: Row) -> fw.Call[Any]:
        if row.picture:
            return _from_picture(self.program, row.picture)
        return self.program(self._document.text(row))

    def check(self, client: Client) -> None:
        """Raises for what would fail every row alike, such as a schema that cannot be enforced."""
        with suppress(fw.ConstraintError):
            client.run(self.program("Nothing."), max_tokens=0)

    def _pairs(self) -> list[tuple[str, Any]]:
        return [(each.text, each.value) for each in self.examples]

    def _read_examples(self, path: Path, encoding: str | None) -> list[Labelled]:
        examples = self.labels.read(InputFile(path, encoding, self.labels.wanted), notes := Notes())
        for note in notes:
            typer.echo(f"{path}, {note}", err=True)
        return examples


@fw.program
def _from_picture(s: fw.State, extract: fw.Program[[Any], Any], path: Path) -> Any:
    """The pages are made on the row's own thread, and only while it runs."""
    return extract(pages(path))._run(s)


def _or_null(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) else schema | None
    # Both forms keep references such as `#/$defs/Item` and `#/properties/name` where they point.
    if schema.get("type") == "object" and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        return schema | {"type": ["object", "null"]}
    outer = {key: schema[key] for key in ("$schema", "$id", "$defs", "definitions") if key in schema}
    return outer | {
        "anyOf": [{key: each for key, each in schema.items() if key not in outer}, {"type": "null"}]
    }


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()
