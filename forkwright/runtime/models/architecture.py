"""Everything about a model but its weights, read from its config."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs

from forkwright.kernels.interface import NO_LAYERS, Attention, CacheShape, KvGroups
from forkwright.protocol.errors import ModelError
from forkwright.protocol.step import CacheKind
from forkwright.runtime.models.families.config import (
    FULL,
    SLIDING,
    LayerConfig,
    head_size,
    invalid,
    named_activation,
    setting,
    size,
)
from forkwright.runtime.models.families.family import Family
from forkwright.runtime.models.families.fields import supported_fields
from forkwright.runtime.models.families.images import ImageSupport
from forkwright.runtime.models.families.table import FAMILIES, MULTIMODAL, text_model_type
from forkwright.runtime.models.layers.attention import AttentionSpec
from forkwright.runtime.models.layers.block import BlockSpec
from forkwright.runtime.models.rope import Rope, read_rope

FINAL = -1

_PER_LAYER_FIELDS = {"head_dim", "num_key_value_heads"}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    """The text model's."""
    vocabulary_size: int
    max_context: int
    hidden_size: int
    ropes: tuple[Rope, ...]
    norm_epsilon: float
    tied_embeddings: bool
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    logit_cap: float | None
    last_layers: tuple[int, ...]
    """The whole model's last eighth, whose rounding errors reach the logits most directly."""
    blocks: tuple[BlockSpec, ...] = ()
    """Layer by layer. Most layers have two: a mixer and a feed-forward."""
    images: ImageSupport | None = None
    exported_layers: tuple[int, ...] = ()
    """For a draft head: the layers whose inputs each step keeps. `FINAL` stands for the LM head."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def layer_count(self) -> int:
        return len({block.layer for block in self.blocks})

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        return [block.sublayer for block in self.blocks if isinstance(block.sublayer, AttentionSpec)]

    @property
    def attention(self) -> list[Attention]:
        return [spec.attention for spec in self.attention_specs]

    @property
    def kv_groups(self) -> KvGroups:
        return KvGroups(self._cache_shape(CacheKind.FULL), self._cache_shape(CacheKind.WINDOW))

    @property
    def window(self) -> int:
        """The widest sliding window among the layers of the window group."""
        return max((each.window or 0 for each in self.attention if each.kind == CacheKind.WINDOW), default=0)

    @property
    def active_parameters(self) -> int:
        """Roughly, how many weights a token passes through."""
        head = self.hidden_size * self.vocabulary_size
        return head + sum(block.sublayer.active_parameters for block in self.blocks)

    def with_blocks(self, blocks: Iterable[BlockSpec]) -> "Architecture":
        """Give each attention layer its place in a cache group. One that stores nothing gets the latest."""
        counts: Counter[CacheKind] = Counter()

        def placed(block: BlockSpec) -> BlockSpec:
            if not isinstance(spec := block.sublayer, AttentionSpec):
                return block
            kind = CacheKind.WINDOW if spec.attention.window else CacheKind.FULL
            counts[kind] += spec.attention.stores
            if not counts[kind]:
                raise invalid(f"layer {block.layer} shares keys and values, but no earlier layer has any")
            attention = replace(spec.attention, kind=kind, layer=counts[kind] - 1)
            return replace(block, sublayer=structs.replace(spec, attention=attention))

        return replace(self, blocks=tuple(map(placed, blocks)))

    def _cache_shape(self, kind: CacheKind) -> CacheShape:
        specs = [spec for spec in self.attention_specs if spec.attention.kind == kind and spec.writes_cache]
        return CacheShape(len(specs), specs[0].kv_heads, specs[0].head_size) if specs else NO_LAYERS


def read_architecture(fields: Mapping[str, Any]) -> Architecture:
    """Describe the model whose `config.json` holds `fields`, or say why it cannot be run."""
    model_type = text_model_type(fields)
    try:
        supported = supported_fields(fields, FAMILIES[model_type])
        # Importing transformers takes seconds, which a refusal should not have to wait for.
        from transformers import AutoConfig

        architecture = _describe(AutoConfig.for_model(**supported), model_type)
    except ModelError:
        raise
    except Exception as error:  # transformers' validators share no base class.
        raise invalid(error) from error
    _check_cache(architecture)
    return architecture


def _describe(top_level: Any, model_type: str) -> Architecture:
    config = top_level.text_config if top_level.model_type in MULTIMODAL else top_level
    config.transformers_version = top_level.transformers_version
    family, hidden_size = FAMILIES[model_type], size(config, "hidden_size")
    layers, ropes, max_context = _read_layer_configs(config, family)
    has_vision = top_level.model_type in MULTIMODAL and top_level.vision_config is not None
    images = MULTIMODAL[top_level.model_type].read_images(top_level) if has_vision else None
    architecture = Architecture(
        images=images,
        last_layers=tuple(range(len(layers) - len(layers) // 8, len(layers))),
        model_type=model_type,
        vocabulary_size=size(config, "vocab_size"),
        max_context=max_context,
        hidden_size=hidden_size,
        ropes=ropes,
        norm_epsilon=getattr(config, family.norm_epsilon),
        tied_embeddings=top_level.tie_word_embeddings,
        embedding_scale=hidden_size**0.5
        if family.scales_embeddings
        else setting(config, "embedding_multiplier"),
        residual_scale=setting(config, "residual_multiplier"),
        logit_scale=1 / setting(config, "logits_scaling"),
        logit_cap=setting(config, "final_logit_softcapping"),
    )
    bidirectional = images.bidirectional_layers if images else ()
    return architecture.with_blocks(
        _seeing_whole_images(block) if layer.type in bidirectional else block
        for layer in layers
        for block in family.read_layer(layer)
    )


def _seeing_whole_images(block: BlockSpec) -> BlockSpec:
    if not isinstance(spec := block.sublayer, AttentionSpec):
        return block
    attention = replace(spec.attention, sees_whole_images=True)
    return replace(block, sublayer=structs.replace(spec, attention=attention))


def _read_layer_configs(config: Any, family: Family) -> tuple[list[LayerConfig], tuple[Rope, ...], int]:
    """Returns each layer's config, the RoPEs that they index, and the longest context that these allow."""
    if unknown := (config.per_layer_attributes or set()) - _PER_LAYER_FIELDS:
        raise ModelError(f"{min(unknown)} is not supported in per_layer_config")
    types, activation = _layer_types(config, family), family.activation
    activation = named_activation(config, activation) if isinstance(activation, str) else activation
    # Layers of one type share a RoPE. None stands for the layers without one.
    rope_types = [each if family.uses_rope(config, number) else None for number, each in enumerate(types)]
    attending = {rope_types[number]: number for number, each in enumerate(types) if each in (FULL, SLIDING)}
    ropes = {each: _rope(config.per_layer_config[number], family, each) for each, number in attending.items()}
    limits = [rope.max_context for each, rope in ropes.items() if each]
    max_context = min(limits, default=size(config, "max_position_embeddings"))
    indices = {each: index for index, each in enumerate(ropes)}
    layers = [
        LayerConfig(own, number, types[number], activation, indices.get(rope_types[number], 0), max_context)
        for number, own in enumerate(config.per_layer_config)
    ]
    return layers, tuple(ropes.values()), max_context


