"""The `forkwright` command. Each command imports what it needs only when it runs, so that help is instant."""

import errno
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from forkwright.cli.batch.commands import evaluate, extract, run
from forkwright.cli.bench.command import bench
from forkwright.cli.chat.command import chat
from forkwright.cli.demo import demo
from forkwright.cli.options import Command
from forkwright.cli.serve import serve
from forkwright.protocol.errors import Error

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _PlainSwitches(TyperCommand):
    """typer would show a switch's type in the help, as if it took a value."""

    def get_params(self, ctx: Any) -> Any:
        parameters = super().get_params(ctx)
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Group(TyperGroup, _PlainSwitches):
    pass


app = typer.Typer(
    cls=_Group,
    help="A runtime for LLM programs: fork, join, call tools and return typed values.",
    context_settings={"help_option_names": ["--help", "-h"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Command] = {
    "chat": chat,
    "demo": demo,
    "run": run,
    "extract": extract,
    "eval": evaluate,
    "serve": serve,
    "bench": bench,
}
for name, command in _COMMANDS.items():
    app.command(name, cls=_PlainSwitches)(command)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        typer.echo(f"forkwright {version('forkwright')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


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
