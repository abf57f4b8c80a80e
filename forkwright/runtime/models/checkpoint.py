"""A model's files, in a folder or on the hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError

from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.architecture import Architecture, read_architecture

_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """A model that can be run. Its weights are not fetched until `weight_files` is called."""

    name: str
    architecture: Architecture

    @classmethod
    def open(cls, model: str | Path) -> "Checkpoint":
        name = str(Path(model).expanduser()) if str(model).startswith("~") else str(model)
        if isinstance(model, Path) and not Path(name).is_dir():
            raise ModelError(f"Cannot find the model {name!r}: there is no such folder")
        config = _find(name, "config.json")
        if config is None:
            raise ModelError(f"Cannot find the model {name!r}: it has no config.json, or is out of reach")
        fields = _read_object(config)
        try:
            return cls(name, read_architecture(fields))
        except ModelError as error:
            raise ModelError(f"Cannot run the model {name!r}: {error}") from error.__cause__

    @property
    def vocabulary_size(self) -> int:
        """The width of the logits, which may exceed the tokenizer's count."""
        return self.architecture.vocabulary_size

    @property
    def max_context(self) -> int:
        return self.architecture.max_context

    def weight_files(self) -> list[Path]:
        if whole := _find(self.name, _WEIGHTS):
            return [whole]
        index = _find(self.name, _SHARD_INDEX)
        if index is None:
            raise ModelError(f"The model {self.name!r} has no {_WEIGHTS}; only safetensors weights are read")
        shards = _read_object(index).get("weight_map")
        if not isinstance(shards, dict):
            raise ModelError(f"{index} has no weight_map")
        return [self._shard(file) for file in sorted(set(map(str, shards.values())))]

    def _shard(self, file: str) -> Path:
        path = _find(self.name, file) if Path(file).name == file else None
        if path is None:
            raise ModelError(f"The model {self.name!r} has no file {file!r}, which its index names")
        return path


def _find(model: str, file: str) -> Path | None:
    """One of the model's files, downloaded if need be, or None if it has no such file."""
    if model and Path(model).is_dir():
        path = Path(model, file)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(model, file))
    except EntryNotFoundError:
        return None
    except HFValidationError:
        raise ModelError(f"Cannot find the model {model!r}: it is neither a folder nor a hub name") from None
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"Cannot get the model {model!r} from a folder or from the hub: {reason}") from error


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"Cannot read {path}: it is not a JSON object")
    return value
