"""Output that is printed, and so cannot be resumed."""

import typer

from forkwright.cli.batch.output.formats import JsonLines, Record
from forkwright.cli.batch.output.manifest import Job


class Stdout:
    """It has the methods of `OutputFile`."""

    manifest = None

    def __init__(self) -> None:
        self.rows = 0
        self.failures = 0

    def begin(self, job: Job) -> None:
        pass

    def write(self, record: Record) -> None:
        self.rows += 1
        self.failures += "error" in record
        typer.echo(JsonLines().encode({"row": self.rows} | record), nl=False)

    def close(self) -> None:
        pass
