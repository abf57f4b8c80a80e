"""Builds a tokenizer and a generation config from GGUF metadata, mostly through transformers."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import (
    GGUF_PRE_TOKENIZER_SPLITS,
    convert_gguf_tokenizer,
)

from forkwright.protocol.errors import ModelError

# GGUF stores only the pre-tokenizer's name, and transformers silently treats an unknown name as GPT-2's.
_SINGLE_DIGITS = ("smollm", "starcoder", "refact")
_KNOWN_PRE_TOKENIZERS = ("gpt-2", *_SINGLE_DIGITS, *GGUF_PRE_TOKENIZER_SPLITS)

_IGNORE_MERGES = ("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "falcon3", "pixtral", "tekken")
_NFC_NORMALIZED = ("qwen2", "deepseek-r1-qwen")

_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

_END_TEXTS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
}
"""Tokens that end generation. Most files name only one, and llama.cpp recognizes the rest by their text."""

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def build_tokenizer(metadata: Mapping[str, Any]) -> PreTrainedTokenizerFast:
    fields = _fields(metadata)
    kind, split = fields.get("model"), fields.get("pre")
    if kind not in ("gpt2", "llama"):
        raise ModelError(f"tokenizer.ggml.model={kind!r} is not supported (supported: gpt2, llama)")
    if kind == "gpt2" and split not in _KNOWN_PRE_TOKENIZERS:
        raise ModelError(
            f"tokenizer.ggml.pre={split!r} is not supported (supported: {', '.join(_KNOWN_PRE_TOKENIZERS)})"
        )
    described = fields | {"tokenizer_type": kind, "pre_tokenizer_type": split}
    backend, _ = convert_gguf_tokenizer(metadata["general.architecture"], described)
    _fix_pre_tokenizer(backend, fields)
    named = {
        name: fields["tokens"][fields[f"{key}_token_id"]]
        for name, key in _NAMED_TOKENS.items()
        if f"{key}_token_id" in fields
    }
    template = metadata.get("tokenizer.chat_template")
    if for_tools := metadata.get("tokenizer.chat_template.tool_use"):
        template = {"default": template or for_tools, "tool_use": for_tools}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)  # type: ignore[no-untyped-call]
    if fields.get("add_bos_token", kind == "llama" or split in ("llama3", "llama-v3", "llama-bpe", "tekken")):
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            [named["bos_token"], "$A"], special_tokens=[(named["bos_token"], fields["bos_token_id"])]
        )
    return tokenizer


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    fields = _fields(metadata)
    ends = [fields.get(f"{name}_token_id") for name in ("eot", "eom")]
    for token, (text, kind) in enumerate(zip(fields["tokens"], fields.get("token_type", ()), strict=False)):
        if kind != TokenType.NORMAL and text in _END_TEXTS:
            ends.append(token)
    sampling = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    return sampling | {"eos_token_id": ends}


def _fields(metadata: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _fix_pre_tokenizer(backend: Tokenizer, fields: Mapping[str, Any]) -> None:
    split = fields.get("pre")
    if split in _SINGLE_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    if split in _IGNORE_MERGES:
        backend.model.ignore_merges = True
    if split in _NFC_NORMALIZED:
        backend.normalizer = normalizers.NFC()
    if fields.get("add_space_prefix") is False and isinstance(
        backend.pre_tokenizer, pre_tokenizers.Metaspace
    ):
        backend.pre_tokenizer.prepend_scheme = "never"
