"""A chat's branches. Each is a transcript with its token ids, so going back to one finds its KV cached."""

import os
from itertools import count, filterfalse
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import replace

from forkwright.programs.client import Client
from forkwright.programs.session.saved import StateFile
from forkwright.protocol.errors import InputError
from forkwright.protocol.transcript import Text, Transcript, Turn

FIRST_BRANCH = "main"


class Conversation:
    def __init__(self, client: Client, saved: StateFile | None, autosave: Path | None) -> None:
        self._client = client
        self._autosave = autosave
        self.branch = FIRST_BRANCH
        self.branches = {FIRST_BRANCH: self._checked(saved)}

    @property
    def model(self) -> str:
        return self._file.model.name

    @property
    def transcript(self) -> Transcript:
        return self.branches[self.branch]

    @transcript.setter
    def transcript(self, transcript: Transcript) -> None:
        self.branches[self.branch] = transcript
        self._save_change()

    def load(self, saved: StateFile) -> None:
        self.transcript = self._checked(saved)

    def save(self, path: Path) -> None:
        replace(self._file, transcript=self.transcript, messages=self.transcript.messages()).write(path)

    def set_system(self, text: str) -> None:
        rest = self.transcript.turns[len(self._system()) :]
        self.transcript = self._with_turns((Turn("system", (Text(text),)), *rest) if text else rest)

    def clear(self) -> None:
        self.transcript = self._with_turns(self._system())

    def last_question(self, back: int = 1) -> tuple[Transcript, Turn]:
        """The user's turn that is `back` from the end, and the transcript before it."""
        turns = self.transcript.turns
        asked = [index for index, turn in enumerate(turns) if turn.role == "user"]
        if not 1 <= back <= len(asked):
            raise InputError(f"This branch has {len(asked)} of your messages")
        return self._with_turns(turns[: asked[-back]]), turns[asked[-back]]

    def fork(self, name: str) -> None:
        name = name or next(filterfalse(self._is_taken, map(str, count(1))))
        if self._is_taken(name):
            raise InputError(f"There is a branch named {name!r} already")
        self.branches[name] = self.transcript
        self.branch = name

    def switch(self, name: str) -> None:
        if name not in self.branches:
            raise InputError(f"There is no branch {name!r}; there are {', '.join(self.branches)}")
        self.branch = name

    def _checked(self, saved: StateFile | None) -> Transcript:
        """The engine refuses a file of another model."""
        with self._client.state() as state:
            if saved:
                state._restore(saved.transcript, saved.model)
            checked = StateFile.of(state._snapshot(), {})
        self._file = replace(checked, variables=saved.variables) if saved else checked
        return checked.transcript.end()

    def _is_taken(self, name: str) -> bool:
        return name in self.branches or bool((path := self._file_of(name)) and os.path.exists(path))

    def _file_of(self, branch: str) -> Path | None:
        if not self._autosave or branch == FIRST_BRANCH:
            return self._autosave
        return self._autosave.with_stem(f"{self._autosave.stem}.{quote(branch, safe='')}")

    def _save_change(self) -> None:
        if path := self._file_of(self.branch):
            self.save(path)

    def _system(self) -> tuple[Turn, ...]:
        return tuple(turn for turn in self.transcript.turns[:1] if turn.role == "system")

    def _with_turns(self, turns: tuple[Turn, ...]) -> Transcript:
        return replace(self.transcript, turns=turns).recounted()
