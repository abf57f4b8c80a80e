"""Reads a layer's feed-forward from its config."""

from dataclasses import replace

from msgspec import structs

from forkwright.kernels.layer_weights import Routing
from forkwright.runtime.models.families.config import LayerConfig, invalid, setting
from forkwright.runtime.models.families.mixers import shares_kv
from forkwright.runtime.models.layers.experts import ExpertsSpec
from forkwright.runtime.models.layers.loader import Linear
from forkwright.runtime.models.layers.mixture import MixtureSpec, NormedMixtureSpec
from forkwright.runtime.models.layers.mlp import MlpNames, MlpSpec

_LLAMA = MlpNames()
_PHI = MlpNames("gate_up_proj", "gate_up_proj")
_GRANITE = MlpNames("input_linear", "input_linear", "output_linear")
_LFM = MlpNames("w1", "w3", "w2")
_NEMOTRON = MlpNames(gate=None)


def mlp(
    layer: LayerConfig, module: str = "mlp", names: MlpNames = _LLAMA, size: str = "intermediate_size"
) -> MlpSpec:
    name, bias = f"{layer.name}.{module}", setting(layer.config, "mlp_bias")
    return MlpSpec(name, names, layer.hidden_size, layer.size(size), layer.activation, bias)


def phi_mlp(layer: LayerConfig) -> MlpSpec:
    return mlp(layer, names=_PHI)


def mixture(layer: LayerConfig) -> MixtureSpec:
    return MixtureSpec(_experts(layer))


def qwen_3_mixture(layer: LayerConfig) -> MixtureSpec | MlpSpec:
    config = layer.config
    if layer.number in config.mlp_only_layers or (layer.number + 1) % config.decoder_sparse_step:
        return mlp(layer)
    return MixtureSpec(_experts(layer, size="moe_intermediate_size"))


def qwen_3_vl_mixture(layer: LayerConfig) -> MixtureSpec | MlpSpec:
    """transformers 4, which saved the published checkpoints, held stacked experts as inputs by outputs."""
    spec, version = qwen_3_mixture(layer), layer.config.transformers_version or "4."
    if isinstance(spec, MixtureSpec) and version.startswith("4."):
        return MixtureSpec(replace(spec.experts, is_transposed=True))
    return spec


def qwen_3_5_mixture(layer: LayerConfig) -> MixtureSpec:
    return MixtureSpec(
        _experts(layer, "num_experts", "moe_intermediate_size"),
        shared=mlp(layer, "mlp.shared_expert", size="shared_expert_intermediate_size"),
        shared_gate=Linear(f"{layer.name}.mlp.shared_expert_gate", 1, layer.hidden_size),
    )


def gemma_4_feed_forward(layer: LayerConfig) -> NormedMixtureSpec | MlpSpec:
    dense = mlp(layer)
    if layer.config.use_double_wide_mlp and shares_kv(layer):
        dense = structs.replace(dense, size=2 * dense.size)
    if not layer.config.enable_moe_block:
        return dense
    experts = _experts(layer, "num_experts", "moe_intermediate_size", "top_k_experts")
    return NormedMixtureSpec(replace(experts, scales="router.per_expert_scale"), dense)


def gpt_oss_mixture(layer: LayerConfig) -> MixtureSpec:
    return MixtureSpec(replace(_experts(layer), bias=True, is_transposed=True, is_interleaved=True))


def granite_4_feed_forward(layer: LayerConfig) -> MixtureSpec | MlpSpec:
    shared = mlp(layer, "shared_mlp", _GRANITE, "shared_intermediate_size")
    return MixtureSpec(_experts(layer), shared) if layer.config.num_local_experts else shared


def nemotron_mlp(layer: LayerConfig) -> MlpSpec:
    return mlp(layer, "mixer", _NEMOTRON)


def nemotron_mixture(layer: LayerConfig) -> MixtureSpec:
    experts = replace(_sigmoid_experts(layer, "n_routed_experts"), has_gate=False)
    experts = replace(experts, choice_bias="mixer.gate.e_score_correction_bias")
    shared = mlp(layer, "mixer.shared_experts", _NEMOTRON, "moe_shared_expert_intermediate_size")
    if layer.config.moe_latent_size is None:
        return MixtureSpec(experts, shared)
    hidden, width = layer.hidden_size, layer.size("moe_latent_size")
    narrow = Linear(f"{layer.name}.mixer.fc1_latent_proj", width, hidden, shared.bias)
    widen = Linear(f"{layer.name}.mixer.fc2_latent_proj", hidden, width, shared.bias)
    return MixtureSpec(replace(experts, width=width), shared, latent=(narrow, widen))


def lfm_2_mlp(layer: LayerConfig) -> MlpSpec:
    config, spec = layer.config, mlp(layer, "feed_forward", _LFM)
    if not config.block_auto_adjust_ff_dim:
        return spec
    size = int(2 * spec.size / 3)
    if config.block_ffn_dim_multiplier is not None:
        size = int(config.block_ffn_dim_multiplier * size)
        size += -size % layer.size("block_multiple_of")
    return structs.replace(spec, size=size)


def lfm_2_mixture(layer: LayerConfig) -> MixtureSpec | MlpSpec:
    if layer.number < layer.config.num_dense_layers:
        return mlp(layer, "feed_forward", _LFM)
    bias = "feed_forward.expert_bias" if layer.config.use_expert_bias else None
    return MixtureSpec(replace(_sigmoid_experts(layer, "num_experts"), choice_bias=bias))


def _experts(
    layer: LayerConfig,
    count: str = "num_local_experts",
    size: str = "intermediate_size",
    chosen: str = "num_experts_per_tok",
) -> ExpertsSpec:
    """The arguments name config fields."""
    experts, hidden = layer.size(count), layer.hidden_size
    routing = Routing(layer.size(chosen), setting(layer.config, "norm_topk_prob"))
    if routing.chosen > experts:
        raise invalid(f"{chosen} is {routing.chosen}, of {experts} experts")
    return ExpertsSpec(layer.name, hidden, hidden, experts, layer.size(size), routing, layer.activation)


def _sigmoid_experts(layer: LayerConfig, count: str) -> ExpertsSpec:
    experts = _experts(layer, count, "moe_intermediate_size")
    routing = replace(experts.routing, is_sigmoid=True)
    return replace(experts, routing=routing, scales=float(layer.config.routed_scaling_factor))
