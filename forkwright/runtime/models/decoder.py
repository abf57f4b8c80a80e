"""The decoder. One implementation serves every model family and every kernel back end."""

from dataclasses import replace
from typing import Generic

import torch

from forkwright.kernels.interface import Kernels, Matrix, Rows, Vector
from forkwright.kernels.layer_weights import LoraWeights
from forkwright.runtime.models.adaptable import AdaptableMatrices
from forkwright.runtime.models.architecture import FINAL, Architecture
from forkwright.runtime.models.layers.block import ResidualBlock
from forkwright.runtime.models.layers.loader import NormSettings, TensorLoader
from forkwright.runtime.models.layers.sublayer import StepRows
from forkwright.runtime.models.weights import Weights

# The prefixes that a text model's tensors may have, each with the name of its LM head.
_ROOTS = {
    "model": "lm_head",
    "model.language_model": "lm_head",
    "language_model.model": "language_model.lm_head",
    "model.text_model": "lm_head",
    "backbone": "lm_head",
}


class Decoder(Generic[Rows, Matrix, Vector]):
    def __init__(
        self, architecture: Architecture, weights: Weights, kernels: Kernels[Rows, Matrix, Vector]
    ) -> None:
        self._architecture = architecture
        self._kernels = kernels
        family, size = architecture.family, architecture.hidden_size
        root, head = find_text_model(architecture, weights)
        norms = NormSettings(architecture.norm_epsilon, family.norm_offset)
        loader = TensorLoader(weights, root, kernels, norms, architecture.last_layers)
        self._frequencies = [kernels.vector(rope.frequencies) for rope in architecture.ropes]
        self._axes = [
            kernels.vector(torch.tensor(rope.axes)) if rope.axes and architecture.images else None
            for rope in architecture.ropes
        ]
        self._embeddings = self._load_table(weights, f"{root}.{family.embeddings}")
        self._blocks = [
            ResidualBlock(spec, loader, size, architecture.residual_scale) for spec in architecture.blocks
        ]
        self._final_norm = loader.norm_of(
            loader.norm_weight(family.final_norm, size) * architecture.logit_scale
        )
        tied = architecture.tied_embeddings and f"{head}.weight" not in weights
        self._lm_head = self._embeddings if tied else self._load_table(weights, head)
        if architecture.images:
            kernels.reserve_images(architecture.images.levels, size)
        if architecture.exported_layers:
            kernels.reserve_exports(len(architecture.exported_layers), size)
        self.adaptable = loader.adaptable

    def hidden_states(self) -> Rows:
        """Run the step up to `head`: write the cache, and return the logit rows' hidden states."""
        if not self._architecture.exported_layers:
            return self.layers(self.embed())
        hidden = self.layers(self.embed(), keep_all_rows=True)
        if FINAL in self._architecture.exported_layers:
            self._export(FINAL, self._final_norm(hidden))
        return self._kernels.keep_logit_rows(hidden)

    def embed(self) -> Rows:
        kernels, architecture = self._kernels, self._architecture
        hidden, scale = kernels.embed(self._embeddings), architecture.embedding_scale
        hidden = hidden if scale == 1 else kernels.scale(hidden, scale)
        return kernels.with_images(hidden, 0) if architecture.images else hidden

    def layers(self, hidden: Rows, keep_all_rows: bool = False) -> Rows:
        """Run every layer. Only the logit rows are returned, unless `keep_all_rows` is set."""
        kernels = self._kernels
        ropes = zip(self._frequencies, self._architecture.ropes, self._axes, strict=True)
        step = StepRows(hidden, [kernels.rope_cos_sin(each, rope.scale, axes) for each, rope, axes in ropes])
        writers = [block for block in self._blocks if block.writes_cache]
        levels, layers = self._image_levels(), [spec.layer for spec in self._architecture.blocks]
        for index, block in enumerate(self._blocks):
            if layers.index(layers[index]) == index:
                self._export(layers[index], hidden)
            if not keep_all_rows and block is writers[-1]:
                # Once this block has written the cache, rows without logits can skip the rest.
                step = replace(step, keep=kernels.keep_logit_rows)
            hidden = block(hidden, step)
            if index in levels:
                hidden = kernels.with_images(hidden, levels[index])
        return hidden

    def head(self, hidden: Rows) -> Rows:
        """Apply the final norm and the LM head, and return the logits."""
        return self._kernels.logits(self._final_norm(hidden), self._lm_head, self._architecture.logit_cap)

    def add_adapter(self, loras: dict[str, LoraWeights]) -> None:
        AdaptableMatrices(self._kernels, self.adaptable).add_adapter(loras)

    def _export(self, layer: int, inputs: Rows) -> None:
        for index, exported in enumerate(self._architecture.exported_layers):
            if exported == layer:
                self._kernels.export(inputs, index)

    def _image_levels(self) -> dict[int, int]:
        """By a block's index, the level of image features added after it. Level n follows layer n - 1."""
        images, blocks = self._architecture.images, self._architecture.blocks
        last_blocks = {block.layer + 1: index for index, block in enumerate(blocks)}
        return {index: level for level, index in last_blocks.items() if images and level < images.levels}

    def _load_table(self, weights: Weights, name: str) -> Matrix:
        shape = (self._architecture.vocabulary_size, self._architecture.hidden_size)
        return self._kernels.vocabulary_matrix(weights.projection(name, *shape, bias=False).weight)


def find_text_model(architecture: Architecture, weights: Weights) -> tuple[str, str]:
    """Return the text model's tensor-name prefix and its LM head's name, and skip the unused parts."""
    family = architecture.family
    for part in family.unused_parts:
        weights.skip(f"{part}.")
        weights.skip(f"model.{part}.")
    root = next((root for root in _ROOTS if f"{root}.{family.final_norm}.weight" in weights), "model")
    return root, _ROOTS[root]
