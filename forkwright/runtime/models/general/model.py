"""What is known of a model on the general path before its weights are downloaded."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forkwright.protocol.step import CacheKind


class AttentionLayer(NamedTuple):
    """One call of the attention interface in a forward pass."""

    key_shape: tuple[int, int]
    """Heads by head size, as is `value_shape`."""
    value_shape: tuple[int, int]
    window: int | None
    """The most positions that a query attends to, if its window slides or its attention is chunked."""

    @property
    def kind(self) -> CacheKind:
        return CacheKind.WINDOW if self.window else CacheKind.FULL


@dataclass(frozen=True)
class GeneralModel:
    model_class: Any
    config: Any = field(compare=False)
    vocabulary_size: int
    max_context: int
    layers: tuple[AttentionLayer, ...]
    unused_modules: tuple[str, ...]
    """Those that text never reaches, such as a vision tower. They are not loaded."""
    parameters: int
    active_parameters: int
    """Roughly, how many weights a token passes through."""
    has_row_offsets: bool
    """Whether the model can be told a cache length for each row. If not, that length has no effect on it."""
    context_limit: str | None
    """Why `max_context` is less than the config declares."""
    untuned_reason: str
    """Why the tuned decoder does not run it."""

    @property
    def window(self) -> int:
        return max(layer.window or 0 for layer in self.layers)