def _layer_types(config: Any, family: Family) -> list[str]:
    layers, window = config.num_hidden_layers, setting(config, "sliding_window")
    types: list[str] = setting(config, "layer_types") or [FULL if window is None else SLIDING] * layers
    if layers < 1 or len(types) != layers:
        raise invalid(f"it has {layers} layers, and {len(types)} layer_types")
    if unknown := set(types) - set(family.layer_types):
        supported = ", ".join(family.layer_types)
        raise ModelError(f"{min(unknown)!r} is not supported in layer_types (supported: {supported})")
    return types


def _rope(config: Any, family: Family, layer_type: str | None) -> Rope:
    if layer_type is None:
        return Rope(torch.zeros(head_size(config) // 2), 1.0, config.max_position_embeddings)
    return read_rope(config, head_size(config), layer_type, family.fields)


def _check_cache(architecture: Architecture) -> None:
    if not any(block.sublayer.writes_cache for block in architecture.blocks):
        raise invalid("none of its layers looks at earlier tokens")
    groups = architecture.kv_groups
    for spec in architecture.attention_specs:
        shape = groups[spec.attention.kind]
        if (spec.kv_heads, spec.head_size) != (shape.kv_heads, shape.head_size):
            raise ModelError("layers of one type that differ in head_dim or KV heads are not supported")
