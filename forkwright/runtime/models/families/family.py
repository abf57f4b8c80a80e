"""What an entry in the table of families holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from forkwright.kernels.interface import Activation
from forkwright.runtime.models.families.blocks import llama_blocks
from forkwright.runtime.models.families.config import LayerConfig, setting
from forkwright.runtime.models.families.feed_forwards import mlp
from forkwright.runtime.models.families.mixers import attention_layers
from forkwright.runtime.models.layers.block import AnySublayerSpec, BlockSpec

Reader = Callable[[LayerConfig], AnySublayerSpec]


def _uses_rope(config: Any, layer: int) -> bool:
    # Despite its name, `no_rope_layers` has 1 for a layer that uses RoPE.
    flags = setting(config, "no_rope_layers")
    return not flags or bool(flags[layer])


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's."""

    model_class: str
    fields: tuple[str, ...] = ()
    """The optional config fields (`OFF_VALUES`) and RoPE parameters that the family supports."""
    fixed: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """The family's own config fields of which only some values are supported."""
    layer_types: Mapping[str, Reader] = field(default_factory=attention_layers)
    """For each value in the config's `layer_types`, the reader of such a layer's first sublayer."""
    feed_forward: Reader | None = mlp
    blocks: Callable[..., list[BlockSpec]] = llama_blocks
    """Given a layer's config and its sublayers, adds their norms."""
    activation: str | Activation = "hidden_act"
    """The feed-forward's activation, or the config field that names it."""
    uses_rope: Callable[[Any, int], bool] = _uses_rope
    scales_embeddings: bool = False
    """Whether embeddings are multiplied by the square root of their size."""
    norm_offset: float = 0.0
    norm_epsilon: str = "rms_norm_eps"
    embeddings: str = "embed_tokens"
    final_norm: str = "norm"
    unused_parts: tuple[str, ...] = ()
    """Modules that the decoder does not load: vision and audio encoders, and multi-token heads."""

    def read_layer(self, layer: LayerConfig) -> list[BlockSpec]:
        readers = self.layer_types[layer.type], self.feed_forward
        return self.blocks(layer, *(read(layer) for read in readers if read))
