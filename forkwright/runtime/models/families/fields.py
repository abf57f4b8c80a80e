"""Refuses the config fields that would change a family's arithmetic and that it does not implement."""

import math
from collections.abc import Mapping
from typing import Any

from forkwright.runtime.models.families.config import OFF_VALUES, UnsupportedSetting
from forkwright.runtime.models.families.family import Family

# Limits that a config may also turn off with 0.
_LIMITS = ("attn_logit_softcapping", "final_logit_softcapping", "sliding_window")


def supported_fields(fields: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """A copy of a config, without the fields that the family lacks. Raises if one of them has an effect."""
    unsupported = [field for field in OFF_VALUES if field in fields and field not in family.fields]
    refused = [field for field in unsupported if _has_effect(field, fields, family)]
    refused += [field for field, values in family.fixed.items() if fields.get(field) not in (None, *values)]
    for field in refused:
        message = f"{field}={fields[field]!r:.200} is not supported in {family.model_class}"
        raise UnsupportedSetting(message, field)
    kept = {field: _decoded(value) for field, value in fields.items() if field not in unsupported}
    if isinstance(kept.get("text_config"), Mapping):
        kept["text_config"] = supported_fields(kept["text_config"], family)
    return kept | {field: None for field in _LIMITS if kept.get(field) == 0}


def _decoded(value: Any) -> Any:
    """A deep copy. JSON has no infinity, so transformers saves one as `{"__float__": "Infinity"}`."""
    match value:
        case {"__float__": str(text)}:
            return float(text)
        case dict():
            return {key: _decoded(item) for key, item in value.items()}
        case list():
            return [_decoded(item) for item in value]
    return value


def _has_effect(field: str, fields: Mapping[str, Any], family: Family) -> bool:
    value, off = fields[field], OFF_VALUES[field]
    if value in (None, off) or (off is None and not value):
        return False
    match field, value:
        case "attention_multiplier", float():
            size = fields.get("query_pre_attn_scalar") or _head_size(fields)
            return not (size and math.isclose(value, size**-0.5, rel_tol=1e-6))
        case "query_pre_attn_scalar", _:
            return bool(value != _head_size(fields))
        case "layer_types", list():
            return set(value) != {"sliding_attention" if _has_window(fields, family) else "full_attention"}
        case "sliding_window", int():
            return _has_window(fields, family)
        case "no_rope_layers", list():
            return not all(value)
        case "norm_topk_prob", _:
            return "num_experts" in family.fields
    return True


def _head_size(fields: Mapping[str, Any]) -> int:
    """It is 0 if the config leaves it to the family's defaults."""
    heads = fields.get("num_attention_heads")
    return int(fields.get("head_dim") or (heads and fields.get("hidden_size", 0) // heads) or 0)


def _has_window(fields: Mapping[str, Any], family: Family) -> bool:
    """Whether `sliding_window` is turned on and, in a family that has no window, would hide any token."""
    window = fields.get("sliding_window")
    if not window or fields.get("use_sliding_window") is False:
        return False
    if "sliding_window" in family.fields:
        return True
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    context = fields.get("max_position_embeddings", math.inf) * (rope.get("factor") or 1)
    return window < context and "sliding_attention" in (fields.get("layer_types") or ["sliding_attention"])
