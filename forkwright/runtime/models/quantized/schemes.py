"""Parses a `quantization_config`, and refuses the variants that are not supported."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from forkwright.hub.files import find_file, read_object
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.quantized.index import index_quantized
from forkwright.runtime.models.quantized.layers import Awq, Gptq, Scaled, Scheme
from forkwright.runtime.models.weights import Index, index_safetensors

Fields = Mapping[str, Any]

_COMPRESSED_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)

_MODELOPT_GROUPS = {
    **dict.fromkeys(("none", "fp8", "fp8_per_channel_per_token", "w8a16"), None),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"), 16),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", "mxfp8"), 32),
    "fp8_pb_wo": 128,
}
"""Each algorithm's default group size. Those that rescale a layer's inputs, as AWQ does, are left out."""


def take_index(model: str, fields: dict[str, Any]) -> Index:
    """The reader of a model's safetensors files. Its quantization settings are removed from `fields`."""
    levels = [level for level in (fields, fields.get("text_config")) if isinstance(level, dict)]
    config = next(filter(None, [level.pop("quantization_config", None) for level in levels]), None)
    if config is None and (path := find_file(model, "hf_quant_config.json")):
        config = {"quant_method": "modelopt"} | read_object(path)
    if config is None:
        return index_safetensors
    scheme, model_type = _read_scheme(config), fields.get("model_type")
    if model_type == "mimo_v2_flash" and config.get("quant_method") == "fp8":
        raise ModelError("its FP8 blocks are laid out by attention head, which is not supported")
    return partial(index_quantized, scheme, model_type)


def _read_scheme(config: Any) -> Scheme:
    try:
        # ModelOpt did not always name itself, and may keep the method of the checkpoint that it started from.
        if "quant_algo" in config and config.get("quant_method") in (None, "fp8"):
            return _modelopt(config)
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
    for transform in (config.get("transform_config") or {}).get("config_groups", {}).values():
        for use in transform["apply"]:
            # These are already multiplied into the weights. Others would have to be applied to activations.
            _choice(use, "location", ("weight_input", "weight_output"))
    _choice(config.get("sparsity_config") or {}, "format", ("dense",), "dense")
    sizes = []
    for group in config["config_groups"].values():
        if weights := group.get("weights"):
            _choice(group, "format", _COMPRESSED_FORMATS, config.get("format"))
            kind = _choice(weights, "type", ("int", "float"), "int")
            bits = _choice(weights, "num_bits", (4, 8))
            _choice(weights, "strategy", ("tensor", "channel", "group", "tensor_group", "block"), "tensor")
            if (kind, bits) == ("float", 4):
                _choice(
                    group, "format", ("nvfp4-pack-quantized", "mxfp4-pack-quantized"), config.get("format")
                )
                _choice(weights, "symmetric", (True,), True)
            sizes += [weights.get("group_size"), *(weights.get("block_structure") or ())]
    return Scaled(_sizes(*sizes))


def _fp8(config: Fields) -> Scheme:
    return Scaled(_sizes(*config.get("weight_block_size") or ()))


def _modelopt(config: Fields) -> Scheme:
    config = config.get("quantization", config)
    is_mixed = config["quant_algo"] == "MIXED_PRECISION"
    sizes = set(config.get("weight_block_size") or ())
    for layer in config["quantized_layers"].values() if is_mixed else [config]:
        default = _MODELOPT_GROUPS[_choice(layer, "quant_algo", _MODELOPT_GROUPS, "none")]
        sizes.add(layer.get("group_size") or default)
    return Scaled(_sizes(*sizes))


_METHODS: dict[str, Callable[[Fields], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Scaled(()),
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
