"""The `forkwright` command. Each command imports what it needs only when it runs, so that help is instant."""

import errno
import os
import sys

import typer

from forkwright.cli.batch.commands import evaluate, extract, run
from forkwright.cli.bench.command import bench
from forkwright.cli.demo import demo
from forkwright.cli.options import Command
from forkwright.cli.serve import serve
from forkwright.protocol.errors import Error

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

app = typer.Typer(
    help="A runtime for LLM programs: fork, join, call tools and return typed values.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Command] = {
    "demo": demo,
    "run": run,
    "extract": extract,
    "eval": evaluate,
    "serve": serve,
    "bench": bench,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


def main() -> None:
    try:
        app()
    except Error as error:
        sys.exit(f"forkwright: {' '.join(str(error).split())}")
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        # Python flushes stdout again on exit, and would report the same failure with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(f"forkwright: Cannot write {error.filename or 'the output'}: {error.strerror}")
