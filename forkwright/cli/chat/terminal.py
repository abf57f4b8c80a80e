"""A chat's input and output. Replies go to stdout and all else to stderr, so that a pipe gets only them."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from io import TextIOWrapper
from pathlib import Path

import typer
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.output import create_output

from forkwright.protocol.errors import InputError
from forkwright.protocol.events import ToolRun

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RESULT_CHARACTERS = 300


class Terminal:
    def __init__(self, keeps_history: bool, approves_all: bool) -> None:
        self.is_interactive = bool(sys.stdin and sys.stdin.isatty())
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        self._keeps_history = keeps_history
        self._approves_all = approves_all
        self._approved: set[str] = set()
        self._open_line: bool | None = None
        """Whether the unfinished line is on stderr, or None if there is none."""

    def lines(self, prompt: Callable[[], str], commands: Iterable[str]) -> Iterator[str]:
        if not self.is_interactive:
            yield from (line.rstrip("\r\n") for line in _piped_lines())
            return
        session: PromptSession[str] = PromptSession(
            history=_history() if self._keeps_history else InMemoryHistory(),
            completer=WordCompleter(list(commands), sentence=True),
            complete_while_typing=False,
            output=create_output(always_prefer_tty=True),
        )
        with suppress(EOFError):
            while True:
                with suppress(KeyboardInterrupt):  # It clears the line, as in a shell.
                    yield session.prompt([("bold ansicyan", prompt())])

    def piped_text(self) -> str:
        return "" if self.is_interactive else "".join(_piped_lines())

    def reply(self, text: str) -> None:
        self._write(text, is_aside=False)

    def reasoning(self, text: str) -> None:
        self._write(text, is_aside=True)

    def note(self, text: str, color: str | None = None) -> None:
        self._end_line()
        typer.secho(_printable(text), err=True, fg=color, dim=color is None)

    def tool_result(self, run: ToolRun) -> None:
        outcome = " ".join((run.error or run.result).split())
        self.note(
            f"{_signature(run)} → {outcome[:_RESULT_CHARACTERS]}{'…' * (len(outcome) > _RESULT_CHARACTERS)}"
        )

    async def approve(self, run: ToolRun) -> bool:
        if self._approves_all or run.name in self._approved:
            return True
        if not self.is_interactive:
            self.note(f"Piped input cannot approve {run.name}: give --yes to run tools without asking.")
            return False
        self.note(_signature(run), color="yellow")
        session: PromptSession[str] = PromptSession(output=create_output(always_prefer_tty=True))
        try:
            answer = await session.prompt_async("Run it? [y]es, [a]lways, [N]o: ", handle_sigint=False)
        except (EOFError, KeyboardInterrupt):
            return False
        if (answer := answer.strip().lower()) in ("a", "always"):
            self._approved.add(run.name)
        return answer in ("y", "yes", "a", "always")

    def _write(self, text: str, is_aside: bool) -> None:
        if self._open_line is not is_aside:
            self._end_line()
        if is_aside:
            typer.secho(_printable(text), err=True, nl=False, dim=True)
        else:
            print(_printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        self._open_line = None if text.endswith("\n") else is_aside

    def _end_line(self) -> None:
        if self._open_line is not None:
            typer.echo(err=self._open_line)
            self._open_line = None


def _piped_lines() -> Iterator[str]:
    if not isinstance(sys.stdin, TextIOWrapper):
        return
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        for line in sys.stdin:
            if "\0" in line:
                raise InputError("The piped input is not UTF-8 text: it has a NUL, as UTF-16 does")
            yield line
    except UnicodeDecodeError as error:
        raise InputError(f"The piped input is not UTF-8 text: {error.reason}") from None


def _printable(text: str) -> str:
    """Escape sequences from a model or a tool could rewrite the screen, or what is about to be approved."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r\n", "\n"))


def _signature(run: ToolRun) -> str:
    return f"{run.name}({json.dumps(run.arguments, ensure_ascii=False)})"


def _history() -> History:
    path = Path(typer.get_app_dir("forkwright"), "history")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
