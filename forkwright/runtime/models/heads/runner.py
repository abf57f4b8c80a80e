"""Runs a draft head on the model's kind of kernels, with a KV pool of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from forkwright.kernels.projection import Projection
from forkwright.protocol.errors import ModelError
from forkwright.protocol.step import PAGE_TOKENS, Chunk, ImageRows, LogitsRequest, Pools, StepPlan
from forkwright.radix import pages_for
from forkwright.runtime.models.checkpoint import Checkpoint
from forkwright.runtime.models.devices import choose_back_end
from forkwright.runtime.models.heads.formats import ROOT, Head, Stage, read_head
from forkwright.runtime.models.layers.loader import NormSettings, TensorLoader
from forkwright.runtime.models.torch_loading import make_kernels
from forkwright.runtime.models.weights import Weights, one_torch_thread
from forkwright.runtime.options import RunnerOptions

CONTEXT = 1024
"""The positions in a slot, which is one generation's part of the pool."""

STEP_ROWS = 256
_SLOT_PAGES = CONTEXT // PAGE_TOKENS
_CANDIDATES = LogitsRequest(top=8)


class HeadInput(NamedTuple):
    slot: int
    start: int
    tokens: list[int]
    features: NDArray[np.float32]
    """For each token, the model's exported states, or if `is_own` the head's."""
    is_own: bool = False


class HeadOutput(NamedTuple):
    """For an input's last row."""

    tokens: NDArray[np.int64]
    logprobs: NDArray[np.float64]
    """Of the likeliest tokens, best first."""
    state: NDArray[np.float32] | None


class HeadRunner:
    def __init__(
        self, name: str, config: Mapping[str, Any], target: Checkpoint, options: RunnerOptions, slots: int
    ) -> None:
        # Rounding a head changes no output, and on a CPU it halves the head's time.
        quantize = "int8" if choose_back_end(options) == "cpu" else options.quantize
        options = replace(
            options, quantize=quantize, kv_cache_dtype=None, activations=None, step_tokens=STEP_ROWS
        )
        try:
            head = read_head(name, config, target)
            self._width, self._own_level = head.architecture.hidden_size, head.own_level
            self._levels = max(len(head.target_layers), (head.own_level or 0) + 1)
            self._tokens = None if (tokens := head.tokens()) is None else tokens.numpy()
            with one_torch_thread():
                self._stages = [self._load(head, stage, target, options, slots) for stage in head.stages]
        except (ModelError, KeyError, TypeError) as error:
            reason = error if isinstance(error, ModelError) else f"its files lack or mistype {error}"
            raise ModelError(f"Cannot use the draft head {name!r}: {reason}") from None
        self.target_layers = head.target_layers
        self.is_recurrent = head.own_level is not None
        self.stage_count = len(head.stages)

    def run(self, stage: int, inputs: Sequence[HeadInput]) -> list[HeadOutput]:
        """The inputs may have `STEP_ROWS` rows in all."""
        kernels, runner = self._stages[stage]
        last_rows = (np.cumsum([len(each.tokens) for each in inputs]) - 1).tolist()
        runner.forward(StepPlan(list(map(self._chunk, inputs)), last_rows, []))
        best = [np.array(output.top).reshape(-1, 2) for output in runner.sample([_CANDIDATES] * len(inputs))]
        states = kernels.exported(last_rows) if self.is_recurrent else [None] * len(inputs)
        return [
            HeadOutput(self._model_tokens(top[:, 0]), top[:, 1], state)
            for top, state in zip(best, states, strict=True)
        ]

    def close(self) -> None:
        for _, runner in self._stages:
            runner.close()

    def _load(
        self, head: Head, stage: Stage, target: Checkpoint, options: RunnerOptions, slots: int
    ) -> tuple[Any, Any]:
        architecture = head.architecture
        kernels = make_kernels(target, architecture, options)
        norms = NormSettings(architecture.norm_epsilon, architecture.family.norm_offset)
        network = stage.network(
            TensorLoader(Weights(head.tensors, tqdm(disable=True)), ROOT, kernels, norms, ())
        )
        kernels.reserve_images(self._levels, self._width)
        weight = stage.lm_head()
        self._check_lm_head(weight.shape, target.vocabulary_size)
        lm_head = kernels.matrix(Projection(weight))
        self.parameters = weight.shape[0] * self._width + sum(
            block.sublayer.active_parameters for block in architecture.blocks
        )
        pages = Pools(slots * _SLOT_PAGES, slots * _SLOT_PAGES, 0)
        return kernels, kernels.runner(
            lambda: kernels.keep_logit_rows(network()), lambda rows: kernels.logits(rows, lm_head), pages
        )

    def _check_lm_head(self, shape: Sequence[int], vocabulary_size: int) -> None:
        tokens = np.arange(vocabulary_size) if self._tokens is None else self._tokens
        if (
            tuple(shape) != (len(tokens), self._width)
            or not 0 <= tokens.min() <= tokens.max() < vocabulary_size
        ):
            raise ModelError(
                f"its LM head of shape {tuple(shape)} does not fit the model's width or its tokens"
            )

    def _chunk(self, given: HeadInput) -> Chunk:
        count, first_page = len(given.tokens), given.slot * _SLOT_PAGES
        features = np.zeros((count, self._levels * self._width), np.float32)
        column = (self._own_level or 0) * self._width if given.is_own else 0
        features[:, column : column + given.features.shape[1]] = given.features
        pages = range(first_page, first_page + pages_for(given.start + count))
        rows = ImageRows(list(range(given.start, given.start + count)), features.tobytes())
        return Chunk(
            given.tokens if self.is_recurrent else [0] * count,
            given.start,
            pages,
            window_pages=pages,
            images=[rows],
        )

    def _model_tokens(self, indices: NDArray[np.float64]) -> NDArray[np.int64]:
        own = indices.astype(np.int64)
        return own if self._tokens is None else self._tokens[own]
