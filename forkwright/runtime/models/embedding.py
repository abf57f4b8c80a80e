"""Sentence embeddings, from models in the sentence-transformers layout, on transformers' code."""

import json
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from forkwright.hub.files import cached_revision, find_file, read_object
from forkwright.protocol.errors import ContextLengthError, ModelError
from forkwright.protocol.events import Embeddings
from forkwright.runtime.models.general.weights import without_progress_bars

_BATCH_TOKENS = 2048
_MOST_CHARACTERS_PER_TOKEN = 100

_Step = Callable[[Tensor], Tensor]

# They take texts by tokens by features. A batch has texts of one length, so there is no padding to leave out.
_POOLINGS: dict[str, _Step] = {
    "cls": lambda states: states[:, 0],
    "max": lambda states: states.amax(1),
    "mean": lambda states: states.mean(1),
    "lasttoken": lambda states: states[:, -1],
}


class EmbeddingModel:
    def __init__(self, name: str) -> None:
        self._name = name
        modules = find_file(name, "modules.json")
        if modules is None:
            raise ModelError(f"{name!r} is no sentence-transformers model: it has no modules.json")
        try:
            self._steps = [
                step for module in json.loads(modules.read_bytes()) for step in self._module(module)
            ]
            source: dict[str, Any] = {"revision": cached_revision(name) or "main", "trust_remote_code": False}
            self._tokenizer = AutoTokenizer.from_pretrained(name, **source)
            with without_progress_bars():
                self._model = AutoModel.from_pretrained(name, dtype=torch.float32, **source)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ModelError(f"Cannot load the embedding model {name!r}: {error}") from error
        settings = self._settings("sentence_bert_config.json")
        self._lowers_case = bool(settings.get("do_lower_case"))
        self._limit: int = settings.get("max_seq_length") or min(
            self._tokenizer.model_max_length, self._model.config.max_position_embeddings
        )

    @torch.inference_mode()
    def embed(self, texts: Sequence[str], truncate: bool) -> Embeddings:
        ids = [self._tokenize(text, truncate) for text in texts]
        vectors: dict[int, Tensor] = {}
        by_length = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        for length, group in groupby(by_length, lambda index: len(ids[index])):
            indices, size = list(group), max(_BATCH_TOKENS // length, 1)
            for batch in (indices[start : start + size] for start in range(0, len(indices), size)):
                rows = self._model(torch.tensor([ids[index] for index in batch])).last_hidden_state
                for step in self._steps:
                    rows = step(rows)
                vectors.update(zip(batch, rows, strict=True))
        return Embeddings([vectors[index].numpy().tobytes() for index in range(len(ids))], sum(map(len, ids)))

    def _tokenize(self, text: str, truncate: bool) -> list[int]:
        start = text[: self._limit * _MOST_CHARACTERS_PER_TOKEN]
        ids: list[int] = self._tokenizer.encode(
            start.lower() if self._lowers_case else start,
            truncation=True,
            max_length=self._limit + (not truncate),
            split_special_tokens=True,
        )
        if not truncate and (len(ids) > self._limit or start != text):
            raise ContextLengthError(
                f"{self._name} embeds at most {self._limit} tokens, and {text!r:.60} has more"
            )
        return ids or [self._tokenizer.eos_token_id]

    def _module(self, module: dict[str, str]) -> list[_Step]:
        folder = PurePosixPath(module["path"])
        match module["type"].rpartition(".")[2]:
            case "Transformer" if not module["path"]:
                return []
            case "Pooling":
                return [_pooling(self._settings(str(folder / "config.json")))]
            case "Dense":
                return self._dense(folder)
            case "Normalize":
                return [functional.normalize]
        raise ValueError(f"its module {module['type']} is not supported")

    def _dense(self, folder: PurePosixPath) -> list[_Step]:
        activation = self._settings(str(folder / "config.json"))["activation_function"].rpartition(".")[2]
        file = find_file(self._name, str(folder / "model.safetensors"))
        if file is None or activation not in ("Identity", "Tanh"):
            raise ValueError(f"{folder} needs safetensors weights, and tanh or no activation")
        weights = {name: tensor.float() for name, tensor in load_file(file).items()}
        return [
            lambda rows: functional.linear(rows, weights["linear.weight"], weights.get("linear.bias")),
            *[torch.tanh] * (activation == "Tanh"),
        ]

    def _settings(self, file: str) -> dict[str, Any]:
        path = find_file(self._name, file)
        return read_object(path) if path else {}


def _pooling(settings: dict[str, Any]) -> _Step:
    """Older files have a flag for each mode, such as `pooling_mode_mean_tokens`."""
    flags = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    flagged = [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token") for key in flags
    ]
    modes = [settings["pooling_mode"]] if "pooling_mode" in settings else flagged
    if len(modes) != 1 or modes[0] not in list(_POOLINGS):
        raise ValueError(f"its pooling, {modes}, is not one of {', '.join(_POOLINGS)}")
    return _POOLINGS[modes[0]]
