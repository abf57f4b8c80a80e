"""Log-probabilities, in the formats of OpenAI's chat and completions routes."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from forkwright.protocol.events import Alternatives, Delta, Details
from forkwright.server.service import Service

FLOOR = -9999.0
"""The lowest log-probability reported. JSON has no infinity, and OpenAI sends this in its place."""


class ScoredToken(NamedTuple):
    token: int
    logprob: float | None
    top: Alternatives


def chat_logprobs(display_bytes: Sequence[bytes], output: Details | Delta) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        text = display_bytes[token].decode(errors="backslashreplace")
        return {"token": text, "logprob": _clamp(logprob), "bytes": list(display_bytes[token])}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*alternative) for alternative in top]}
        for token, logprob, top in _scored(output.token_ids, output.logprobs, output.top_logprobs)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Encodes one choice's `logprobs` for `/v1/completions`. Offsets count characters, across chunks."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def encode(self, output: Details | Delta, echo: str = "") -> dict[str, Any]:
        prompt: list[ScoredToken] = []
        generated = list(_scored(output.token_ids, output.logprobs, output.top_logprobs))
        if isinstance(output, Details):
            prompt += _scored(output.prompt_token_ids, output.prompt_logprobs, output.prompt_top_logprobs)
            # Tokens that the tokenizer prepends, such as BOS, are not in the echo, and get offset 0.
            self._offset = len(echo) - len(self._service.vocabulary.display_text(output.prompt_token_ids))
        # A control token appears by name in a prompt, but adds nothing to generated text.
        pieces = [self._service.vocabulary.display_bytes[score.token] for score in prompt]
        pieces += [self._service.vocabulary.token_bytes[score.token] for score in generated]
        scores = prompt + generated
        return {
            "tokens": [self._token_text(score.token) for score in scores],
            "token_logprobs": [_clamp(score.logprob) for score in scores],
            "top_logprobs": [self._alternatives(score) for score in scores],
            "text_offset": [self._advance(piece) for piece in pieces],
        }

    def _alternatives(self, score: ScoredToken) -> dict[str, float | None] | None:
        if score.logprob is None:
            return None
        pairs = (*score.top, (score.token, score.logprob))
        return {self._token_text(token): _clamp(logprob) for token, logprob in pairs}

    def _token_text(self, token: int) -> str:
        display = self._service.vocabulary.display_bytes[token]
        try:
            return display.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in display)

    def _advance(self, piece: bytes) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(piece))
        return max(start, 0)


def _scored(
    ids: list[int], logprobs: Sequence[float | None], tops: list[Alternatives]
) -> Iterator[ScoredToken]:
    return (
        ScoredToken(token, logprob, top or []) for token, logprob, top in zip_longest(ids, logprobs, tops)
    )


def _clamp(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > FLOOR else FLOOR
