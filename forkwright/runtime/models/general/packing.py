"""Runs a transformers model on rows of several sequences at once, with its attention handed to the caller."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, Cache, DynamicCache
from transformers.masking_utils import causal_mask_function, sdpa_mask

IMPLEMENTATIONS = {"attn_implementation": "forkwright", "experts_implementation": "eager"}
"""Naming both keeps a config from naming kernels that transformers would fetch from the hub."""

_SELECTIONS = ("indices", "block_indices")


@dataclass(frozen=True, eq=False)
class MaskRule:
    """Which positions see which. The model passes it to attention in place of a mask."""

    function: Callable[..., Any] = causal_mask_function
    window: int | None = None
    needs_vmap: bool = False

    def mask(self, queries: range, keys: range, device: torch.device) -> Tensor:
        sizes = len(queries), len(keys), queries.start, keys.start
        mask = sdpa_mask(
            1, *sizes, self.function, allow_is_causal_skip=False, use_vmap=self.needs_vmap, device=device
        )
        assert mask is not None
        return mask


_CAUSAL = MaskRule()


class AttentionCall(NamedTuple):
    """The arguments of the attention interface. Tensors are 1 by heads by rows by head size."""

    module: Any
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Any
    options: dict[str, Any]

    @property
    def is_sparse(self) -> bool:
        """Whether an indexer chose the keys. It chooses all of them in a short enough context."""
        return any(self.options.get(name) is not None for name in _SELECTIONS)

    @property
    def rule(self) -> Any:
        return _CAUSAL if self.is_sparse and not isinstance(self.mask, MaskRule) else self.mask


Attend = Callable[[AttentionCall], Tensor]
"""Returns 1 by rows by heads by head size."""

_attend: ContextVar[Attend] = ContextVar("attend")
"""Not every model passes its keyword arguments on to attention."""


class PassThroughCache(Cache):
    """Keeps nothing, so that attention gets only the new keys and values.

    Some models add the cache's length to a row's index to find its position. `length` may therefore have one
    value for each row. `span` covers every position, for masks that look positions up in a table.
    """

    def __init__(self, length: Tensor | int, span: int) -> None:
        super().__init__(layers=[])
        self._length = length
        self._span = span

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return args[:2]

    def update_compressed_states(self, *args: Any, **kwargs: Any) -> Any:
        return args[0]

    def get_seq_length(self, *args: Any, **kwargs: Any) -> Any:
        return self._length

    def get_query_offset(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self._span, 0


class PackedModel:
    def __init__(self, model: Any, has_row_offsets: bool) -> None:
        self._model = model
        self._has_row_offsets = has_row_offsets
        self._cache_argument = (
            "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        )
        self._supports_sdpa = getattr(model.get_decoder(), "_supports_sdpa", model._supports_sdpa)

    def logits(self, tokens: Tensor, positions: Tensor, rows: Tensor, attend: Attend) -> Tensor:
        """The logits of `rows`, where each token has its own position."""
        offsets = positions - torch.arange(len(positions), device=positions.device)
        cache = PassThroughCache(
            offsets if self._has_row_offsets else 0, max(int(positions.max()) + 1, len(tokens))
        )
        # Not every model has `logits_to_keep`, and some drop rows before their last layers if it is given.
        with self._model.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: inputs[0][:, rows]
        ):
            return self._forward(tokens, cache, attend, position_ids=positions[None])

    def unpacked_logits(self, tokens: Tensor, start: int, attend: Attend) -> Tensor:
        """The logits of one sequence's tokens from `start` on, with positions left to the model."""
        return self._forward(tokens, PassThroughCache(start, start + len(tokens)), attend)

    def decode(self, tokens: Tensor, attend: Attend) -> None:
        """Run one token at a time over transformers' own cache, as its `generate` does."""
        cache = DynamicCache(config=self._model.config)
        for token in tokens:
            self._forward(token[None], cache, attend)

    def attention(
        self, call: AttentionCall, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor
    ) -> Tensor:
        """Torch's attention if the model allows it. Its own also has its soft cap and its sinks."""
        is_plain = call.options.get("softcap") is None and call.options.get("s_aux") is None
        if self._supports_sdpa and is_plain:
            return functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=call.options.get("scaling"), enable_gqa=True
            ).transpose(1, 2)
        eager = sys.modules[type(call.module).__module__].eager_attention_forward
        bias = queries.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(queries.dtype).min)
        output: Tensor = eager(call.module, queries, keys, values, bias, **call.options)[0]
        return output

    def _forward(self, tokens: Tensor, cache: Cache, attend: Attend, **arguments: Any) -> Tensor:
        arguments[self._cache_argument] = cache
        previous = _attend.set(attend)
        try:
            with torch.inference_mode():
                output = self._model(input_ids=tokens[None], use_cache=True, return_dict=True, **arguments)
        finally:
            _attend.reset(previous)
        logits: Tensor = output.logits[0]
        return logits


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _attend.get()(AttentionCall(module, query, key, value, attention_mask, options)).contiguous(), None


def _mask_rule(
    mask_function: Callable[..., Any], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> MaskRule:
    return MaskRule(mask_function, local_size, use_vmap)


AttentionInterface.register(IMPLEMENTATIONS["attn_implementation"], _attention)
AttentionMaskInterface.register(IMPLEMENTATIONS["attn_implementation"], _mask_rule)
