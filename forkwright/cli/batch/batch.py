"""Runs a program on each row of a file, resuming after the last row in the output."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import typer

import forkwright as fw
from forkwright.cli.batch.binding.binder import Binder
from forkwright.cli.batch.output.formats import Format, JsonLines
from forkwright.cli.batch.output.manifest import Job, ResumeError
from forkwright.cli.batch.output.output_file import OutputFile
from forkwright.cli.batch.output.records import Recorder
from forkwright.cli.batch.output.stdout import Stdout
from forkwright.cli.batch.output.version_1 import UNCHECKED, check_version_1
from forkwright.cli.batch.progress import ProgressBar
from forkwright.cli.batch.readers.notes import Notes
from forkwright.cli.batch.readers.row import Row
from forkwright.cli.batch.readers.sources import Source
from forkwright.cli.target import Target
from forkwright.programs.client import Client
from forkwright.programs.trace import write_page
from forkwright.protocol.errors import InputError, OverloadError, UnreachableError

TRACED_ROWS = 10
_CHECKED_ROWS = 100

Output = OutputFile | Stdout


@dataclass(frozen=True, kw_only=True)
class BatchJob:
    binder: Binder
    source: Source
    output: Path | None
    """Without one, the records are printed."""
    format: Format = field(default_factory=JsonLines)
    recorder: Recorder = field(default_factory=Recorder)
    is_temporary: bool = False
    """Whether the output is deleted afterwards."""
    target: Target
    job: Job
    overwrite: bool
    concurrency: int
    settings: dict[str, Any]
    trace: Path | None

    def run(self, check: Callable[[Client], None] = lambda client: None) -> None:
        """Runs the remaining rows. The files are checked first, so mistakes fail before a model loads."""
        notes = Notes()
        total = self._check_and_count_rows(notes)
        job = self.job | self.source.reading() | {"input": self.source.digest()}
        output: Output = OutputFile(self.output, self.overwrite, self.format) if self.output else Stdout()
        with closing(output), ExitStack() as opened:
            self._check_resume(output, job, total)
            if client := opened.enter_context(self.target.open()) if output.rows < total else None:
                check(client)
            job |= self.target.fingerprint()
            if output.manifest and output.manifest.version > 1:
                output.manifest.check(job)
            output.begin(job)
            for note in notes:
                _say(f"{self.source.name}, {note}")
            summary = f" ({self._run_rows(client, output, total)})" if client else ""
        if self.source.digest() != job["input"]:
            raise InputError(f"{self.source.name} changed during the run, so the output may not match it")
        place = f" in {self.output}" if self._can_resume else ""
        _say(f"{output.rows} rows{place}, {output.failures} of them errors{summary}")
        if output.failures == output.rows:
            raise typer.Exit(1)

    @property
    def _can_resume(self) -> bool:
        return bool(self.output) and not self.is_temporary

    def _check_and_count_rows(self, notes: Notes) -> int:
        """Returns the number of rows. If the first rows are all invalid, the whole file is rejected."""
        first, total = [], 0
        for total, row in enumerate(self.source.rows(notes), 1):
            self.binder.observe(row)
            if total <= _CHECKED_ROWS:
                first.append(row)
        if not first:
            raise InputError(f"{self.source.name} has no rows" + "".join(f"; {note}" for note in notes))
        try:
            self.binder.settle(notes)
            self.recorder.check(first)
        except InputError as error:
            raise InputError(f"{self.source.name}, {error}") from None
        if all(isinstance(self._bind(row), str) for row in first):
            problem = f"{first[0].place}: {self._bind(first[0])}"
            raise InputError(f"{self.source.name}, {'; '.join([problem, *notes])}")
        return total

    def _check_resume(self, output: Output, job: Job, total: int) -> None:
        """Compares all that is known before the model loads."""
        if not output.manifest:
            return
        if output.manifest.version == 1:
            check_version_1(output.manifest, job, self.target.model, self.source, output.rows)
        else:
            output.manifest.check(job | self.target.flags())
        if output.rows > total:
            raise ResumeError(
                output.manifest.output, f"it has {output.rows} rows, and the input only {total}"
            )

    def _run_rows(self, client: Client, output: Output, total: int) -> str:
        """Returns a summary of the speed."""
        if output.manifest:
            caveat = f". {UNCHECKED}" if output.manifest.version == 1 else ""
            _say(f"Resuming after row {output.rows} of {total}{caveat}")
        try:
            with ProgressBar(output.rows, total) as progress:
                self._map(client, output, progress)
        except (KeyboardInterrupt, fw.Error):
            advice = " The same command resumes." if self._can_resume else ""
            _say(f"Stopped after row {output.rows} of {total}.{advice}")
            raise
        return progress.summary

    def _bind(self, row: Row) -> fw.Call[Any] | str:
        """The program call for a row, or an error message if the row is invalid."""
        try:
            return row.fault or self.binder.bind(row)
        except InputError as error:
            return str(error)

    def _map(self, client: Client, output: Output, progress: ProgressBar) -> None:
        rows: deque[Row] = deque()
        traces: dict[str, fw.Trace] = {}
        # Rows are indexed from the file's start, so that a resumed run samples the same tokens.
        mapping = client._mapping(self.concurrency, {"logprobs": False, **self.settings})  # type: ignore[typeddict-item]
        with closing(mapping.results(self._calls(output.rows, rows), output.rows)) as results:
            for result in results:
                _check_backend(client, result.error)
                output.write(self.recorder.record(rows.popleft(), result))
                progress.advance(result.usage)
                if self.trace and len(traces) < TRACED_ROWS:
                    traces[f"Row {output.rows}"] = result.trace
                    write_page(traces, self.trace)

    def _calls(self, done: int, rows: deque[Row]) -> Iterator[fw.Call[Any]]:
        for row in islice(self.source.rows(), done, None):
            rows.append(row)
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


def _say(message: str) -> None:
    typer.echo(message, err=True)
