"""A tokenizer, seen as the bytes that each token stands for."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from forkwright.grammar.masks import mask_of
from forkwright.protocol.errors import InputError, ModelError
from forkwright.protocol.step import Mask

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """The tokens of one model. `size` is the width of its logits, which may be padded."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", size: int, end_tokens: Sequence[int]) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(f"{type(tokenizer).__name__} is not supported: a tokenizer.json is needed")
        if not end_tokens or not all(0 <= token < size for token in end_tokens):
            raise ModelError(f"a model needs end tokens below {size}, but has {list(end_tokens)}")
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        for added in description["added_tokens"]:
            # Whatever its tokenizer says, users' text must not be able to end a turn.
            added["special"] |= added["id"] in end_tokens
        self.size = size
        self.end_tokens = tuple(dict.fromkeys(end_tokens))
        self.control_tokens: dict[str, int] = {
            added["content"]: added["id"] for added in description["added_tokens"] if added["special"]
        }
        self.token_bytes = _token_bytes(description, size)
        self._encoder = _continuation_encoder(description)

    def __getstate__(self) -> dict[str, Any]:
        """Another process builds its own tables and caches."""
        return {name: value for name, value in vars(self).items() if not hasattr(Vocabulary, name)}

    def build_tables(self) -> None:
        """Otherwise each is built when it is first needed, which may be on the engine thread."""
        for name, member in vars(Vocabulary).items():
            if isinstance(member, cached_property):
                getattr(self, name)

    def encode(self, text: str) -> list[int]:
        """Text as a continuation: nothing is put before it, and no part of it becomes a control token."""
        try:
            return list(self._encoder.encode(text, add_special_tokens=False).ids)
        except TypeError as error:
            raise InputError("text must be a string without lone surrogates") from error

    @cached_property
    def display_bytes(self) -> list[bytes]:
        """Each token as people read it. Unlike `token_bytes`, this has the control tokens' text."""
        names = {token: name.encode() for name, token in self.control_tokens.items()}
        return [names.get(token, piece) for token, piece in enumerate(self.token_bytes)]

    def display_text(self, tokens: Sequence[int]) -> str:
        return b"".join([self.display_bytes[token] for token in tokens]).decode(errors="replace")

    def can_extend(self, token: int) -> bool:
        """Whether the token is a proper prefix of another."""
        return bool(self.token_bytes[token]) and self.has_longer(self.token_bytes[token])

    def extensions(self, token: int) -> Mask:
        """The tokens whose bytes start with this token's, itself included."""
        piece = self.token_bytes[token]
        return self.starting_with(piece) if piece else mask_of([token], self.size)

    def has(self, piece: bytes) -> bool:
        return piece in self._token_by_bytes

    def has_longer(self, prefix: bytes) -> bool:
        pieces, _ = self._in_order
        index = bisect_left(pieces, prefix + b"\0")
        return index < len(pieces) and pieces[index].startswith(prefix)

    def prefixes(self, data: bytes, start: int = 0) -> Iterator[int]:
        """The tokens that `data[start:]` begins with, longest first."""
        for end in range(min(len(data), start + self._longest), start, -1):
            if (token := self._token_by_bytes.get(data[start:end])) is not None:
                yield token

    def spell_greedily(self, data: bytes) -> tuple[int, ...] | None:
        """Tokens for any bytes, or None if one of the bytes has no token."""
        tokens, start = [], 0
        while start < len(data):
            if (token := next(self.prefixes(data, start), None)) is None:
                return None
            tokens.append(token)
            start += len(self.token_bytes[token])
        return tuple(tokens)

    def join(self, tokens: Sequence[int]) -> bytes:
        return b"".join([self.token_bytes[token] for token in tokens])

    def spell_bytewise(self, data: bytes) -> Sequence[int] | None:
        """The quickest tokens to find, for a matcher's eyes only."""
        tokens = [self.byte_tokens[byte] for byte in data]
        return tokens if -1 not in tokens else self.spell_greedily(data)

    @cached_property
    def spell(self) -> Callable[[bytes], tuple[int, ...] | None]:
        """The tokenizer's own tokens for some bytes, unless they would not be exactly those bytes."""
        return lru_cache(1024)(self._spell)

    @cached_property
    def starting_with(self) -> Callable[[bytes], Mask]:
        return lru_cache(256)(self._starting_with)

    @cached_property
    def byte_tokens(self) -> list[int]:
        """The token for each single byte, or -1."""
        return [self._token_by_bytes.get(bytes([byte]), -1) for byte in range(256)]

    @cached_property
    def text_bytes(self) -> list[bytes]:
        """`token_bytes`, except that an end token is never text."""
        return [b"" if token in self.end_tokens else piece for token, piece in enumerate(self.token_bytes)]

    @cached_property
    def end_mask(self) -> Mask:
        return mask_of(self.end_tokens, self.size)

    @cached_property
    def lone_spaces(self) -> Mask:
        """The tokens of one space, if the vocabulary can do without them before JSON's strings and words."""
        is_spare = all(self.has(b" %c" % start) for start in b'"[{tfn')
        spaces = [token for token, piece in enumerate(self.text_bytes) if piece == b" "]
        return mask_of(spaces if is_spare else [], self.size)

    @cached_property
    def blanks(self) -> Mask:
        return mask_of([token for token, piece in enumerate(self.text_bytes) if piece.isspace()], self.size)

    def _spell(self, data: bytes) -> tuple[int, ...] | None:
        tokens = self.encode(data.decode(errors="ignore"))
        pieces = [self.text_bytes[token] if token < self.size else b"" for token in tokens]
        return tuple(tokens) if all(pieces) and b"".join(pieces) == data else self.spell_greedily(data)

    def _starting_with(self, prefix: bytes) -> Mask:
        pieces, tokens = self._in_order
        first, last = bisect_left(pieces, prefix), bisect_left(pieces, prefix + b"\xff" * self._longest)
        return mask_of(tokens[first:last], self.size)

    @cached_property
    def _in_order(self) -> tuple[list[bytes], list[int]]:
        tokens = sorted(range(self.size), key=self.token_bytes.__getitem__)
        return [self.token_bytes[token] for token in tokens], tokens

    @cached_property
    def _token_by_bytes(self) -> dict[bytes, int]:
        # SentencePiece lists its byte fallbacks first, so the ordinary token for a byte wins.
        return {piece: token for token, piece in enumerate(self.text_bytes) if piece}

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.token_bytes))


