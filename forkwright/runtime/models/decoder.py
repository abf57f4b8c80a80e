"""The transformer decoder. One implementation serves every model family and every kernel back end."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic

import torch

from forkwright.kernels.interface import Attention, Kernels, LoraWeights, Matrix, Rows, Vector
from forkwright.kernels.projection import Projection
from forkwright.runtime.models import modules
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.models.modules import Modules
from forkwright.runtime.models.weights import Weights


@dataclass(frozen=True)
class BlockNorms(Generic[Vector]):
    """The norms before and, in Gemma, after an attention or MLP block."""

    before: Vector
    after: Vector | None


@dataclass(frozen=True)
class DenseMlp(Generic[Matrix]):
    gate_and_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Layer(Generic[Rows, Matrix, Vector]):
    attention: Attention
    attention_norms: BlockNorms[Vector]
    query_key_value: Matrix
    head_norms: tuple[Vector, Vector] | None
    attention_output: Matrix
    feed_forward_norms: BlockNorms[Vector]
    feed_forward: DenseMlp[Matrix] | Callable[[Rows], Rows]


class Decoder(Generic[Rows, Matrix, Vector]):
    def __init__(
        self, architecture: Architecture, weights: Weights, kernels: Kernels[Rows, Matrix, Vector]
    ) -> None:
        self._architecture = architecture
        self._kernels = kernels
        self._adaptable: list[tuple[Matrix, Modules]] = []
        self._root, head = modules.find_text_model(architecture, weights)
        self._frequencies = [kernels.vector(rope.frequencies) for rope in architecture.ropes]
        self._embeddings = self._load_table(weights, f"{self._root}.embed_tokens")
        self._layers = [self._load_layer(weights, attention) for attention in architecture.attention]
        self._final_norm = self._load_norm(weights, "norm", factor=architecture.logit_scale)
        tied = architecture.tied_embeddings and f"{head}.weight" not in weights
        self._lm_head = self._embeddings if tied else self._load_table(weights, head)

    def hidden_states(self) -> Rows:
        """Run the step up to `head`: write its keys and values, and return its logit rows' hidden states."""
        return self.layers(self.embed())

    def embed(self) -> Rows:
        hidden, scale = self._kernels.embed(self._embeddings), self._architecture.embedding_scale
        return hidden if scale == 1 else self._kernels.scale(hidden, scale)

    def layers(self, hidden: Rows, keep_all_rows: bool = False) -> Rows:
        """Run every layer. Only the logit rows are returned, unless `keep_all_rows` is set."""
        kernels = self._kernels
        ropes = zip(self._frequencies, self._architecture.ropes, strict=True)
        cos_sin = [kernels.rope_cos_sin(frequencies, rope.scale) for frequencies, rope in ropes]
        for layer in self._layers:
            queries = self._queries(hidden, layer, cos_sin[layer.attention.rope])
            if layer is self._layers[-1] and not keep_all_rows:
                # All keys and values are written by now, so rows without logits can skip the rest.
                hidden, queries = kernels.keep_logit_rows(hidden), kernels.keep_logit_rows(queries)
            attended = kernels.attend(queries, layer.attention)
            hidden = self._project_and_add(hidden, attended, layer.attention_output, layer.attention_norms)
            hidden = self._feed_forward(hidden, layer)
        return hidden

    def head(self, hidden: Rows) -> Rows:
        """Apply the final norm and the LM head, and return the logits."""
        normed = self._norm(hidden, self._final_norm)
        return self._kernels.logits(normed, self._lm_head, self._architecture.logit_cap)

    def add_adapter(self, loras: Mapping[str, LoraWeights]) -> None:
        """Load a LoRA adapter, whose weights are keyed by module, as in "layers.0.self_attn.q_proj"."""
        self._kernels.add_adapter(
            (matrix, _fuse_loras(loras, fused))
            for matrix, fused in self._adaptable
            if any(name in loras for name in fused.outputs)
        )

    def _queries(self, hidden: Rows, layer: Layer[Rows, Matrix, Vector], cos_sin: Rows) -> Rows:
        kernels, epsilon = self._kernels, self._architecture.norm_epsilon
        projected = kernels.linear(self._norm(hidden, layer.attention_norms.before), layer.query_key_value)
        if layer.head_norms:
            projected = kernels.norm_heads(projected, layer.head_norms, epsilon, layer.attention)
        return kernels.rotate_and_store(projected, cos_sin, layer.attention)

    def _feed_forward(self, hidden: Rows, layer: Layer[Rows, Matrix, Vector]) -> Rows:
        network, norms = layer.feed_forward, layer.feed_forward_norms
        normed = self._norm(hidden, norms.before)
        if not isinstance(network, DenseMlp):
            return self._add_residual(hidden, network(normed), norms)
        inner = self._kernels.gated(normed, network.gate_and_up, self._architecture.activation)
        return self._project_and_add(hidden, inner, network.down, norms)

    def _project_and_add(self, hidden: Rows, rows: Rows, matrix: Matrix, norms: BlockNorms[Vector]) -> Rows:
        if norms.after is None and self._architecture.residual_scale == 1:
            return self._kernels.linear(rows, matrix, residual=hidden)
        return self._add_residual(hidden, self._kernels.linear(rows, matrix), norms)

    def _add_residual(self, hidden: Rows, result: Rows, norms: BlockNorms[Vector]) -> Rows:
        result = result if norms.after is None else self._norm(result, norms.after)
        return self._kernels.scale(result, self._architecture.residual_scale, residual=hidden)

    def _norm(self, rows: Rows, weight: Vector) -> Rows:
        return self._kernels.norm(rows, weight, self._architecture.norm_epsilon)

    def _load_layer(self, weights: Weights, attention: Attention) -> Layer[Rows, Matrix, Vector]:
        architecture, family = self._architecture, self._architecture.family

        def norm(name: str, size: int | None = None) -> Vector:
            return self._load_norm(weights, f"layers.{attention.layer}.{name}", size)

        first, second = norm("input_layernorm"), norm("post_attention_layernorm")
        blocks = BlockNorms(first, None), BlockNorms(second, None)
        if family.is_gemma:
            blocks = (
                BlockNorms(first, second),
                BlockNorms(norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")),
            )
        size = architecture.cache.head_size
        inputs, output = modules.attention_modules(architecture, attention.layer)
        return Layer(
            attention=attention,
            attention_norms=blocks[0],
            query_key_value=self._load_matrix(weights, inputs),
            head_norms=(norm("self_attn.q_norm", size), norm("self_attn.k_norm", size))
            if family.norms_heads
            else None,
            attention_output=self._load_matrix(weights, output),
            feed_forward_norms=blocks[1],
            feed_forward=self._load_feed_forward(weights, attention.layer),
        )

    def _load_feed_forward(self, weights: Weights, layer: int) -> DenseMlp[Matrix] | Callable[[Rows], Rows]:
        architecture = self._architecture
        if mixture := architecture.mixture_at(layer):
            source = weights, f"{self._root}.layers.{layer}", mixture, architecture.hidden_size
            router = self._kernels.exact_matrix(modules.read_router(*source))
            mix = self._kernels.mixture(
                modules.read_experts(*source), mixture.routing, architecture.activation
            )
            return lambda rows: mix(rows, self._kernels.linear(rows, router))
        inputs, down = modules.feed_forward_modules(architecture, layer)
        parts = inputs.read(weights, self._root)
        gate_and_up = self._kernels.gated_matrix(*(parts if len(parts) == 2 else modules.halves(*parts)))
        self._adaptable.append((gate_and_up, inputs))
        return DenseMlp(gate_and_up, self._load_matrix(weights, down))

    def _load_matrix(self, weights: Weights, source: Modules) -> Matrix:
        parts = source.read(weights, self._root)
        matrix = self._kernels.matrix(Projection.stack(*parts) if len(parts) > 1 else parts[0])
        self._adaptable.append((matrix, source))
        return matrix

    def _load_norm(self, weights: Weights, name: str, size: int | None = None, factor: float = 1) -> Vector:
        weight = weights.take(f"{self._root}.{name}.weight", size or self._architecture.hidden_size).float()
        return self._kernels.vector((weight + 1 if self._architecture.family.is_gemma else weight) * factor)

    def _load_table(self, weights: Weights, name: str) -> Matrix:
        shape = (self._architecture.vocabulary_size, self._architecture.hidden_size)
        return self._kernels.vocabulary_matrix(weights.projection(name, *shape, bias=False).weight)


def _fuse_loras(loras: Mapping[str, LoraWeights], fused: Modules) -> LoraWeights:
    """Combine the LoRAs of a fused matrix's modules: A is concatenated, and B is block-diagonal.

    A module that the adapter does not target counts as rank zero.
    """
    per_module = [
        loras.get(name) or LoraWeights(torch.empty(0, fused.inputs), torch.empty(outputs, 0))
        for name, outputs in fused.outputs.items()
    ]
    up = torch.block_diag(*(lora.up for lora in per_module))  # type: ignore[no-untyped-call]
    return LoraWeights(torch.cat([lora.down for lora in per_module]), up)
