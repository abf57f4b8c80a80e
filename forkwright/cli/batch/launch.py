"""From the commands' options to a run."""

import json
import traceback
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import typer

import forkwright as fw
from forkwright.cli.batch.batch import BatchJob
from forkwright.cli.batch.binding.binder import Binder, ByName
from forkwright.cli.batch.evaluation import Evaluation
from forkwright.cli.batch.extraction import Extraction, ExtractionFlags
from forkwright.cli.batch.output.formats import Table
from forkwright.cli.batch.output.manifest import Job, manifest_path
from forkwright.cli.batch.output.records import Recorder
from forkwright.cli.batch.paths import check_paths
from forkwright.cli.batch.readers.documents import Documents
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.sources import STDIN, Source, document_source, file_source, spooled_stdin
from forkwright.cli.batch.readers.text import parse_json
from forkwright.cli.target import Target
from forkwright.hub.digests import file_digest
from forkwright.programs.interface import ProgramInterface
from forkwright.programs.loading import load_program, source_files
from forkwright.programs.schemas.data import to_data
from forkwright.programs.session.settings import RunSettings
from forkwright.protocol.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Launch:
    target: Target
    settings: dict[str, Any]
    trace: Path | None
    encoding: str | None
    layout: dict[str, Any]
    """The arguments of `InputFile` that say how the input is split into rows."""
    overwrite: bool
    concurrency: int
    keep: tuple[str, ...]
    conventions: Job
    """How numbers and dates are written, by flag."""

    def __post_init__(self) -> None:
        RunSettings.of(self.settings)

    def once(self, name: str, args: str) -> None:
        program = load_program(name)
        self._check_paths([("the program", path) for path in source_files(name)])
        call = ProgramInterface(program).bind(_arguments(args))
        with self.target.open() as client:
            (result,) = client.map([call], **self.settings)
        try:
            if result.error:
                raise result.error if isinstance(result.error, fw.Error) else _located(result.error)
            typer.echo(json.dumps(to_data(result.value), ensure_ascii=False).encode())
        finally:
            if self.trace:
                result.trace.save(self.trace)

    def run(self, name: str, args: str, source: Path, output: Path) -> None:
        program, fixed = load_program(name), _arguments(args)
        files = source_files(name)
        self._check_paths([("--input", source), *(("the program", path) for path in files)], output)
        # Whole files, since a program's types and helpers are as much a part of it as its body.
        own, *imported = map(file_digest, files)
        job = {"program": [program.__name__, own], "module that it imports": imported, "--args": fixed}
        binder = ByName(ProgramInterface(program), fixed, self.conventions)
        self._batch(binder, job, self._input_file(source, binder.wanted), output).run()

    def extract(self, flags: ExtractionFlags, inputs: list[Path], output: Path | None) -> None:
        extraction = Extraction(flags, self.encoding, self.conventions)
        own = [path for _, path in flags.files()] + ([output, manifest_path(output)] if output else [])
        with TemporaryDirectory() as folder:
            if len(inputs) > 1 or inputs[0].is_dir():
                source: Source = document_source(inputs, self._input_file(inputs[0], ()), own)
            else:
                source = file_source(self._input(inputs[0], extraction.wanted, Path(folder)))
            read = source.files.values() if isinstance(source, Documents) else [source.path]
            self._check_paths([*(("--input", path) for path in read), *flags.files()], output)
            batch = self._batch(extraction, extraction.job(), source, output, has_confidence=True)
            if output and output.suffix.lower() == ".csv":
                kept = ["file"] * isinstance(source, Documents) + list(self.keep)
                batch = replace(batch, format=Table(extraction.value_type.schema, kept))
            batch.run(extraction.check)

    def evaluate(self, flags: ExtractionFlags, path: Path, output: Path | None) -> None:
        extraction = Extraction(flags, self.encoding, self.conventions)
        self._check_paths([("--input", path), *flags.files()], output)
        if output and output.suffix.lower() == ".csv":
            raise InputError("The --output of eval is JSON Lines. For a table, use extract")
        with TemporaryDirectory() as folder:
            source = self._input(path, extraction.labels.wanted, Path(folder))
            evaluation = Evaluation(extraction, extraction.labels.read(source, Notes()))
            records = output or Path(folder, "records")
            job = extraction.job() | {"program": "eval"}
            batch = self._batch(evaluation, job, source, records, has_confidence=True)
            try:
                replace(batch, is_temporary=not output).run(extraction.check)
            except typer.Exit:  # Every row failed, and the report says why.
                typer.echo(evaluation.report(records))
                raise
            typer.echo(evaluation.report(records))

    def _input(self, path: Path, wanted: Collection[str], folder: Path) -> InputFile:
        if path != STDIN:
            return self._input_file(path, wanted)
        return self._input_file(spooled_stdin(folder), wanted)._replace(alias="stdin")

    def _input_file(self, path: Path, wanted: Collection[str]) -> InputFile:
        return InputFile(path, self.encoding, wanted, **self.layout)

    def _check_paths(self, read: list[tuple[str, Path]], output: Path | None = None) -> None:
        resume = output and manifest_path(output)
        written = {"--trace": self.trace, "--output": output, "the resume file": resume}
        check_paths(written, [*read, *(("a file of --model", path) for path in self.target.files())])

    def _batch(
        self, binder: Binder, job: Job, source: Source, output: Path | None, has_confidence: bool = False
    ) -> BatchJob:
        if isinstance(source, InputFile) and source.format == "text":
            raise InputError("--format text is for extract")
        sampling = {name: self.settings[name] for name in ("seed", "temperature", "max_tokens")}
        flags = {f"--{name.replace('_', '-')}": value for name, value in sampling.items()}
        return BatchJob(
            binder=binder,
            source=source,
            output=output,
            recorder=Recorder(self.keep, has_confidence),
            target=self.target,
            job=job
            | flags
            | self.conventions
            | {"--encoding": self.encoding, "--keep": list(self.keep) or None},
            overwrite=self.overwrite,
            concurrency=self.concurrency,
            settings=self.settings,
            trace=self.trace,
        )


def _arguments(text: str) -> dict[str, Any]:
    try:
        arguments = parse_json(text)
    except ValueError as error:
        raise InputError(f"--args is not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise InputError('--args must be a JSON object, as in \'{"topic": "tea"}\'')
    return arguments


def _located(error: Exception) -> fw.Error:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return fw.Error(f"{frame.filename}, line {frame.lineno}: {type(error).__name__}: {error}")
