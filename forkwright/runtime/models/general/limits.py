"""The longest context in which the general path computes what transformers does."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from forkwright.protocol.errors import ModelError


class Limit(NamedTuple):
    tokens: int
    reason: str | None = None


def context_limit(config: Any) -> Limit:
    """`config` is the text model's."""
    declared = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(declared, int) or declared < 2:
        raise ModelError("its config does not give a context length, as that of an attention model does")
    limits = list(_rope_limits(config, declared)) or [Limit(declared)]
    if selected := selected_keys(config):
        limits.append(Limit(selected, "its sparse attention is run as dense attention"))
    return min(limits, key=lambda limit: limit.tokens)


def selected_keys(config: Any) -> int | None:
    """How many keys a sparse attention's indexer selects for each query."""
    if blocks := getattr(config, "index_topk_blocks", None):
        return int(blocks * config.index_block_size)
    return getattr(config, "index_topk", None)


def _rope_limits(config: Any, declared: int) -> Iterator[Limit]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    for rope in by_layer_type or [parameters]:
        original = rope.get("original_max_position_embeddings") or declared
        if rope.get("rope_type") == "longrope" and original < declared:
            yield Limit(original, "its RoPE frequencies change past that, which would invalidate cached keys")
        elif rope.get("rope_type") == "yarn":
            # Model cards turn YaRN on by adding its parameters, and leave the declared length as it was.
            yield Limit(max(int(original * (rope.get("factor") or 1)), declared))
        else:
            yield Limit(declared)
