"""Log-probabilities, in the two layouts that OpenAI has for them."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from forkwright.protocol.events import Alternatives, Delta, Details
from forkwright.server.service import Service

FLOOR = -9999.0
"""JSON has no infinity. This is the number that OpenAI gives in its place."""


class Scored(NamedTuple):
    token: int
    logprob: float | None
    top: Alternatives


def chat_logprobs(spellings: Sequence[bytes], output: Details | Delta) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        text = spellings[token].decode(errors="backslashreplace")
        return {"token": text, "logprob": _finite(logprob), "bytes": list(spellings[token])}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*alternative) for alternative in top]}
        for token, logprob, top in _scored(output.token_ids, output.logprobs, output.top_logprobs)
    ]
    return {"content": content, "refusal": None}


class Columns:
    """The layout of `/v1/completions`, for one choice. Offsets count characters, and go on between pieces."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, output: Details | Delta, echo: str = "") -> dict[str, Any]:
        prompt: list[Scored] = []
        generated = list(_scored(output.token_ids, output.logprobs, output.top_logprobs))
        if isinstance(output, Details):
            prompt += _scored(output.prompt_token_ids, output.prompt_logprobs, output.prompt_top_logprobs)
            # What the tokenizer put before the prompt is not in the echo, and has offset 0.
            self._offset = len(echo) - len(self._service.vocabulary.display_text(output.prompt_token_ids))
        # A control token has its name in a prompt, but adds nothing to generated text.
        pieces = [self._service.vocabulary.display_bytes[score.token] for score in prompt]
        pieces += [self._service.vocabulary.token_bytes[score.token] for score in generated]
        scores = prompt + generated
        return {
            "tokens": [self._name(score.token) for score in scores],
            "token_logprobs": [_finite(score.logprob) for score in scores],
            "top_logprobs": [self._alternatives(score) for score in scores],
            "text_offset": [self._advance(piece) for piece in pieces],
        }

    def _alternatives(self, score: Scored) -> dict[str, float | None] | None:
        if score.logprob is None:
            return None
        pairs = (*score.top, (score.token, score.logprob))
        return {self._name(token): _finite(logprob) for token, logprob in pairs}

    def _name(self, token: int) -> str:
        spelling = self._service.vocabulary.display_bytes[token]
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _advance(self, piece: bytes) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(piece))
        return max(start, 0)


def _scored(ids: list[int], logprobs: Sequence[float | None], tops: list[Alternatives]) -> Iterator[Scored]:
    return (Scored(token, logprob, top or []) for token, logprob, top in zip_longest(ids, logprobs, tops))


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > FLOOR else FLOOR
