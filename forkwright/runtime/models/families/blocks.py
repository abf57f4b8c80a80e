"""Where each family puts the norms around a layer's sublayers, and what it calls them."""

from dataclasses import replace

from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.families.config import LayerConfig
from forkwright.runtime.models.layers.block import AnySublayerSpec, BlockSpec, MixerSpec
from forkwright.runtime.models.layers.layer_embedding import LayerEmbeddingSpec
from forkwright.runtime.models.layers.mixture import NormedMixtureSpec


def llama_blocks(layer: LayerConfig, mixer: MixerSpec, feed_forward: AnySublayerSpec) -> list[BlockSpec]:
    return [
        BlockSpec(layer.number, mixer, "input_layernorm"),
        BlockSpec(layer.number, feed_forward, "post_attention_layernorm"),
    ]


def lfm_2_blocks(layer: LayerConfig, mixer: MixerSpec, feed_forward: AnySublayerSpec) -> list[BlockSpec]:
    return [
        BlockSpec(layer.number, mixer, "operator_norm"),
        BlockSpec(layer.number, feed_forward, "ffn_norm"),
    ]


def single_block(layer: LayerConfig, sublayer: AnySublayerSpec) -> list[BlockSpec]:
    return [BlockSpec(layer.number, sublayer, "norm")]


def gemma_blocks(layer: LayerConfig, mixer: MixerSpec, feed_forward: AnySublayerSpec) -> list[BlockSpec]:
    norm = None if isinstance(feed_forward, NormedMixtureSpec) else "pre_feedforward_layernorm"
    return [
        BlockSpec(layer.number, mixer, "input_layernorm", "post_attention_layernorm"),
        BlockSpec(layer.number, feed_forward, norm, "post_feedforward_layernorm"),
    ]


def gemma_4_blocks(layer: LayerConfig, mixer: MixerSpec, feed_forward: AnySublayerSpec) -> list[BlockSpec]:
    blocks = gemma_blocks(layer, mixer, feed_forward)
    if layer.config.hidden_size_per_layer_input:
        blocks.append(BlockSpec(layer.number, _layer_embedding(layer), None, "post_per_layer_input_norm"))
    return [*blocks[:-1], replace(blocks[-1], scalar="layer_scalar")]


def _layer_embedding(layer: LayerConfig) -> LayerEmbeddingSpec:
    config, size = layer.config, layer.size("hidden_size_per_layer_input")
    if config.vocab_size_per_layer_input != config.vocab_size:
        raise ModelError("a vocab_size_per_layer_input other than vocab_size is not supported")
    return LayerEmbeddingSpec(
        layer.number, config.num_hidden_layers, config.vocab_size, layer.hidden_size, size, layer.activation
    )
