"""Locates a model's files and reads its config, without loading its weights."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forkwright.hub.files import find_file, gguf_files, is_gguf, read_object
from forkwright.hub.gguf import read_header
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.architecture import Architecture, read_architecture
from forkwright.runtime.models.families.config import UnsupportedSetting
from forkwright.runtime.models.families.table import TUNED_TYPES
from forkwright.runtime.models.general.model import GeneralModel
from forkwright.runtime.models.gguf.config import read_config
from forkwright.runtime.models.gguf.tensors import Gguf
from forkwright.runtime.models.quantized.schemes import take_index
from forkwright.runtime.models.weights import Index, has_float16, index_safetensors

_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """A supported model. Weights are not downloaded until `weight_files` is called, except for GGUF files."""

    name: str
    model: Architecture | GeneralModel
    index: Index = index_safetensors

    @classmethod
    def open(cls, model: str | Path) -> "Checkpoint":
        name = str(Path(model).expanduser()) if str(model).startswith("~") else str(model)
        if isinstance(model, Path) and not Path(name).exists():
            raise ModelError(f"Cannot find the model {name!r}: there is no such folder or file")
        if is_gguf(name):
            return cls._open_gguf(name)
        config = find_file(name, "config.json")
        if config is None:
            raise ModelError(
                f"Cannot find the model {name!r}: it has no config.json, or is out of reach. "
                f"A GGUF model is named by its file, as in '{name}/model.gguf'"
            )
        fields = read_object(config)
        with _errors_naming(name):
            index = take_index(name, fields)
            return cls(name, _describe(fields), index)

    @classmethod
    def _open_gguf(cls, name: str) -> "Checkpoint":
        header = read_header(gguf_files(name))
        with _errors_naming(name):
            architecture = read_architecture(read_config(header))
        return cls(name, architecture, Gguf(architecture).index)

    @property
    def architecture(self) -> Architecture:
        """For what only the tuned decoder can do."""
        if isinstance(self.model, GeneralModel):
            raise ModelError(
                f"{self.name!r} runs on transformers' code, which supports neither adapters nor several ranks"
            )
        return self.model

    @property
    def vocabulary_size(self) -> int:
        """The width of the logits, which may exceed the tokenizer's count."""
        return self.model.vocabulary_size

    @property
    def max_context(self) -> int:
        return self.model.max_context

    def is_float16(self) -> bool:
        """Whether the weights are float16. Never for GGUF, whose F16 says nothing about training."""
        return not is_gguf(self.name) and has_float16(self.weight_files())

    def weight_files(self) -> list[Path]:
        if is_gguf(self.name):
            return gguf_files(self.name)
        if single_file := find_file(self.name, _WEIGHTS):
            return [single_file]
        index = find_file(self.name, _SHARD_INDEX)
        if index is None:
            raise ModelError(f"The model {self.name!r} has no {_WEIGHTS}; only safetensors weights are read")
        shards = read_object(index).get("weight_map")
        if not isinstance(shards, dict):
            raise ModelError(f"{index} has no weight_map")
        return [self._shard(file) for file in sorted(set(map(str, shards.values())))]

    def _shard(self, file: str) -> Path:
        path = find_file(self.name, file) if Path(file).name == file else None
        if path is None:
            raise ModelError(f"The model {self.name!r} has no file {file!r}, which its index names")
        return path


def _describe(fields: dict[str, Any]) -> Architecture | GeneralModel:
    """For the tuned decoder if it can run the model, and otherwise for the general path."""
    try:
        return read_architecture(fields)
    except ModelError as error:
        refusal = error
    from forkwright.runtime.models.general import classes, probe  # transformers takes seconds to import.

    text = fields.get("text_config")
    text_type = text.get("model_type") if isinstance(text, dict) else None
    for model_type in (str(fields.get("model_type")), str(text_type or fields.get("model_type"))):
        if model_type not in TUNED_TYPES:
            return probe.probe(classes.read_config(fields), f"{model_type} is not a tuned family")
    # transformers would run a tuned family's config even if it had to ignore the setting that was refused.
    if isinstance(refusal, UnsupportedSetting):
        with suppress(ModelError):
            if classes.declares(config := classes.read_config(fields), refusal.field):
                return probe.probe(config, str(refusal))
    raise refusal


@contextmanager
def _errors_naming(model: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Cannot run the model {model!r}: {error}") from error.__cause__
