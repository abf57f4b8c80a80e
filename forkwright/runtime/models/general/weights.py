"""Loads a checkpoint's tensors with `from_pretrained`, which knows each family's old and new names."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.quantizers.base import SequentialLlama4TextExperts
from transformers.utils import logging

from forkwright.kernels.quantization import dense
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.general.model import GeneralModel
from forkwright.runtime.models.general.packing import IMPLEMENTATIONS
from forkwright.runtime.models.weights import Stored


class _LazyTensor(NamedTuple):
    """Read like a slice of a safetensors file, and so only if the model has a place for it."""

    name: str
    stored: Stored
    dtype: torch.dtype

    def __getitem__(self, _: EllipsisType) -> Tensor:  # type: ignore[override]
        tensor = dense(self.stored.read())
        if tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool:
            raise ModelError(f"Tensor {self.name!r} is {tensor.dtype}, which is not supported")
        # A tensor that needs no conversion would otherwise keep its file mapped.
        return tensor.clone() if tensor.dtype == self.dtype else tensor


def load_model(model: GeneralModel, stored: Mapping[str, Stored], dtype: torch.dtype) -> Any:
    """Quantized weights are expanded to `dtype`."""
    has_separate_experts = any(".experts.0." in name for name in stored)
    model_class = class_without(model.model_class, model.unused_modules, has_separate_experts)
    return load_pretrained(model_class, model.config, stored, dtype, **IMPLEMENTATIONS)


def load_pretrained(
    model_class: Any, config: Any, stored: Mapping[str, Stored], dtype: torch.dtype, **options: str
) -> Any:
    try:
        loaded, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict={name: _LazyTensor(name, tensor, dtype) for name, tensor in stored.items()},
            dtype=dtype,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    except RuntimeError as error:
        raise ModelError(f"The checkpoint's tensors do not fit its config: {error}") from error
    if mismatched := report["mismatched_keys"]:
        name, found, expected = min(mismatched)
        raise ModelError(
            f"Tensor {name!r} has shape {tuple(found)}, but the config implies {tuple(expected)}"
        )
    if missing := report["missing_keys"]:
        raise ModelError(f"The checkpoint has no tensor {min(missing)!r}")
    if omitted := _omitted(loaded, report["unexpected_keys"], stored):
        raise ModelError(f"The checkpoint has tensors that its config does not: {omitted[:3]}")
    return loaded


def class_without(base: Any, unused_modules: Sequence[str], has_separate_experts: bool = False) -> Any:
    """A subclass under the same name, since transformers finds a class's tensor names by its name."""

    def initialize(self: Any, config: Any) -> None:
        base.__init__(self, config)
        _drop(self, unused_modules)
        if has_separate_experts:
            _separate_experts(self)

    return type(base.__name__, (base,), {"__init__": initialize, "__module__": base.__module__})


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """A model may load in the middle of a batch, which has a bar of its own."""
    previous = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def _drop(model: Any, modules: Sequence[str]) -> None:
    for name in modules:
        model.set_submodule(name, nn.Identity())
    tensors = {rf"(^|\.){re.escape(name.rpartition('.')[2])}\." for name in modules}
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *tensors}


def _separate_experts(model: Any) -> None:
    """Quantizers store Llama 4's experts one by one, and transformers has another module for that."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Llama4TextExperts":
            model.set_submodule(name, SequentialLlama4TextExperts(model.config.get_text_config()))  # type: ignore[no-untyped-call]


def _omitted(model: nn.Module, unexpected: Iterable[str], stored: Mapping[str, Stored]) -> list[str]:
    """The unused tensors that show a feature which the model's layers would silently omit.

    Others are harmless: layers for multi-token prediction, and the masks that old checkpoints store.
    """
    parameters = dict(model.named_parameters())
    layers = tuple({layer[0] for name in parameters if (layer := re.match(r".*?\.\d+\.", name))})

    def is_omitted(name: str) -> bool:
        weight = f"{name.rpartition('.')[0]}.weight"
        if not name.startswith(layers) or (name != weight and weight not in parameters):
            return False
        # AutoGPTQ gave every layer a bias, of zeros if it had none.
        return name not in stored or bool(dense(stored[name].read()).any())

    return sorted(filter(is_omitted, unexpected))
