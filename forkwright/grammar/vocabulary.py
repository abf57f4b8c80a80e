"""A tokenizer's vocabulary as bytes, with the lookup tables that masks and token healing need."""

import copy
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

from msgspec.structs import replace

from forkwright.grammar.masks import mask_of
from forkwright.hub.tokenizer_data import TokenizerData
from forkwright.protocol.errors import InputError, ModelError
from forkwright.protocol.step import Mask


class Vocabulary:
    """The tokens of one model. `size` is the width of its logits, which may be padded."""

    def __init__(self, tokenizer: TokenizerData, size: int, end_tokens: Sequence[int]) -> None:
        if not end_tokens or not all(0 <= token < size for token in end_tokens):
            raise ModelError(f"a model needs end tokens below {size}, but has {list(end_tokens)}")
        # Treat end tokens as special even if the tokenizer does not, so user text cannot end a turn.
        added = [replace(one, special=one.special or one.id in end_tokens) for one in tokenizer.added_tokens]
        self.size = size
        self.end_tokens = tuple(dict.fromkeys(end_tokens))
        self.control_tokens = {one.content: one.id for one in added if one.special}
        self.added_tokens = {one.content: one.id for one in added}
        """The control tokens, and the others that the tokenizer finds in text before any merge."""
        self.token_bytes = tokenizer.token_bytes[:size] + [b""] * (size - len(tokenizer.token_bytes))
        for token in self.control_tokens.values():
            if token < size:
                self.token_bytes[token] = b""
        self._encoder = tokenizer.continuation_encoder(added)
        self._shown: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        """Leave cached tables out of the pickle. The receiving process rebuilds them."""
        return {name: value for name, value in vars(self).items() if not hasattr(Vocabulary, name)}

    def build_tables(self) -> None:
        """Build every cached table now, so that none is built later on the engine thread."""
        for name, member in vars(Vocabulary).items():
            if isinstance(member, cached_property):
                getattr(self, name)

    def encode(self, text: str) -> list[int]:
        """Tokenize text as a continuation: add no BOS or leading space, and parse no control tokens."""
        try:
            return list(self._encoder.encode(text, add_special_tokens=False).ids)
        except TypeError as error:
            raise InputError("text must be a string without lone surrogates") from error

    @cached_property
    def tokenize_with_controls(self) -> Callable[[str], tuple[int, ...]]:
        """Tokenize a format's own marker, in which the text of a control token is that token."""
        return cache(lambda text: tuple(self._encode_parsing(self._controls_in([text]), text)))

    @cached_property
    def showing(self) -> Callable[[tuple[str, ...]], "Vocabulary"]:
        """The vocabulary in which the control tokens in the given texts are text, for a grammar to write."""
        return cache(self._showing)

    @cached_property
    def display_bytes(self) -> list[bytes]:
        """Each token's bytes for display. Unlike `token_bytes`, it includes the control tokens' text."""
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

    def token_for(self, piece: bytes) -> int | None:
        return self._token_by_bytes.get(piece)

    def has_longer(self, prefix: bytes) -> bool:
        """Whether `prefix` is a proper prefix of some token."""
        pieces, _ = self._sorted
        index = bisect_left(pieces, prefix + b"\0")
        return index < len(pieces) and pieces[index].startswith(prefix)

    def prefixes(self, data: bytes, start: int = 0) -> Iterator[int]:
        """The tokens that `data[start:]` begins with, longest first."""
        for end in range(min(len(data), start + self._longest), start, -1):
            if (token := self._token_by_bytes.get(data[start:end])) is not None:
                yield token

    def tokenize_greedily(self, data: bytes) -> tuple[int, ...] | None:
        """Tokenize bytes by longest match. None if some byte has no token."""
        tokens, start = [], 0
        while start < len(data):
            if (token := next(self.prefixes(data, start), None)) is None:
                return None
            tokens.append(token)
            start += len(self.token_bytes[token])
        return tuple(tokens)

    def join(self, tokens: Sequence[int]) -> bytes:
        return b"".join([self.token_bytes[token] for token in tokens])

    def tokenize_bytewise(self, data: bytes) -> Sequence[int] | None:
        """Tokenize with one token for each byte if possible.

        It is fast, but only fit for feeding a matcher.
        """
        tokens = [self.byte_tokens[byte] for byte in data]
        return tokens if -1 not in tokens else self.tokenize_greedily(data)

    @cached_property
    def tokenize(self) -> Callable[[bytes], tuple[int, ...] | None]:
        """Tokenize bytes as the tokenizer does, or greedily if its tokens would not decode to those bytes."""
        return lru_cache(1024)(self._tokenize)

    @cached_property
    def starting_with(self) -> Callable[[bytes], Mask]:
        """The mask of tokens that start with the given bytes."""
        return lru_cache(256)(self._starting_with)

    @cached_property
    def by_text_before(self) -> Callable[[bytes], dict[bytes, list[int]]]:
        """The tokens that hold the given byte, by the text that comes before it in them."""
        return cache(self._by_text_before)

    @cached_property
    def byte_tokens(self) -> list[int]:
        """The token for each single byte, or -1."""
        return [self._token_by_bytes.get(bytes([byte]), -1) for byte in range(256)]

    @cached_property
    def text_bytes(self) -> list[bytes]:
        """`token_bytes`, with the end tokens empty."""
        return [b"" if token in self.end_tokens else piece for token, piece in enumerate(self.token_bytes)]

    @cached_property
    def end_mask(self) -> Mask:
        return mask_of(self.end_tokens, self.size)

    @cached_property
    def lone_spaces(self) -> Mask:
        """The mask of single-space tokens.

        It is empty unless the vocabulary can also join a space to the start of every JSON value but a number.
        """
        is_avoidable = all(self.has(b" %c" % start) for start in b'"[{tfn')
        spaces = [token for token, piece in enumerate(self.text_bytes) if piece == b" "]
        return mask_of(spaces if is_avoidable else [], self.size)

    @cached_property
    def whitespace_mask(self) -> Mask:
        return mask_of([token for token, piece in enumerate(self.text_bytes) if piece.isspace()], self.size)

    def _controls_in(self, texts: Sequence[str]) -> list[str]:
        names = (name for name in self.control_tokens if any(name in text for text in texts))
        return sorted(names, key=len, reverse=True)

    def _encode_parsing(self, controls: list[str], text: str) -> list[int]:
        parts = re.split(f"({'|'.join(map(re.escape, controls))})", text) if controls else [text]
        tokens: list[int] = []
        for index, part in enumerate(parts):
            tokens += [self.control_tokens[part]] if index % 2 else self.encode(part)
        return tokens

    def _showing(self, texts: tuple[str, ...]) -> "Vocabulary":
        if not (names := self._controls_in(texts)):
            return self
        shown = copy.copy(self)  # It has none of the cached tables.
        shown._shown, shown.token_bytes = names, list(self.token_bytes)
        for name in names:
            shown.token_bytes[self.control_tokens[name]] = name.encode()
        return shown

    def _tokenize(self, data: bytes) -> tuple[int, ...] | None:
        tokens = self._encode_parsing(self._shown, data.decode(errors="ignore"))
        pieces = [self.text_bytes[token] if token < self.size else b"" for token in tokens]
        return tuple(tokens) if all(pieces) and b"".join(pieces) == data else self.tokenize_greedily(data)

    def _by_text_before(self, byte: bytes) -> dict[bytes, list[int]]:
        tokens: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.text_bytes):
            for found in re.finditer(re.escape(byte), piece) if byte in piece else ():
                tokens.setdefault(piece[: found.start()], []).append(token)
        return tokens

    def _starting_with(self, prefix: bytes) -> Mask:
        pieces, tokens = self._sorted
        first, last = bisect_left(pieces, prefix), bisect_left(pieces, prefix + b"\xff" * self._longest)
        return mask_of(tokens[first:last], self.size)

    @cached_property
    def _sorted(self) -> tuple[list[bytes], list[int]]:
        tokens = sorted(range(self.size), key=self.token_bytes.__getitem__)
        return [self.token_bytes[token] for token in tokens], tokens

    @cached_property
    def _token_by_bytes(self) -> dict[bytes, int]:
        # SentencePiece lists its byte fallbacks first, so the ordinary token for a byte wins.
        return {piece: token for token, piece in enumerate(self.text_bytes) if piece}

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.token_bytes))
