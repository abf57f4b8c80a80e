"""A runtime's LoRA adapters. Loads them, and resolves a request's adapter name to a number and a digest."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from forkwright.protocol.errors import InputError, ModelError
from forkwright.runtime.models.adaptable import Adaptable
from forkwright.runtime.models.checkpoint import Checkpoint

if TYPE_CHECKING:  # torch is imported only once there is an adapter.
    from forkwright.kernels.layer_weights import LoraWeights

MAX_ADAPTERS = 256

AdapterWeights = dict[str, "LoraWeights"]


class Adapter(NamedTuple):
    number: int = 0
    digest: str | None = None
    """A hash of the scaled weights. It keys the prefix cache, so reusing a name cannot hit stale pages."""


class AdapterRegistry:
    def __init__(
        self, checkpoint: Checkpoint, sources: Mapping[str, str | Path], opens_folders: bool = False
    ) -> None:
        """Reads and checks the adapters, so that a bad one is refused before the model's weights load."""
        self._opens_folders = opens_folders
        """Whether a request may name an adapter by its folder. Never on a server: clients are untrusted."""
        self._checkpoint = checkpoint
        self._unloaded = {name: self._read(source) for name, source in sources.items()}
        self._add: Callable[[AdapterWeights], None] | None = None
        self._named: dict[str, Adapter] = {}
        self._by_folder_version: dict[object, Adapter] = {}
        self._by_digest: dict[str, Adapter] = {}

    def attach(self, model: Adaptable) -> None:
        self._add = model.add_adapter
        self._named = {name: self._load(loras) for name, loras in self._unloaded.items()}
        self._unloaded = {}

    def find(self, name: str | None) -> Adapter:
        """Resolve a request's adapter. It may load one, so call it on the engine's thread, between steps."""
        if name is None:
            return Adapter()
        if name in self._named:
            return self._named[name]
        if self._opens_folders and (version := _folder_version(name)):
            if version not in self._by_folder_version:
                self._by_folder_version[version] = self._load(self._read(name))
            return self._by_folder_version[version]
        remedy = "give its folder, or name it in fw.Runtime(adapters={NAME: PATH})"
        raise InputError(
            f"Unknown adapter {name!r:.200}: this runtime has {list(self._named) or 'none'}. To use another, "
            + (remedy if self._opens_folders else "start the server with --adapter NAME=PATH")
        )

    def close(self) -> None:
        self._add = None

    def _read(self, source: str | Path) -> AdapterWeights:
        from forkwright.runtime.models.lora import read_lora

        try:
            return read_lora(_folder(source), self._checkpoint.architecture)
        except ModelError as error:
            raise ModelError(f"Cannot use the adapter {str(source)!r}: {error}") from error.__cause__

    def _load(self, loras: AdapterWeights) -> Adapter:
        import torch

        digest = _digest(loras)
        if digest not in self._by_digest:
            assert self._add, "Adapters are loaded only between `attach` and `close`"
            if len(self._by_digest) == MAX_ADAPTERS:
                raise InputError(f"A runtime may hold {MAX_ADAPTERS} adapters")
            try:
                self._add(loras)
            except torch.OutOfMemoryError as error:
                raise ModelError("The adapter does not fit in memory: lower kv_cache_tokens") from error
            self._by_digest[digest] = Adapter(len(self._by_digest) + 1, digest)
        return self._by_digest[digest]


def _folder(source: str | Path) -> Path:
    from huggingface_hub import snapshot_download

    from forkwright.runtime.models.lora import CONFIG, WEIGHTS

    try:
        if (folder := Path(source).expanduser()).is_dir():
            return folder
        return Path(snapshot_download(str(source), allow_patterns=[CONFIG, WEIGHTS]))
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"it is no folder, and cannot be had from the hub: {reason}") from error


def _folder_version(name: str) -> object:
    """A key that changes whenever the folder's adapter is saved again. None if there is no such folder."""
    from forkwright.runtime.models.lora import CONFIG, WEIGHTS

    try:
        folder = Path(name).expanduser().resolve()
        files = [file.stat() for file in (folder / CONFIG, folder / WEIGHTS) if file.is_file()]
        stamps = tuple((file.st_ino, file.st_size, file.st_ctime_ns) for file in files)
        return (folder, stamps) if name and folder.is_dir() else None
    except (OSError, RuntimeError, ValueError):
        return None


def _digest(loras: AdapterWeights) -> str:
    digest = hashlib.sha256()
    for name, lora in sorted(loras.items()):
        digest.update(f"{name} {len(lora.down)}".encode())
        for matrix in lora:
            digest.update(matrix.contiguous().numpy().data)
    return digest.hexdigest()
