"""Reads a chat's lines, and runs each as a message or as a command."""

import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import forkwright as fw
from forkwright.cli.batch.readers.schema import load_schema
from forkwright.cli.chat.conversation import Conversation
from forkwright.cli.chat.replies import Responder
from forkwright.cli.chat.terminal import Terminal
from forkwright.programs.extraction.outline import outline
from forkwright.programs.schemas.value_types import value_type_of
from forkwright.programs.session.saved import StateFile
from forkwright.protocol.errors import ContextLengthError, InputError
from forkwright.protocol.transcript import Text, Turn

_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)
_QUITS = ("/quit", "/exit", "/bye")


class Chat:
    """Each command's docstring is its help: what it takes, a colon, and what it does."""

    def __init__(
        self, conversation: Conversation, responder: Responder, terminal: Terminal, images: list[Any]
    ) -> None:
        self._conversation = conversation
        self._responder = responder
        self._terminal = terminal
        self._images = images
        self._retries = 0
        self._commands: dict[str, Callable[[str], None]] = {
            "/back": self._back,
            "/retry": self._retry,
            "/fork": self._fork,
            "/switch": self._switch,
            "/branches": self._branches,
            "/new": self._new,
            "/system": self._system,
            "/schema": self._schema,
            "/image": self._image,
            "/save": self._save,
            "/load": self._load,
            "/help": self._help,
        }

    def run(self, prompt: str | None) -> bool:
        """False if a piped line failed."""
        if prompt is not None:
            self._say("\n\n".join(filter(None, [self._terminal.piped_text().strip("\r\n"), prompt])))
            return True
        if self._terminal.is_interactive:
            self._terminal.note(f"{self._conversation.model}. Type /help for commands, and Ctrl-D to leave.")
            self._recall()
        succeeded = True
        for line in self._terminal.lines(self._prompt, [*self._commands, "/quit"]):
            if line.strip().lower() in _QUITS:
                break
            if line.strip():
                succeeded &= self._attempt(line)
        return succeeded or self._terminal.is_interactive

    def _attempt(self, line: str) -> bool:
        images = len(self._images)
        try:
            self._dispatch(line)
        except fw.Error as error:
            hint = ". /back and /new make room" if isinstance(error, ContextLengthError) else ""
            self._terminal.note(f"{error}{hint}", color="red")
            if images > len(self._images):
                self._terminal.note("The message's pictures are no longer attached.")
            return False
        return True

    def _dispatch(self, line: str) -> None:
        if not (found := _COMMAND.fullmatch(line.strip())):
            self._say(line[1:] if line[0] == "/" and _COMMAND.fullmatch(line[1:].rstrip()) else line)
        elif command := self._commands.get(found[1].lower().replace("?", "help")):
            command(found[2] or "")
        else:
            raise InputError(
                f"There is no command {found[1]}: see /help, or send it as text with /{found[1]}"
            )

    def _prompt(self) -> str:
        return f"{self._conversation.branch}> " if len(self._conversation.branches) > 1 else "> "

    def _say(self, text: str) -> None:
        if (schema := self._responder.schema) is not None:
            text += f"\n\n{outline(value_type_of(schema).schema)}"
        images, self._images, self._retries = self._images, [], 0
        turn = Turn("user", (*(part.image for part in images), Text(text)))
        self._conversation.transcript = self._responder.answer(self._conversation.transcript.add(turn))

    def _recall(self) -> None:
        """Shows where a branch stands."""
        for turn in self._conversation.transcript.turns[-2:]:
            self._terminal.note(f"{turn.role or 'text'}: {_excerpt(turn.text)}")

    def _back(self, count: str) -> None:
        """[N]: Take back your last N messages, and their replies."""
        if count and not (count.isascii() and count.isdigit() and len(count) < 10):
            raise InputError(f"/back takes a number of messages, not {count!r:.60}")
        self._conversation.transcript, _ = self._conversation.last_question(int(count or 1))
        self._recall()

    def _retry(self, _: str) -> None:
        """: Answer your last message again."""
        before, question = self._conversation.last_question()
        self._retries += 1
        self._conversation.transcript = self._responder.answer(before.add(question), self._retries)

    def _fork(self, name: str) -> None:
        """[NAME]: Continue on a new branch, and keep this one."""
        earlier = self._conversation.branch
        self._conversation.fork(name)
        self._terminal.note(f"On branch {self._conversation.branch}. /switch {earlier} goes back.")

    def _switch(self, name: str) -> None:
        """NAME: Go to another branch."""
        self._conversation.switch(name)
        self._recall()

    def _branches(self, _: str) -> None:
        """: List the branches."""
        for name, transcript in self._conversation.branches.items():
            asked = [turn.text for turn in transcript.turns if turn.role == "user"] or [""]
            mark = "*" if name == self._conversation.branch else " "
            self._terminal.note(f"{mark} {name}  {_excerpt(asked[-1])}")

    def _new(self, _: str) -> None:
        """: Empty this branch, but for its system prompt."""
        self._conversation.clear()

    def _system(self, text: str) -> None:
        """[TEXT]: Set the system prompt, or remove it."""
        self._conversation.set_system(text)

    def _schema(self, source: str) -> None:
        """[FILE]: Give replies a schema, as with --schema, or remove it."""
        self._responder.schema = load_schema(str(_path(source))) if source else None

    def _image(self, path: str) -> None:
        """FILE: Attach a picture to your next message."""
        self._images.append(fw.image(_path(path)))

    def _save(self, path: str) -> None:
        """FILE: Save this branch."""
        self._conversation.save(_path(path))
        self._terminal.note(f"Saved {path}")

    def _load(self, path: str) -> None:
        """FILE: Replace this branch with a saved one."""
        self._conversation.load(StateFile.read(_path(path)))
        self._recall()

    def _help(self, _: str) -> None:
        """: Show this."""
        for name, command in self._commands.items():
            arguments, _, meaning = (inspect.getdoc(command) or "").partition(": ")
            self._terminal.note(f"{f'{name} {arguments}':16}{meaning}")
        self._terminal.note(
            "Ctrl-C stops a reply, and Ctrl-D or /quit leaves. // starts a message with a slash."
        )


def _path(text: str) -> Path:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    if not text:
        raise InputError("This command takes a file's path")
    return Path(os.path.expanduser(text.strip("'\"").replace("\\ ", " ")))


def _excerpt(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 100 else f"{line[:99]}…"