def _token_bytes(description: dict[str, Any], size: int) -> list[bytes]:
    vocabulary = description["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece: token for token, (piece, _score) in enumerate(vocabulary)}
    decode = _piece_decoder(description)
    pieces = {token: decode(piece) for piece, token in vocabulary.items()}
    for added in description["added_tokens"]:
        content = added["content"] if decode is not _sentencepiece else added["content"].replace("▁", " ")
        pieces[added["id"]] = b"" if added["special"] else content.encode()
    return [pieces.get(token, b"") for token in range(size)]


def _piece_decoder(description: dict[str, Any]) -> Callable[[str], bytes]:
    stages = [*_stages(description["decoder"]), *_stages(description["pre_tokenizer"])]
    if not any(stage["type"] == "ByteLevel" for stage in stages):
        return _sentencepiece
    # Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    table = {256 + index: byte for index, byte in enumerate(hidden)}
    return lambda piece: piece.translate(table).encode("latin-1", errors="ignore")


def _sentencepiece(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def _continuation_encoder(description: dict[str, Any]) -> Tokenizer:
    """A private tokenizer that adds no leading space. Nothing changes it later, so threads can share it."""
    for stage in _stages(description["normalizer"]):
        if stage["type"] == "Prepend":
            stage["prepend"] = ""
    for stage in _stages(description["pre_tokenizer"]):
        if stage["type"] == "Metaspace":
            stage["prepend_scheme"] = "never"
        elif stage["type"] == "ByteLevel":
            stage["add_prefix_space"] = False
    plain = description | {"post_processor": None, "padding": None, "truncation": None}
    encoder: Tokenizer = Tokenizer.from_str(json.dumps(plain))
    encoder.encode_special_tokens = True
    return encoder


def _stages(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if component:
        yield component
        for key in ("normalizers", "pretokenizers", "decoders"):
            for stage in component.get(key, ()):
                yield from _stages(stage)
