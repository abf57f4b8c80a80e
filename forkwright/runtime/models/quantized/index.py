"""Groups a quantized checkpoint's tensors by layer, under the names that a plain checkpoint would have."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from forkwright.kernels.quantization import QuantizedWeight, dense
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.quantized.layers import Scheme
from forkwright.runtime.models.weights import Stored, check_scales, index_safetensors

_IGNORED_TENSORS = re.compile(
    r"(\.|_proj_)((input|input_global|activation|output)_scale|(input|output)_zero_point)$"
    r"|\.((q|k|v|kv|prob)_scale|[qkv]_zero_point|[kv]_proj\.[kv]_bias)$"
)
"""Scales for quantized activations and KV. The kernels keep those in 16 bits or more."""

_SUFFIXES = {
    "": "weight",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
}
"""A stack of experts is often a parameter and not a layer, so suffixes name its parts."""

_TRANSPOSED_STACKS = ("gpt_oss", "llama4", "llama4_text")
"""The models whose stacks of experts are inputs by outputs, unless they are stored as `_blocks`."""


@dataclass(frozen=True)
class _Layer:
    """A quantized matrix, or a stack with a matrix for each expert."""

    name: str
    scheme: Scheme
    parts: Mapping[str, Stored]
    is_transposed: bool = False

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())

    @property
    def shape(self) -> tuple[int, ...]:
        return next(
            (self.parts[part].shape for part in ("weight_packed", "weight") if part in self.parts), ()
        )

    def stored(self) -> Stored:
        if len(self.shape) < 3:
            return Stored(self._read, self.size)
        return Stored(
            self._read_stack, self.size, self.shape, None if self.is_transposed else self._read_expert
        )

    def separate_experts(self) -> dict[str, Stored]:
        """A layer for each expert and projection, where gate and up outputs alternate in the stack."""
        prefix, _, kind = self.name.rpartition(".")
        halves = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
        projections: Mapping[str, slice | None] = halves if kind == "gate_up_proj" else {kind: None}
        size = self.size // (self.shape[0] * len(projections))
        return {
            f"{prefix}.{expert}.{name}.weight": Stored(partial(self._read_expert, expert, outputs), size)
            for expert in range(self.shape[0])
            for name, outputs in projections.items()
        }

    def _read(self) -> QuantizedWeight:
        with self._errors_named():
            return self._convert({name: dense(part.read()) for name, part in self.parts.items()})

    def _read_expert(self, expert: int, outputs: slice | None = None) -> QuantizedWeight:
        with self._errors_named():
            parts = {name: self._expert_part(dense(part.read()), expert) for name, part in self.parts.items()}
            return self._convert(_take_outputs(parts, outputs) if outputs else parts)

    def _read_stack(self) -> Tensor:
        matrices = (dense(self._read_expert(expert)) for expert in range(self.shape[0]))
        return torch.stack([each.T if self.is_transposed else each for each in matrices])

    def _convert(self, parts: Mapping[str, Tensor]) -> QuantizedWeight:
        return check_scales(self.name, self.scheme.convert(parts))

    def _expert_part(self, stack: Tensor, expert: int) -> Tensor:
        if stack.numel() == 1:
            return stack.reshape(())
        if len(stack) != self.shape[0]:
            raise ValueError(f"{self.shape[0]} experts have a tensor of shape {tuple(stack.shape)}")
        part = stack[expert]
        if part.numel() == 1:
            return part.reshape(())
        # `_blocks` have an axis for the groups, and another for the bytes of a group.
        part = part.flatten(1) if part.dim() == 3 else part
        return part.T.contiguous() if self.is_transposed and part.dim() == 2 else part

    @contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise ModelError(f"The checkpoint has no tensor '{self.name}.{error.args[0]}'") from error
        except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
            raise ModelError(
                f"The quantized tensors of {self.name!r} do not fit together: {error}"
            ) from error


def index_quantized(scheme: Scheme, model_type: str | None, files: Sequence[Path]) -> dict[str, Stored]:
    stored = {
        name: each for name, each in index_safetensors(files).items() if not _IGNORED_TENSORS.search(name)
    }
    _rename_bare_scales(stored)
    for name in _stack_parameters(stored):
        parts = {
            part: stored.pop(name + suffix) for suffix, part in _SUFFIXES.items() if name + suffix in stored
        }
        stack = _Layer(name, scheme, parts, model_type in _TRANSPOSED_STACKS and "weight" in parts)
        if len(stack.shape) < 3:
            raise ModelError(f"The checkpoint has scales for {name!r}, but no stack of experts by that name")
        stored |= stack.separate_experts() if model_type == "gpt_oss" else {name: stack.stored()}
    for name, _, marker in [name.rpartition(".") for name in stored]:
        if marker in scheme.markers and f"{name}.{marker}" in stored:
            names = {part: f"{name}.{part}" for part in (*scheme.markers, *scheme.parts)}
            parts = {part: stored.pop(key) for part, key in names.items() if key in stored}
            stored[f"{name}.weight"] = _Layer(name, scheme, parts).stored()
    return stored


def _take_outputs(parts: Mapping[str, Tensor], outputs: slice) -> dict[str, Tensor]:
    if len({len(part) for part in parts.values() if part.dim()}) > 1:
        raise ValueError("its gate and up outputs alternate, so each needs scales of its own")
    return {name: part[outputs] if part.dim() else part for name, part in parts.items()}


def _stack_parameters(stored: Mapping[str, Stored]) -> list[str]:
    matches = (re.fullmatch(r"(.*_proj)_(scales|scale_inv|weight_scale)", name) for name in stored)
    return sorted({match[1] for match in matches if match})


def _rename_bare_scales(stored: dict[str, Stored]) -> None:
    """DeepSeek's own name for a scale is `scale`, which other models use for unquantized parameters."""
    for name in [name.removesuffix(".scale") for name in stored if name.endswith(".scale")]:
        weight = stored.get(f"{name}.weight")
        if weight and weight.size <= prod(weight.shape):
            stored[f"{name}.weight_scale_inv"] = stored.pop(f"{name}.scale")
