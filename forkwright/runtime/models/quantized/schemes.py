"""Parses a `quantization_config`, and refuses the variants that are not supported."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.quantized.layers import Awq, Gptq, Scaled, Scheme
from forkwright.runtime.models.weights import Index, index_safetensors

Fields = Mapping[str, Any]

_COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")


def read_scheme(config: Any) -> Scheme:
    try:
        return _METHODS[_choice(config, "quant_method", _METHODS)](config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"its quantization_config is not valid: {error!r}") from error


def _awq(config: Fields) -> Scheme:
    _choice(config, "bits", (4,), config.get("w_bit"))
    _choice(config, "version", ("gemm",), config.get("format", "gemm"))
    _choice(config, "zero_point", (True,), True)
    if config.get("backend") == "llm-awq":
        raise ModelError("quantization_config's backend='llm-awq' is not supported")
    return Awq(_sizes(config.get("group_size", config.get("q_group_size"))))


def _gptq(config: Fields) -> Scheme:
    for layers in (config, *(config.get("dynamic") or {}).values()):
        _choice(layers or {}, "bits", (4, 8), config.get("bits"))
    _choice(config, "pack_dtype", ("int32",), "int32")
    for field in ("is_marlin_format", "adapter", "rotation"):
        _refuse(config, field)
    kind = _choice(config, "checkpoint_format", ("gptq", "gptq_v2"), config.get("format", "gptq"))
    return Gptq(_sizes(config.get("group_size")), has_v1_zeros=kind == "gptq")


def _compressed_tensors(config: Fields) -> Scheme:
    _refuse(config, "transform_config")
    _choice(config.get("sparsity_config") or {}, "format", ("dense",), "dense")
    sizes = []
    for group in config["config_groups"].values():
        if weights := group.get("weights"):
            _choice(group, "format", _COMPRESSED_FORMATS, config.get("format"))
            kind = _choice(weights, "type", ("int", "float"), "int")
            _choice(weights, "num_bits", (4, 8) if kind == "int" else (8,))
            _choice(weights, "strategy", ("tensor", "channel", "group", "block"), "tensor")
            sizes += [weights.get("group_size"), *(weights.get("block_structure") or ())]
    return Scaled(_sizes(*sizes))


def _fp8(config: Fields) -> Scheme:
    return Scaled(_sizes(*config.get("weight_block_size") or ()))


_METHODS: dict[str, Callable[[Fields], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
}


def _choice(config: Fields, field: str, supported: Collection[Any], default: Any = None) -> Any:
    value = default if config.get(field) is None else config[field]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise ModelError(f"quantization_config's {field}={value!r} is not supported (supported: {choices})")
    return value


def _refuse(config: Fields, field: str) -> None:
    if config.get(field):
        raise ModelError(f"quantization_config's {field} is not supported")


def _sizes(*sizes: int | None) -> tuple[int, ...]:
    """None and -1 both stand for a whole row."""
    return tuple(int(size) for size in sizes if size is not None and size > 0)


def take_index(model: str, fields: dict[str, Any]) -> Index:
    """The reader of a model's safetensors files. Its quantization settings are removed from `fields`."""
    quantization = fields.pop("quantization_config", None)
    return read_scheme(quantization).index if quantization else index_safetensors
