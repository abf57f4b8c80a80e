"""Draft heads: small networks that guess the next tokens from a model's hidden states."""

from typing import Any

from forkwright.hub.files import find_file, is_gguf, read_object

MTP = "mtp"
"""The name of the head that a model's own checkpoint holds."""

FORMAT = "forkwright.head"
VERSION = 1

_FIELDS = {"draft_vocab_size", "medusa_num_heads", "speculators_model_type"}


def head_config(name: str) -> dict[str, Any] | None:
    """None if `name` is not a head, and so should be a whole model."""
    if name == MTP:
        return {}
    path = None if is_gguf(name) else find_file(name, "config.json")
    config = read_object(path) if path else {}
    return config if config.get("format") == FORMAT or config.keys() & _FIELDS else None
