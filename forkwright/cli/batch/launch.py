"""From the commands' options to a run."""

import hashlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

import forkwright as fw
from forkwright.cli.batch.batch import BatchJob
from forkwright.cli.batch.binding.binder import Binder, ByName
from forkwright.cli.batch.extraction import Extraction
from forkwright.cli.batch.output.manifest import Job, manifest_path
from forkwright.cli.batch.paths import check_paths
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.text import parse_json, read_json
from forkwright.cli.batch.target import Target
from forkwright.cli.fingerprint import file_digest
from forkwright.programs.client import Client
from forkwright.programs.interface import ProgramInterface
from forkwright.programs.loading import load_program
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

    def __post_init__(self) -> None:
        RunSettings.of(self.settings)

    def once(self, name: str, args: str) -> None:
        program = load_program(name)
        self._check_paths([("the program", path) for path in _source_files(name)])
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

    def run(self, name: str, args: str, conventions: Job, source: Path, output: Path) -> None:
        program, fixed = load_program(name), _arguments(args)
        files = _source_files(name)
        self._check_paths([("--input", source), *(("the program", path) for path in files)], output)
        # Whole files, since a program's types and helpers are as much a part of it as its body.
        own, *imported = map(file_digest, files)
        job = {"program": [program.__name__, own], "module that it imports": imported, "--args": fixed}
        binder = ByName(ProgramInterface(program), fixed, conventions)
        self._batch(binder, job | conventions, source, output)

    def extract(self, path: Path, instruction: str, field: str | None, source: Path, output: Path) -> None:
        self._check_paths([("--input", source), ("--schema", path)], output)
        schema = read_json(path, self.encoding)
        if not isinstance(schema, dict | bool):
            raise InputError(f"{path} is not a JSON Schema, which is an object")
        extraction = Extraction(instruction, schema, field)
        schema_digest = hashlib.sha256(json.dumps(schema).encode()).hexdigest()
        job = {"program": "extract", "schema": schema_digest, "--instruction": instruction, "--field": field}
        self._batch(extraction, job, source, output, extraction.check)

    def _check_paths(self, read: list[tuple[str, Path]], output: Path | None = None) -> None:
        resume = output and manifest_path(output)
        written = {"--trace": self.trace, "--output": output, "the resume file": resume}
        check_paths(written, [*read, *(("a file of --model", path) for path in self.target.files())])

    def _batch(
        self,
        binder: Binder,
        job: Job,
        source: Path,
        output: Path,
        check: Callable[[Client], None] = lambda client: None,
    ) -> None:
        sampling = {name: self.settings[name] for name in ("seed", "temperature", "max_tokens")}
        flags = {f"--{name.replace('_', '-')}": value for name, value in sampling.items()}
        BatchJob(
            binder=binder,
            source=InputFile(source, self.encoding, binder.wanted, **self.layout),
            output=output,
            target=self.target,
            job=job | flags | {"--encoding": self.encoding},
            overwrite=self.overwrite,
            concurrency=self.concurrency,
            settings=self.settings,
            trace=self.trace,
        ).run(check)


def _source_files(program: str) -> list[Path]:
    """A loaded program's file, and then the modules and packages beside it that have been imported."""
    name, _, suffix = program.rpartition(":")
    path = Path(name if name and suffix.isidentifier() else program.removesuffix(":"))
    folder, files = path.resolve().parent, set()
    for name, module in list(sys.modules.items()):
        root, file = folder / name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        is_beside = isinstance(file, str) and file.startswith((f"{root}.py", f"{root}{os.sep}"))
        if is_beside and root.name != "forkwright":
            files.add(Path(str(file)))
    return [path, *sorted(files)]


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
