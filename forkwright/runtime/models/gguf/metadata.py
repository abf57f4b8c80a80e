"""An architecture's metadata keys. Those that nothing reads must have no effect."""

from collections.abc import Mapping
from typing import Any

from gguf import ExpertGatingFuncType

from forkwright.hub.gguf import Header
from forkwright.protocol.errors import ModelError

Fields = dict[str, Any]

# Keys that repeat the tensors' shapes, that concern only images, or that llama.cpp ignores in generation.
_INERT_KEYS = {
    "attention.layer_norm_epsilon",
    "attention.sliding_window_pattern",
    "attention.value_length",
    "attention.value_length_swa",
    "n_deepstack_layers",
    "pooling_type",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_attn_factor",
    "vocab_size",
}

# The values with which a key changes nothing. For any other key, that is when it is zero or empty.
_OFF_VALUES = {
    "attention.causal": (True,),
    "attention.output_scale": (0, 1),
    "expert_gating_func": (0, ExpertGatingFuncType.SOFTMAX),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "full_attention_interval": (0, 1),
    "interleave_moe_layer_step": (0, 1),
    "moe_every_n_layers": (0, 1),
    "rope.scaling.alpha": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.section_order": ("tyxz",),
    "tensor_data_layout": ("Meta AI original pth",),
}


class Metadata:
    """Keys are named without their architecture: "block_count". Many may have a value for each layer."""

    def __init__(self, header: Header) -> None:
        self.architecture = str(header.metadata.get("general.architecture"))
        self.tensors = header.tensors
        prefix = f"{self.architecture}."
        self._values = {
            key.removeprefix(prefix): value
            for key, value in header.metadata.items()
            if key.startswith(prefix)
        }
        self._unread = set(self._values) - _INERT_KEYS

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Any:
        """The value for the whole model. If layers differ, it is the largest, and the key stays unread."""
        value = _uniform(self._values[key])
        if isinstance(value, list):
            return max(value, default=0)
        self._unread.discard(key)
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._values else default

    def stored(self, key: str, default: Any = None) -> Any:
        """The value as the file has it, be it a list or not."""
        self._unread.discard(key)
        return self._values.get(key, default)

    def per_layer(self, key: str) -> list[Any]:
        value = self.stored(key, 0)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def renamed(self, fields: Mapping[str, str]) -> Fields:
        """The values of these keys, by field. Zero stands for the default, so it is left out."""
        return {field: value for key, field in fields.items() if (value := self.get(key))}

    @property
    def layers(self) -> int:
        """Without the last ones if they predict further tokens, since those are not loaded."""
        return int(self["block_count"] - self.get("nextn_predict_layers", 0))

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def ignore(self, *prefixes: str) -> None:
        self._unread = {key for key in self._unread if not key.startswith(prefixes)}

    def require(self, key: str, *supported: object) -> None:
        """Refuse the key if it has any other value."""
        if key in self and _uniform(self.stored(key)) not in supported:
            raise self.refusal(key)

    def refusal(self, key: str) -> ModelError:
        return ModelError(f"{self.architecture}.{key}={_uniform(self._values[key])!r:.200} is not supported")

    def check_all_read(self) -> None:
        for key in sorted(self._unread):
            if self._has_effect(key, _uniform(self._values[key])):
                raise self.refusal(key)

    def _has_effect(self, key: str, value: Any) -> bool:
        if key.startswith("expert_") and key in _OFF_VALUES and not self.get("expert_count"):
            return False
        if key.endswith(("_swa", "_out")) and value == self.get(key[:-4]):
            return False  # The windowed layers, or the output, have the same size as the rest.
        return value not in _OFF_VALUES[key] if key in _OFF_VALUES else bool(value)


def _uniform(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value
