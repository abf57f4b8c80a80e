"""A tokenizer that transformers has built, as plain values that can be stored and used without it."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import msgspec
from tokenizers import AddedToken, Tokenizer

from forkwright.protocol.errors import ModelError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
_UNPRINTABLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTE_ALPHABET = dict(enumerate(_UNPRINTABLE, 256)) | dict.fromkeys(_UNPRINTABLE, ord("\ufffd"))

_EMPTY_MODEL = {"type": "BPE", "vocab": {}, "merges": []}


class AddedEntry(msgspec.Struct, frozen=True):
    """A token that the tokenizer finds in text before any merge."""

    id: int
    content: str
    special: bool
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool


class TokenizerData(msgspec.Struct, kw_only=True, dict=True):
    description: str
    """The whole tokenizer, in the format of `tokenizer.json`."""
    continuation_stages: str
    """A tokenizer without tokens, whose normalizer and pre-tokenizer add no leading space."""
    size: int
    token_bytes: list[bytes]
    """By id. An added token has the bytes of its text, even if it is special."""
    added_tokens: list[AddedEntry]
    chat_template: str | dict[str, str] | None
    named_tokens: dict[str, str]
    """The variables that a template gets, such as `bos_token`."""
    reserved_names: list[str]
    """The names that transformers does not pass on to a template as its caller gave them."""

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> Self:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(f"{type(tokenizer).__name__} is not supported: a tokenizer.json is needed")
        text = tokenizer.backend_tokenizer.to_str()
        description = json.loads(text)
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        return cls(
            description=text,
            continuation_stages=_continuation_stages(description),
            size=len(tokenizer),
            token_bytes=_token_bytes(description),
            added_tokens=msgspec.convert(description["added_tokens"], list[AddedEntry]),
            chat_template=tokenizer.chat_template,
            named_tokens=dict(tokenizer.special_tokens_map),
            reserved_names=[*parameters, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES],
        )

    @cached_property
    def backend(self) -> Tokenizer:
        """It is never mutated, so threads can share it."""
        backend: Tokenizer = Tokenizer.from_str(self.description)
        backend.no_truncation()
        backend.no_padding()
        return backend

    def continuation_encoder(self, added_tokens: list[AddedEntry]) -> Tokenizer:
        """A tokenizer that adds no leading space, and finds none of the special `added_tokens` in text."""
        encoder: Tokenizer = Tokenizer.from_str(self.continuation_stages)
        encoder.model = self.backend.model  # It is shared: building it is what takes time.
        encoder.add_tokens([_added_token(entry) for entry in added_tokens])
        encoder.encode_special_tokens = True
        return encoder


def _added_token(entry: AddedEntry) -> AddedToken:
    options = msgspec.structs.asdict(entry)
    del options["id"]  # As in a `tokenizer.json`, it follows from the model and the order.
    return AddedToken(**options)


def _token_bytes(description: dict[str, Any]) -> list[bytes]:
    vocabulary = description["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece: token for token, (piece, _score) in enumerate(vocabulary)}
    decode = _piece_decoder(description)
    pieces = {token: decode(piece) for piece, token in vocabulary.items()}
    for added in description["added_tokens"]:
        content = added["content"] if decode is not _sentencepiece else added["content"].replace("▁", " ")
        pieces[added["id"]] = content.encode()
    return [pieces.get(token, b"") for token in range(max(pieces, default=-1) + 1)]


def _piece_decoder(description: dict[str, Any]) -> Callable[[str], bytes]:
    stages = [*_stages(description["decoder"]), *_stages(description["pre_tokenizer"])]
    return _byte_level if any(stage["type"] == "ByteLevel" for stage in stages) else _sentencepiece


def _byte_level(piece: str) -> bytes:
    """A piece with a character outside the byte alphabet is plain text, as in the tokenizer's decoder."""
    try:
        return piece.translate(_BYTE_ALPHABET).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _sentencepiece(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def _continuation_stages(description: dict[str, Any]) -> str:
    for stage in _stages(description["normalizer"]):
        if stage["type"] == "Prepend":
            stage["prepend"] = ""
    for stage in _stages(description["pre_tokenizer"]):
        if stage["type"] == "Metaspace":
            stage["prepend_scheme"] = "never"
        elif stage["type"] == "ByteLevel":
            stage["add_prefix_space"] = False
    kept = {name: description[name] for name in ("version", "normalizer", "pre_tokenizer")}
    return json.dumps(kept | {"model": _EMPTY_MODEL})


def _stages(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if component:
        yield component
        for key in ("normalizers", "pretokenizers", "decoders"):
            for stage in component.get(key, ()):
                yield from _stages(stage)
