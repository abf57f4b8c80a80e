"""Log-probabilities, in the formats of OpenAI's chat and completions routes."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from forkwright.protocol.events import Alternatives, Delta, Details

if TYPE_CHECKING:
    from forkwright.grammar.vocabulary import Vocabulary

FLOOR = -9999.0
"""The lowest log-probability reported. JSON has no infinity, and OpenAI sends this in its place."""


class ScoredToken(NamedTuple):
    token: int
    logprob: float | None
    top: Alternatives


class _ChatAlternative(msgspec.Struct, gc=False):
    """A struct that the garbage collector ignores, since a response can hold millions."""

    token: str
    logprob: float | None
    bytes: tuple[int, ...]


class _ChatToken(_ChatAlternative, gc=False):
    top_logprobs: list[_ChatAlternative]


def chat_logprobs(display_bytes: Sequence[bytes], output: Details | Delta) -> dict[str, Any]:
    def fields(token: int, logprob: float | None) -> tuple[str, float | None, tuple[int, ...]]:
        piece = display_bytes[token]
        return piece.decode(errors="backslashreplace"), _clamp(logprob), tuple(piece)

    content = [
        _ChatToken(*fields(token, logprob), [_ChatAlternative(*fields(*pair)) for pair in top])
        for token, logprob, top in _scored(output.token_ids, output.logprobs, output.top_logprobs)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Encodes one choice's `logprobs` for `/v1/completions`. Offsets count characters, across chunks.

    The choices of a prompt can start from shallow copies of one that has read it.
    """

    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._vocabulary = vocabulary
        self._offset = 0
        self._partial_character = b""
        self._prompt: dict[str, list[Any]] = {}

    def read_prompt(self, details: Details, echo: str) -> None:
        """Puts the prompt's log-probabilities before those that `encode` returns."""
        ids = details.prompt_token_ids
        # Tokens that the tokenizer prepends, such as BOS, are not in the echo, and get offset 0.
        self._offset = len(echo) - len(self._vocabulary.display_text(ids))
        scores = _scored(ids, details.prompt_logprobs, details.prompt_top_logprobs)
        # A control token appears by name in a prompt, but adds nothing to generated text.
        self._prompt = self._columns(list(scores), self._vocabulary.display_bytes)

    def encode(self, output: Details | Delta) -> dict[str, list[Any]]:
        scores = _scored(output.token_ids, output.logprobs, output.top_logprobs)
        columns = self._columns(list(scores), self._vocabulary.token_bytes)
        return {name: self._prompt.get(name, []) + column for name, column in columns.items()}

    def _columns(self, scores: list[ScoredToken], pieces: Sequence[bytes]) -> dict[str, list[Any]]:
        return {
            "tokens": [self._token_text(score.token) for score in scores],
            "token_logprobs": [_clamp(score.logprob) for score in scores],
            "top_logprobs": [self._alternatives(score) for score in scores],
            "text_offset": [self._advance(pieces[score.token]) for score in scores],
        }

    def _alternatives(self, score: ScoredToken) -> dict[str, float | None] | None:
        if score.logprob is None:
            return None
        pairs = (*score.top, (score.token, score.logprob))
        return {self._token_text(token): _clamp(logprob) for token, logprob in pairs}

    def _token_text(self, token: int) -> str:
        display = self._vocabulary.display_bytes[token]
        try:
            return display.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in display)

    def _advance(self, piece: bytes) -> int:
        start, data = self._offset, self._partial_character + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._offset, self._partial_character = start + len(text), data[used:]
        return max(start, 0)


def _scored(
    ids: list[int], logprobs: Sequence[float | None], tops: list[Alternatives]
) -> Iterator[ScoredToken]:
    return (
        ScoredToken(token, logprob, top or []) for token, logprob, top in zip_longest(ids, logprobs, tops)
    )


def _clamp(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > FLOOR else FLOOR
