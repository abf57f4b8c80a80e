"""Runs a program on each row of a file, resuming after the last row in the output."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import typer

import forkwright as fw
from forkwright.cli.batch.binding.binder import Binder
from forkwright.cli.batch.output.output_file import Job, OutputFile
from forkwright.cli.batch.progress import ProgressBar
from forkwright.cli.batch.readers.input_file import InputFile
from forkwright.cli.batch.readers.row import Row
from forkwright.programs.client import Client
from forkwright.programs.schemas.data import to_data
from forkwright.programs.trace import write_page
from forkwright.protocol.errors import InputError, OverloadError, UnreachableError

TRACED_ROWS = 10
_CHECKED_ROWS = 100


@dataclass(frozen=True, kw_only=True)
class BatchJob:
    binder: Binder
    source: InputFile
    output: Path
    job: Job
    overwrite: bool
    concurrency: int
    settings: dict[str, Any]
    trace: Path | None

    def run(self, open_client: Callable[[], Client]) -> None:
        """Runs the remaining rows. The files are checked first, so mistakes fail before a model loads."""
        total = self._check_and_count_rows()
        with closing(
            OutputFile(self.output, self.job | {"input": _digest(self.source.path)}, self.overwrite)
        ) as output:
            summary = ""
            if output.rows < total:
                if output.rows:
                    typer.echo(f"Resuming after row {output.rows} of {total}", err=True)
                try:
                    with open_client() as client, ProgressBar(output.rows, total) as progress:
                        self._map(client, output, progress)
                except KeyboardInterrupt:
                    typer.echo(
                        f"Stopped after row {output.rows} of {total}. The same command resumes.", err=True
                    )
                    raise
                summary = f" ({progress.summary})"
        typer.echo(
            f"{output.rows} rows in {self.output}, {output.failures} of them errors{summary}", err=True
        )
        if output.failures == output.rows:
            raise typer.Exit(1)

    def _check_and_count_rows(self) -> int:
        """Returns the number of rows. If the first rows are all invalid, the whole file is rejected."""
        if self.output.exists() and self.source.path.exists() and self.output.samefile(self.source.path):
            raise InputError("--output would overwrite --input")
        if self.output.exists() and not self.output.is_file():
            raise InputError(
                f"Cannot write {self.output}: --output must be a file, which a later run can resume"
            )
        rows = self.source.rows()
        first = list(islice(rows, _CHECKED_ROWS))
        if not first:
            raise InputError(f"{self.source.path} has no rows")
        if all(isinstance(self._bind(row), str) for row in first):
            raise InputError(f"{self.source.path}, line {first[0].line}: {self._bind(first[0])}")
        return len(first) + sum(1 for _ in rows)

    def _bind(self, row: Row) -> fw.Call[Any] | str:
        """The program call for a row, or an error message if the row is invalid."""
        try:
            return row.fault or self.binder.bind(row)
        except InputError as error:
            return str(error)

    def _map(self, client: Client, output: OutputFile, progress: ProgressBar) -> None:
        lines: deque[int] = deque()
        traces: dict[str, fw.Trace] = {}
        # Rows are indexed from the file's start, so that a resumed run samples the same tokens.
        mapping = client._mapping(self.concurrency, {"logprobs": False, **self.settings})  # type: ignore[typeddict-item]
        with closing(mapping.results(self._calls(output.rows, lines), output.rows)) as results:
            for result in results:
                _check_backend(client, result.error)
                output.write(_record(result, lines.popleft()))
                progress.advance(result.usage)
                if self.trace and len(traces) < TRACED_ROWS:
                    traces[f"Row {output.rows}"] = result.trace
                    write_page(traces, self.trace)

    def _calls(self, done: int, lines: deque[int]) -> Iterator[fw.Call[Any]]:
        for row in islice(self.source.rows(), done, None):
            lines.append(row.line)
            bound = self._bind(row)
            yield _bad_row(bound) if isinstance(bound, str) else bound


@fw.program
def _bad_row(s: fw.State, fault: str) -> None:
    raise InputError(fault)


def _check_backend(client: Client, error: Exception | None) -> None:
    """Raises if the backend, not the row, caused `error`. The row stays unwritten, so a resume retries it."""
    if isinstance(error, UnreachableError | OverloadError):
        raise error
    if isinstance(error, fw.EngineError | fw.CancelledError | fw.AuthenticationError):
        client.run(_probe())


@fw.program
def _probe(s: fw.State) -> None:
    """A program that fails only if the backend cannot serve any request."""
    s.text()


def _record(result: fw.Result[Any], line: int) -> dict[str, Any]:
    error = result.error
    if error is None:
        try:
            return {"value": to_data(result.value)}
        except fw.Error as serialization_error:
            error = serialization_error
    message = str(error) if isinstance(error, fw.Error) else f"{type(error).__name__}: {error}"
    partial_text = {"text": error.text} if isinstance(error, fw.ConstraintError) else {}
    return {"error": f"line {line}: {message}", "line": line, **partial_text}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
