"""Loads a model's tokenizer and generation config from a folder, the Hub or a GGUF file."""

from typing import TYPE_CHECKING, Any

from forkwright.hub.files import find_file, is_gguf, read_object
from forkwright.protocol.errors import ModelError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(model: str) -> tuple["PreTrainedTokenizerBase", dict[str, Any]]:
    """Return the tokenizer and the generation config, whose `eos_token_id` lists every end token."""
    try:
        tokenizer, config = _from_gguf(model) if is_gguf(model) else _from_folder(model)
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise ModelError(f"Cannot load the tokenizer of {model!r}: {error}") from error
    named = config.get("eos_token_id")
    ends = [tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
    return tokenizer, config | {"eos_token_id": [token for token in ends if token is not None]}


def _from_folder(model: str) -> tuple["PreTrainedTokenizerBase", dict[str, Any]]:
    from transformers import AutoTokenizer, GenerationConfig  # It takes seconds to import.

    tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    try:
        return tokenizer, GenerationConfig.from_pretrained(model).to_diff_dict()
    except OSError:
        config = find_file(model, "config.json")
        return tokenizer, {"eos_token_id": read_object(config).get("eos_token_id")} if config else {}


def _from_gguf(model: str) -> tuple["PreTrainedTokenizerBase", dict[str, Any]]:
    try:
        from forkwright.hub import gguf, gguf_tokenizer
    except ImportError as error:
        raise ModelError(
            "GGUF files need transformers 5.27 or later, which has their pre-tokenizers"
        ) from error
    metadata = gguf.read_header(gguf.gguf_files(model)[:1]).metadata
    return gguf_tokenizer.build_tokenizer(metadata), gguf_tokenizer.generation_config(metadata)
