"""Locates a model's files and reads its config, without loading its weights."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from forkwright.hub.disk_cache import DiskCache, file_identity, library_identity, source_digest
from forkwright.hub.files import find_file, gguf_files, is_gguf, read_object
from forkwright.protocol.errors import ModelError

if TYPE_CHECKING:  # These import torch, which a warm start on the CPU does without.
    from forkwright.runtime.models.architecture import Architecture
    from forkwright.runtime.models.description import Description
    from forkwright.runtime.models.general.model import GeneralModel
    from forkwright.runtime.models.weights import Index

VERSION = 1

_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


class Summary(NamedTuple):
    """What an engine needs to know of a model, which the start cache keeps."""

    vocabulary_size: int
    """The width of the logits, which may exceed the tokenizer's count."""
    max_context: int
    active_parameters: int
    is_tuned: bool
    image_span: int | None
    """None unless it reads images. Otherwise as `ImageSupport.span`."""


class Checkpoint:
    """A supported model. Weights are not downloaded until `weight_files` is called, except for GGUF files."""

    def __init__(self, name: str, description: Description | None = None) -> None:
        self.name = name
        self._description = description
        self._exported_layers: tuple[int, ...] = ()

    @classmethod
    def open(cls, model: str | Path) -> Checkpoint:
        name = str(Path(model).expanduser()) if str(model).startswith("~") else str(model)
        if isinstance(model, Path) and not Path(name).exists():
            raise ModelError(f"Cannot find the model {name!r}: there is no such folder or file")
        checkpoint, cache = cls(name), DiskCache.from_environment()
        entry = cache.name("summary", checkpoint.cache_key())
        if summary := cache.load(entry, Summary):
            checkpoint.summary = summary
        else:
            summary = checkpoint.summary
            if checkpoint.is_unchanged:
                cache.store(entry, summary)
        return checkpoint

    def cache_key(self) -> object:
        """It changes with the config, and with any code that reads configs or packs weights."""
        code = source_digest("hub", "kernels", "protocol", "runtime/models")
        libraries = library_identity("gguf", "torch", "transformers")
        return [VERSION, self._config_identities, code, libraries, self._exported_layers]

    @property
    def is_unchanged(self) -> bool:
        """Whether the config is still the one that `cache_key` stands for."""
        return self._config_identities == list(map(file_identity, self._config_files()))

    @cached_property
    def _config_identities(self) -> list[object]:
        return list(map(file_identity, self._config_files()))

    def exporting(self, layers: tuple[int, ...]) -> Checkpoint:
        """The same model, with `Architecture.exported_layers` set."""
        architecture = replace(self.architecture, exported_layers=layers)
        checkpoint = Checkpoint(self.name, self.description._replace(model=architecture))
        checkpoint._exported_layers, checkpoint._config_identities = layers, self._config_identities
        return checkpoint

    @cached_property
    def summary(self) -> Summary:
        from forkwright.runtime.models.architecture import Architecture

        model = self.model
        is_tuned = isinstance(model, Architecture)
        span = model.images.span if isinstance(model, Architecture) and model.images else None
        return Summary(model.vocabulary_size, model.max_context, model.active_parameters, is_tuned, span)

    @property
    def description(self) -> Description:
        if self._description is None:
            from forkwright.runtime.models.description import describe

            self._description = describe(self.name, self._config_files())
        return self._description

    @property
    def model(self) -> Architecture | GeneralModel:
        return self.description.model

    @property
    def index(self) -> Index:
        return self.description.weight_index

    @property
    def architecture(self) -> Architecture:
        """For what only the tuned decoder can do."""
        if not self.summary.is_tuned:
            raise ModelError(
                f"{self.name!r} runs on transformers' code, without adapters, draft heads or several ranks"
            )
        return cast("Architecture", self.model)

    @property
    def vocabulary_size(self) -> int:
        return self.summary.vocabulary_size

    @property
    def max_context(self) -> int:
        return self.summary.max_context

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

    def _config_files(self) -> list[Path]:
        if is_gguf(self.name):
            return gguf_files(self.name)
        config = find_file(self.name, "config.json")
        if config is None:
            raise ModelError(
                f"Cannot find the model {self.name!r}: it has no config.json, or is out of reach. "
                f"A GGUF model is named by its file, as in '{self.name}/model.gguf'"
            )
        return [config, *config.parent.glob("hf_quant_config.json")]

    def _shard(self, file: str) -> Path:
        path = find_file(self.name, file) if Path(file).name == file else None
        if path is None:
            raise ModelError(f"The model {self.name!r} has no file {file!r}, which its index names")
        return path
