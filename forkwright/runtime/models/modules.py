"""The names and shapes that checkpoints and adapters use for the decoder's matrices."""

from collections.abc import Iterator
from typing import NamedTuple

from forkwright.kernels.interface import FeedForward
from forkwright.kernels.projection import Projection
from forkwright.runtime.models.architecture import Architecture, Mixture
from forkwright.runtime.models.weights import Weights

VISION_PARTS = ("vision_tower", "multi_modal_projector")

_ROUTERS = ("mlp.gate", "block_sparse_moe.gate", "block_sparse_moe.router.layer", "block_sparse_moe.router")

# Gate, up and down, for each expert.
_SEPARATE_EXPERTS = (
    ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj"),
    ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3", "block_sparse_moe.experts.{}.w2"),
)

# Gate and up together, and down, for all experts at once.
_STACKED_EXPERTS = (
    ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
)


class Modules(NamedTuple):
    """The checkpoint's linear layers that the decoder fuses into one matrix, such as Q, K and V."""

    outputs: dict[str, int]
    """Each layer's output size, by its name without the model's prefix: "layers.0.mlp.up_proj"."""
    inputs: int
    bias: bool

    def read(self, weights: Weights, root: str) -> list[Projection]:
        return [
            weights.projection(f"{root}.{name}", outputs, self.inputs, self.bias)
            for name, outputs in self.outputs.items()
        ]


def find_text_model(architecture: Architecture, weights: Weights) -> tuple[str, str]:
    """Return the text model's tensor-name prefix and its LM head's name, and skip any vision tensors."""
    if not architecture.family.has_vision:
        return "model", "lm_head"
    for part in VISION_PARTS:
        weights.skip(f"{part}.")
        weights.skip(f"model.{part}.")
    if "model.language_model.norm.weight" in weights:
        return "model.language_model", "lm_head"
    return "language_model.model", "language_model.lm_head"


def attention_modules(architecture: Architecture, layer: int) -> tuple[Modules, Modules]:
    """A layer's QKV projection and its output projection."""
    family, hidden, bias = architecture.family, architecture.hidden_size, architecture.attention_bias
    queries = architecture.attention[layer].heads * architecture.cache.head_size
    keys = architecture.cache.kv_heads * architecture.cache.head_size
    parts = {"q": queries, "k": keys, "v": keys}
    parts = {"qkv": sum(parts.values())} if family.is_fused else parts
    names = {f"layers.{layer}.self_attn.{part}_proj": size for part, size in parts.items()}
    output = Modules({f"layers.{layer}.self_attn.o_proj": hidden}, queries, bias)
    return Modules(names, hidden, bias or family.query_key_value_bias), output


def feed_forward_modules(architecture: Architecture, layer: int) -> tuple[Modules, Modules]:
    """A dense layer's gate and up projections, and its down projection."""
    hidden, inner, bias = (
        architecture.hidden_size,
        architecture.feed_forward_size,
        architecture.feed_forward_bias,
    )
    parts = {"gate_up": 2 * inner} if architecture.family.is_fused else {"gate": inner, "up": inner}
    names = {f"layers.{layer}.mlp.{part}_proj": size for part, size in parts.items()}
    return Modules(names, hidden, bias), Modules({f"layers.{layer}.mlp.down_proj": hidden}, inner, bias)


def adaptable_modules(architecture: Architecture) -> Iterator[Modules]:
    for layer in range(architecture.cache.layers):
        yield from attention_modules(architecture, layer)
        if not architecture.mixture_at(layer):
            yield from feed_forward_modules(architecture, layer)


def halves(gate_and_up: Projection) -> tuple[Projection, Projection]:
    middle = gate_and_up.outputs // 2
    return gate_and_up.take_outputs(slice(middle)), gate_and_up.take_outputs(slice(middle, None))


def read_router(weights: Weights, layer: str, mixture: Mixture, hidden: int) -> Projection:
    name = next((name for name in _ROUTERS if f"{layer}.{name}.weight" in weights), _ROUTERS[0])
    return weights.projection(f"{layer}.{name}", mixture.experts, hidden, bias=False)


def read_experts(weights: Weights, layer: str, mixture: Mixture, hidden: int) -> Iterator[FeedForward]:
    """Yield experts one at a time, so that a back end can pack and free each before the next is read."""
    count, size = mixture.experts, mixture.expert_size
    for gate_and_up, down in _STACKED_EXPERTS:
        if f"{layer}.{down}" in weights:
            gates_and_ups = weights.take(f"{layer}.{gate_and_up}", count, 2 * size, hidden)
            downs = weights.take(f"{layer}.{down}", count, hidden, size)
            for gate_up_weight, down_weight in zip(gates_and_ups, downs, strict=True):
                yield FeedForward(*halves(Projection(gate_up_weight)), Projection(down_weight))
            return
    known = (names for names in _SEPARATE_EXPERTS if f"{layer}.{names[0].format(0)}.weight" in weights)
    names = next(known, _SEPARATE_EXPERTS[0])
    for expert in range(count):
        gate, up, down = (f"{layer}.{name.format(expert)}" for name in names)
        yield FeedForward(
            weights.projection(gate, size, hidden, bias=False),
            weights.projection(up, size, hidden, bias=False),
            weights.projection(down, hidden, size, bias=False),
        )
