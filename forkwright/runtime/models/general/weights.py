"""Loads a checkpoint's tensors with `from_pretrained`, which knows each family's old and new names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.quantizers.base import SequentialLlama4TextExperts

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
    model_class = _class_to_load(model, any(".experts.0." in name for name in stored))
    try:
        loaded, report = model_class.from_pretrained(
            None,
            config=model.config,
            state_dict={name: _LazyTensor(name, tensor, dtype) for name, tensor in stored.items()},
            dtype=dtype,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **IMPLEMENTATIONS,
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


def _class_to_load(model: GeneralModel, has_separate_experts: bool) -> Any:
    """A subclass under the same name, since transformers finds a class's tensor names by its name."""
    base = model.model_class

    def initialize(self: Any, config: Any) -> None:
        base.__init__(self, config)
        _drop(self, model.unused_modules)
        if has_separate_experts:
            _separate_experts(self)

    return type(base.__name__, (base,), {"__init__": initialize, "__module__": base.__module__})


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
