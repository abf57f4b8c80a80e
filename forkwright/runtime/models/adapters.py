"""The LoRA adapters of one runtime: from what a session calls one to its number and its content."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from huggingface_hub import snapshot_download

from forkwright.kernels.interface import LoraWeights
from forkwright.protocol.errors import InputError, ModelError
from forkwright.runtime.models.checkpoint import Checkpoint
from forkwright.runtime.models.lora import CONFIG, WEIGHTS, read_lora

MAX_ADAPTERS = 256

Updates = dict[str, LoraWeights]


class Adaptable(Protocol):
    """A decoder, or the leader of several."""

    def add_adapter(self, updates: Updates) -> None: ...


class Adapter(NamedTuple):
    number: int = 0
    digest: str | None = None
    """Of its arithmetic. The cache is keyed on this, so no name can reach another adapter's pages."""


class AdapterRegistry:
    def __init__(
        self, checkpoint: Checkpoint, sources: Mapping[str, str | Path], opens_folders: bool = False
    ) -> None:
        """Reads and checks the adapters, so that a bad one is refused before the model's weights load."""
        self._opens_folders = opens_folders
        """Whether a session may give a folder for a name. Never on a server, whose clients are strangers."""
        self._checkpoint = checkpoint
        self._waiting = {name: self._read(source) for name, source in sources.items()}
        self._add: Callable[[Updates], None] | None = None
        self._named: dict[str, Adapter] = {}
        self._opened: dict[object, Adapter] = {}
        self._by_digest: dict[str, Adapter] = {}

    def attach(self, decoder: Adaptable) -> None:
        self._add = decoder.add_adapter
        self._named = {name: self._keep(updates) for name, updates in self._waiting.items()}
        self._waiting = {}

    def find(self, name: str | None) -> Adapter:
        """On the engine's thread, between steps."""
        if name is None:
            return Adapter()
        if name in self._named:
            return self._named[name]
        if self._opens_folders and (edition := _edition(name)):
            if edition not in self._opened:
                self._opened[edition] = self._keep(self._read(name))
            return self._opened[edition]
        remedy = "give its folder, or name it in fw.Runtime(adapters={NAME: PATH})"
        raise InputError(
            f"Unknown adapter {name!r:.200}: this runtime has {list(self._named) or 'none'}. To use another, "
            + (remedy if self._opens_folders else "start the server with --adapter NAME=PATH")
        )

    def close(self) -> None:
        self._add = None

    def _read(self, source: str | Path) -> Updates:
        try:
            return read_lora(_folder(source), self._checkpoint.architecture)
        except ModelError as error:
            raise ModelError(f"Cannot use the adapter {str(source)!r}: {error}") from error.__cause__

    def _keep(self, updates: Updates) -> Adapter:
        digest = _digest(updates)
        if digest not in self._by_digest:
            assert self._add, "Adapters are kept only between `attach` and `close`"
            if len(self._by_digest) == MAX_ADAPTERS:
                raise InputError(f"A runtime may hold {MAX_ADAPTERS} adapters")
            try:
                self._add(updates)
            except torch.OutOfMemoryError as error:
                raise ModelError("The adapter does not fit in memory: lower kv_cache_tokens") from error
            self._by_digest[digest] = Adapter(len(self._by_digest) + 1, digest)
        return self._by_digest[digest]


def _folder(source: str | Path) -> Path:
    try:
        if (folder := Path(source).expanduser()).is_dir():
            return folder
        return Path(snapshot_download(str(source), allow_patterns=[CONFIG, WEIGHTS]))
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"it is no folder, and cannot be had from the hub: {reason}") from error


def _edition(name: str) -> object:
    """Changes when the folder is saved to again. None if there is no such folder."""
    try:
        folder = Path(name).expanduser().resolve()
        files = [file.stat() for file in (folder / CONFIG, folder / WEIGHTS) if file.is_file()]
        stamps = tuple((file.st_ino, file.st_size, file.st_ctime_ns) for file in files)
        return (folder, stamps) if name and folder.is_dir() else None
    except (OSError, RuntimeError, ValueError):
        return None


def _digest(updates: Updates) -> str:
    digest = hashlib.sha256()
    for name, update in sorted(updates.items()):
        digest.update(f"{name} {len(update.down)}".encode())
        for part in update:
            digest.update(part.contiguous().numpy().data)
    return digest.hexdigest()
