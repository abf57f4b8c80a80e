"""Reads and validates a LoRA adapter in PEFT's format."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from forkwright.kernels.layer_weights import LoraWeights
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.architecture import Architecture

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_LAYER = re.compile(r"layers\.(\d+)\..*")

# Metadata, training settings, and settings that matter only together with an unsupported option.
_IGNORED_FIELDS = {
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
}


class _Config(msgspec.Struct):
    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    bias: Literal["none"] = "none"
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True
    """Other initializations, such as PiSSA, also change the base model's weights."""
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return float(alpha / (rank**0.5 if self.use_rslora else rank))

    def targets(self, module: str) -> bool:
        """Whether the config applies to `module`. PEFT ignores saved tensors of any other module."""
        wanted, layers, layer = self.target_modules, self.layers_to_transform, _LAYER.search(module)
        if _matches(self.exclude_modules or [], module):
            return False
        if wanted is None or wanted == "all-linear":
            return True
        if isinstance(wanted, str) or module in wanted or not layer or layers is None or layers == []:
            return _matches(wanted, module)
        return _matches(wanted, module) and int(layer[1]) in (
            layers if isinstance(layers, list) else [layers]
        )


def read_lora(folder: Path, architecture: Architecture) -> dict[str, LoraWeights]:
    """Return the adapter's weights by module, in float32, with the scale multiplied into B."""
    for file in (CONFIG, WEIGHTS):
        if not (folder / file).is_file():
            raise ModelError(f"it has no {file}" + "; only safetensors weights are read" * (file == WEIGHTS))
    try:
        config = _read_config(msgspec.json.decode((folder / CONFIG).read_bytes(), type=dict[str, Any]))
        loras = dict(_read_modules(config, load_file(folder / WEIGHTS), architecture))
    except (msgspec.DecodeError, re.error) as error:
        raise ModelError(f"its {CONFIG} is not valid or not supported: {error}") from error
    except (OSError, SafetensorError) as error:
        raise ModelError(f"its files cannot be read: {error}") from error
    if not loras:
        raise ModelError("it changes none of the model's layers")
    return loras


def _read_config(fields: dict[str, Any]) -> _Config:
    """PEFT keeps gaining options, so one that is set and is not known here is refused."""
    for name in sorted(fields.keys() - _IGNORED_FIELDS - set(_Config.__struct_fields__)):
        if fields[name]:
            raise ModelError(f"{name}={fields[name]!r:.100} is not supported")
    return msgspec.convert(fields, _Config)


def _read_modules(
    config: _Config, tensors: dict[str, Tensor], architecture: Architecture
) -> Iterator[tuple[str, LoraWeights]]:
    linears = {linear.name: linear for block in architecture.blocks for linear in block.sublayer.linears}
    for module in sorted(set(map(_module, tensors))):
        if not config.targets(module) or set(module.split(".")) & set(architecture.family.unused_parts):
            continue
        layer = _LAYER.search(module)
        name = layer[0] if layer else module.rpartition(".")[2]
        if name not in linears:
            raise ModelError(
                f"it adapts {module}, which is none of the model's mixer or dense MLP projections"
            )
        (_, outputs, inputs, _), rank = linears[name], config.rank(module)
        lora_a, lora_b = _take(tensors, module, "A", rank, inputs), _take(tensors, module, "B", outputs, rank)
        lora = LoraWeights(lora_a, lora_b * config.scale(module))
        if not all(matrix.isfinite().all() for matrix in lora):
            raise ModelError(f"its weights for {module} are not all finite")
        yield name, lora


def _module(tensor: str) -> str:
    if found := _TENSOR.fullmatch(tensor):
        return found[1]
    raise ModelError(f"its tensor {tensor!r} is not supported: only lora_A and lora_B of linear layers are")


def _take(tensors: dict[str, Tensor], module: str, side: str, *shape: int) -> Tensor:
    name = f"base_model.model.{module}.lora_{side}.weight"
    if name not in tensors:
        raise ModelError(f"it has no tensor {name!r}")
    if tensors[name].shape != shape or not all(shape):
        raise ModelError(
            f"{name!r} has shape {tuple(tensors[name].shape)}, but this model and rank need {shape}"
        )
    return tensors[name].float().clone()


def _matches(wanted: str | list[str], module: str) -> bool:
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, module))
    return any(f".{module}".endswith(f".{ending}") for ending in wanted)


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    matches = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(matches, default)
