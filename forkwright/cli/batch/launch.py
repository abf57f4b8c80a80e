"""From the commands' options to a run."""

import hashlib
import json
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import forkwright as fw
from forkwright.cli.batch.batch import BatchJob
from forkwright.cli.batch.binding.binder import Binder, ByName
from forkwright.cli.batch.extraction import Extraction
from forkwright.cli.batch.output.output_file import Job
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.text import read_json
from forkwright.programs.client import Client
from forkwright.programs.interface import ProgramInterface
from forkwright.programs.loading import load_program
from forkwright.programs.schemas.data import to_data
from forkwright.programs.session.settings import RunSettings
from forkwright.protocol.errors import InputError

if TYPE_CHECKING:
    from forkwright.server.replicas.config import ReplicaConfig


@dataclass(frozen=True)
class Launch:
    model: str | None
    url: str | None
    api_key: str | None
    runtime: dict[str, Any]
    cluster_config: "ReplicaConfig | None"
    settings: dict[str, Any]
    trace: Path | None
    encoding: str | None
    overwrite: bool
    concurrency: int

    def __post_init__(self) -> None:
        if (self.model is None) == (self.url is None):
            raise InputError("Give either --model, as in HuggingFaceTB/SmolLM2-360M-Instruct, or --url")
        if self.url and self.cluster_config:
            raise InputError("--replicas goes with --model: a server at --url has its own")
        if self.trace and not self.trace.parent.is_dir():
            raise InputError(f"Cannot write {self.trace}: there is no such folder")
        RunSettings.of(self.settings)

    def once(self, target: str, args: str) -> None:
        call = ProgramInterface(load_program(target)).bind(_arguments(args))
        with self._open() as client:
            (result,) = client.map([call], **self.settings)
        if self.trace:
            result.trace.save(self.trace)
        if result.error:
            raise result.error if isinstance(result.error, fw.Error) else _located(result.error)
        typer.echo(json.dumps(to_data(result.value), ensure_ascii=False))

    def run(self, target: str, args: str, source: Path, output: Path) -> None:
        program, fixed = load_program(target), _arguments(args)
        # The whole file, since a program's types and helpers are as much a part of it as its body.
        path = Path(target.rpartition(":")[0] or target)
        job = {"program": [program.__name__, _digest(path.read_bytes())], "--args": fixed}
        self._batch(ByName(ProgramInterface(program), fixed), job, source, output).run(self._open)

    def extract(self, path: Path, instruction: str, field: str | None, source: Path, output: Path) -> None:
        schema = read_json(path, self.encoding)
        if not isinstance(schema, dict | bool):
            raise InputError(f"{path} is not a JSON Schema, which is an object")
        extraction = Extraction(instruction, schema, field)
        schema_digest = _digest(json.dumps(schema).encode())
        job = {"program": "extract", "schema": schema_digest, "--instruction": instruction, "--field": field}
        self._batch(extraction, job, source, output).run(lambda: self._open(extraction.check))

    def _batch(self, binder: Binder, job: Job, source: Path, output: Path) -> BatchJob:
        sampling = {"--seed": self.settings["seed"], "--temperature": self.settings["temperature"]}
        return BatchJob(
            binder=binder,
            source=InputFile(source, self.encoding, binder.wanted),
            output=output,
            job=job | sampling | {"model": self.model or "served", "--encoding": self.encoding},
            overwrite=self.overwrite,
            concurrency=self.concurrency,
            settings=self.settings,
            trace=self.trace,
        )

    def _open(self, check: Callable[[Client], None] = lambda client: None) -> Client:
        client = self._client()
        with ExitStack() as on_failure:
            check(on_failure.enter_context(client))
            on_failure.pop_all()
        return client

    def _client(self) -> Client:
        if self.model is None:
            return fw.connect(str(self.url), api_key=self.api_key)
        if not self.cluster_config:
            return fw.Runtime(self.model, **self.runtime)
        from forkwright.server.replicas.cluster import start

        return Client(start(self.model, self.cluster_config))


def _arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except ValueError as error:
        raise InputError(f"--args is not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise InputError('--args must be a JSON object, as in \'{"topic": "tea"}\'')
    return arguments


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _located(error: Exception) -> fw.Error:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return fw.Error(f"{frame.filename}, line {frame.lineno}: {type(error).__name__}: {error}")
