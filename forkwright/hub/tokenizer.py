"""Loads a model's tokenizer and generation config from a folder, the Hub or a GGUF file.

transformers builds them, and takes seconds even to import. What it built is kept in the start cache.
"""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from huggingface_hub import constants

from forkwright.hub.disk_cache import DiskCache, file_identity, library_identity, source_digest
from forkwright.hub.files import (
    cached_revision,
    find_file,
    gguf_files,
    is_gguf,
    is_known,
    local_folder,
    read_object,
)
from forkwright.hub.tokenizer_data import TokenizerData
from forkwright.protocol.errors import ModelError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

VERSION = 1

_Built = tuple["PreTrainedTokenizerBase", dict[str, Any]]


class _Loaded(NamedTuple):
    tokenizer: TokenizerData
    generation_config: dict[str, Any]


def load_tokenizer(model: str) -> _Loaded:
    """Return the tokenizer and the generation config, whose `eos_token_id` lists every end token."""
    cache = DiskCache.from_environment()
    try:
        before = _sources(model)
        if stored := cache.load(_entry_name(cache, before), _Loaded):
            return stored
        loaded = _build(model)
        after = _sources(model)  # They now include what the build downloaded.
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise ModelError(f"Cannot load the tokenizer of {model!r}: {error}") from error
    if before <= after and _is_complete(model, loaded.tokenizer):
        cache.store(_entry_name(cache, after), loaded)
    return loaded


def _entry_name(cache: DiskCache, sources: set[tuple[object, ...]]) -> str:
    code = source_digest("hub"), library_identity("gguf", "tokenizers", "transformers")
    return cache.name("tokenizer", [VERSION, sorted(sources), code])


def _sources(model: str) -> set[tuple[object, ...]]:
    """The files that the tokenizer may come from. Each tokenizer class has its own names for them."""
    if is_gguf(model):
        return {file_identity(gguf_files(model)[0])}
    folder, sources = local_folder(model), set[tuple[object, ...]]()
    for path in [*folder.glob("*"), *folder.glob("additional_chat_templates/*")] if folder else ():
        with suppress(OSError):  # A link may be broken.
            if path.suffix != ".safetensors" and path.is_file():
                sources.add((path.name, *file_identity(path)))
    return sources


def _is_complete(model: str, tokenizer: TokenizerData) -> bool:
    """transformers goes on without an optional file that it fails to download, which must not last.

    Offline, nothing was to be downloaded, and a file that comes later changes the entry's name.
    """
    if is_gguf(model) or constants.HF_HUB_OFFLINE:
        return True
    has_template = bool(tokenizer.chat_template) or is_known(model, "chat_template.jinja")
    return has_template and is_known(model, "generation_config.json")


def _build(model: str) -> _Loaded:
    tokenizer, config = _from_gguf(model) if is_gguf(model) else _from_folder(model)
    named = config.get("eos_token_id")
    ends = [tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
    config |= {"eos_token_id": [token for token in ends if token is not None]}
    return _Loaded(TokenizerData.of(tokenizer), config)


def _from_folder(model: str) -> _Built:
    from transformers import AutoTokenizer, GenerationConfig

    revision = cached_revision(model) or "main"
    tokenizer = AutoTokenizer.from_pretrained(model, revision=revision, trust_remote_code=False)
    if not tokenizer.chat_template and (file := find_file(model, "chat_template.json")):
        tokenizer.chat_template = read_object(file).get("chat_template")  # A multimodal processor's.
    try:
        return tokenizer, GenerationConfig.from_pretrained(model, revision=revision).to_diff_dict()
    except OSError:
        config = find_file(model, "config.json")
        return tokenizer, {"eos_token_id": read_object(config).get("eos_token_id")} if config else {}


def _from_gguf(model: str) -> _Built:
    try:
        from forkwright.hub import gguf, gguf_tokenizer
    except ImportError as error:
        raise ModelError(
            "GGUF files need transformers 5.27 or later, which has their pre-tokenizers"
        ) from error
    metadata = gguf.read_header(gguf_files(model)[:1]).metadata
    return gguf_tokenizer.build_tokenizer(metadata), gguf_tokenizer.generation_config(metadata)
