"""The one decoder, written once for every family and every back end."""

from dataclasses import dataclass
from typing import Generic

from forkwright.kernels.interface import Attention, Kernels, Matrix, Rows, Vector
from forkwright.kernels.projection import Projection
from forkwright.runtime.models.architecture import Architecture
from forkwright.runtime.models.weights import Weights


@dataclass(frozen=True)
class Layer(Generic[Matrix, Vector]):
    attention: Attention
    attention_norm: Vector
    query_key_value: Matrix
    attention_output: Matrix
    feed_forward_norm: Vector
    gate_and_up: Matrix
    down: Matrix


class Decoder(Generic[Rows, Matrix, Vector]):
    def __init__(
        self, architecture: Architecture, weights: Weights, kernels: Kernels[Rows, Matrix, Vector]
    ) -> None:
        self._architecture = architecture
        self._kernels = kernels
        self._frequencies = kernels.vector(architecture.rope.frequencies)
        self._embeddings = self._load_table(weights, "model.embed_tokens")
        self._layers = [self._load_layer(weights, attention) for attention in architecture.attention]
        self._final_norm = self._load_norm(weights, "model.norm")
        tied = architecture.tied_embeddings and "lm_head.weight" not in weights
        self._head = self._embeddings if tied else self._load_table(weights, "lm_head")

    def forward(self) -> Rows:
        """Write the step's keys and values, and return the logits of its logit rows."""
        kernels, architecture = self._kernels, self._architecture
        rotation = kernels.rotation(self._frequencies, architecture.rope.scale)
        hidden = kernels.embed(self._embeddings)
        for layer in self._layers:
            projected = kernels.linear(self._norm(hidden, layer.attention_norm), layer.query_key_value)
            queries = kernels.rotate_and_store(projected, rotation, layer.attention)
            if layer is self._layers[-1]:
                # Every key and value is written by now, so the other rows have nothing more to give.
                hidden, queries = kernels.keep_logit_rows(hidden), kernels.keep_logit_rows(queries)
            attended = kernels.attend(queries, layer.attention)
            hidden = kernels.linear(attended, layer.attention_output, residual=hidden)
            hidden = self._feed_forward(hidden, layer)
        return kernels.logits(self._norm(hidden, self._final_norm), self._head)

    def _feed_forward(self, hidden: Rows, layer: Layer[Matrix, Vector]) -> Rows:
        normed = self._norm(hidden, layer.feed_forward_norm)
        inner = self._kernels.gated(normed, layer.gate_and_up, self._architecture.activation)
        return self._kernels.linear(inner, layer.down, residual=hidden)

    def _norm(self, rows: Rows, weight: Vector) -> Rows:
        return self._kernels.norm(rows, weight, self._architecture.norm_epsilon)

    def _load_layer(self, weights: Weights, attention: Attention) -> Layer[Matrix, Vector]:
        kernels, architecture = self._kernels, self._architecture
        hidden, inner = architecture.hidden_size, architecture.feed_forward_size
        queries = attention.heads * architecture.cache.head_size
        keys = architecture.cache.kv_heads * architecture.cache.head_size
        prefix = f"model.layers.{attention.layer}"

        def attend(name: str, outputs: int, inputs: int = hidden) -> Projection:
            return weights.projection(
                f"{prefix}.self_attn.{name}", outputs, inputs, architecture.attention_bias
            )

        def feed(name: str, outputs: int, inputs: int = hidden) -> Projection:
            return weights.projection(f"{prefix}.mlp.{name}", outputs, inputs, architecture.feed_forward_bias)

        return Layer(
            attention=attention,
            attention_norm=self._load_norm(weights, f"{prefix}.input_layernorm"),
            query_key_value=kernels.matrix(
                Projection.stack(attend("q_proj", queries), attend("k_proj", keys), attend("v_proj", keys))
            ),
            attention_output=kernels.matrix(attend("o_proj", hidden, queries)),
            feed_forward_norm=self._load_norm(weights, f"{prefix}.post_attention_layernorm"),
            gate_and_up=kernels.gated_matrix(feed("gate_proj", inner), feed("up_proj", inner)),
            down=kernels.matrix(feed("down_proj", hidden, inner)),
        )

    def _load_norm(self, weights: Weights, name: str) -> Vector:
        return self._kernels.vector(weights.take(f"{name}.weight", self._architecture.hidden_size))

    def _load_table(self, weights: Weights, name: str) -> Matrix:
        shape = (self._architecture.vocabulary_size, self._architecture.hidden_size)
        return self._kernels.vocabulary_matrix(weights.take(f"{name}.weight", *shape))
