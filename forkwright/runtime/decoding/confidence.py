"""The confidence of each field of a constrained value, from the model's probabilities before the mask.

A token's probability alone would count a model's taste in whitespace and tokenization as doubt. So the other
probable tokens that spell the same value are added to it.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec

from forkwright.grammar.reader import CLOSERS, ValueRead
from forkwright.protocol.events import Alternatives, FieldDetails

ALTERNATIVES = 5
"""How many of the most probable tokens are looked at."""

_COMPARED_BYTES = 64


class Score(msgspec.Struct, gc=False):
    token: int
    logprob: float
    top: Alternatives
    is_top_forbidden: bool = False


class _Verdict(NamedTuple):
    probability: float
    overruled: bool


_Verdicts = dict[int, _Verdict]
"""By the token's index."""


class Judge:
    """`pieces` are the texts of the output's tokens, and `token_bytes` those of the vocabulary."""

    def __init__(
        self, pieces: Sequence[bytes], scores: Sequence[Score], token_bytes: Sequence[bytes]
    ) -> None:
        self._text = b"".join(pieces)
        self._starts = [0, *accumulate(map(len, pieces))]
        self._scores = scores
        self._token_bytes = token_bytes

    def fields(self, values: Sequence[ValueRead]) -> dict[str, FieldDetails]:
        """`values` are in the order in which they ended. Without a root, the whole text is one value."""
        if not values or values[-1].pointer:
            values = [ValueRead("", 0, len(self._text))]
        fields: dict[str, FieldDetails] = {}
        unclaimed: list[tuple[ValueRead, _Verdicts]] = []
        for value in values:
            members = []
            while unclaimed and unclaimed[-1][0].start > value.start:
                members.append(unclaimed.pop())
            own = (
                self._container(value, [one for one, _ in members])
                if value.is_container
                else [self._leaf(value)]
            )
            verdicts = _worst([*own, *(each for _, each in members)])
            unclaimed.append((value, verdicts))
            confidence = math.prod(each.probability for each in verdicts.values())
            fields[value.pointer] = FieldDetails(
                confidence, any(each.overruled for each in verdicts.values())
            )
        return fields

    def _leaf(self, value: ValueRead) -> _Verdicts:
        """The token before a value decides its type, and the token after a number that it has ended."""
        is_string = self._text[max(value.start, 0) :].startswith(b'"')
        start = value.start - 1 if value.pointer else value.start + is_string
        return self._judge(start, value.end, is_open=not is_string) | self._more_digits(value.end)

    def _more_digits(self, end: int) -> _Verdicts:
        """A model that writes `1,250` ends the number at the comma, and then finds its digits forbidden."""
        index = bisect_left(self._starts, end + 1)
        if index >= len(self._scores) or not re.fullmatch(rb"\d,", self._text[end - 1 : self._starts[index]]):
            return {}
        token, logprob = next(iter(self._scores[index].top), (None, 0.0))
        is_cut = token is not None and self._token_bytes[token][:1].isdigit()
        return {index: _Verdict(1 - math.exp(logprob), overruled=True)} if is_cut else {}

    def _container(self, value: ValueRead, members: list[ValueRead]) -> list[_Verdicts]:
        """Keys are not judged: a model that was never shown the schema cannot know them."""
        opening = self._judge(value.start, value.start + 1) if value.pointer else {}
        if self._text[value.end - 1 : value.end] == b"]":
            ends = {value.end - 1, *(member.end for member in members)}
            return [opening, *(self._judge(end, end + 1) for end in ends)]
        closing = self._judge(value.end - 1, value.end)
        return [opening, {at: each for at, each in closing.items() if not self._scores[at].is_top_forbidden}]

    def _judge(self, start: int, end: int, is_open: bool = False) -> _Verdicts:
        first = max(bisect_right(self._starts, start) - 1, 0)
        last = min(bisect_left(self._starts, end + is_open), len(self._scores))
        spelled = (at for at in range(first, last) if self._starts[at] < self._starts[at + 1])
        return {at: self._verdict(at, end, is_open) for at in spelled}

    def _verdict(self, index: int, end: int, is_open: bool) -> _Verdict:
        score, start = self._scores[index], self._starts[index]
        rest = _squeezed(self._text[start : min(end, start + _COMPARED_BYTES)])
        agreeing, blank, overruled = math.exp(score.logprob), 0.0, False
        for rank, (token, logprob) in enumerate(score.top):
            if token == score.token:
                continue
            piece = self._token_bytes[token]
            if piece.isspace() and rest:
                blank += math.exp(logprob)
            elif _agrees(_squeezed(piece), rest, is_open):
                agreeing += math.exp(logprob)
            elif rank == 0:
                overruled = score.is_top_forbidden
        return _Verdict(agreeing / max(1 - blank, agreeing, 1e-9), overruled)


def _squeezed(text: bytes) -> bytes:
    return b"".join(text.split())


def _agrees(piece: bytes, rest: bytes, is_open: bool) -> bool:
    """Whether a token spells the same as the rest of a value. A number is open: it could go on."""
    if piece.startswith(rest):
        return not is_open or piece[len(rest) :][:1] in CLOSERS
    return bool(piece) and rest.startswith(piece)


def _worst(parts: list[_Verdicts]) -> _Verdicts:
    """A token that ends one value and starts another counts once."""
    merged: _Verdicts = {}
    for part in parts:
        for index, verdict in part.items():
            probability, overruled = merged.get(index, verdict)
            merged[index] = _Verdict(min(probability, verdict.probability), overruled or verdict.overruled)
    return merged
