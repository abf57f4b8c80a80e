"""Builds the `Traced` event of each of a branch's calls: where its tokens came from, and its timings."""

import time
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.events import Span, Traced
from forkwright.radix import common_length
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.images.layout import PlacedImage

CACHED_TOKENS_SHOWN = 48
"""A cached span keeps only its end. Otherwise a wide fork's trace would repeat the prefix in every branch."""

Origins = Iterable[tuple[Any, int]]
"""Pairs of a `Span.origin` and a token."""


class Tracer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._shown: list[int] = []
        self._began = 0.0
        self._first: Sequence | None = None

    @property
    def writing_seconds(self) -> float:
        """The decode time of the latest call, counted from its first logits."""
        first_logits_at = self._first and self._first.first_logits_at
        return time.perf_counter() - first_logits_at if first_logits_at else 0.0

    def begin(self) -> None:
        self._began, self._first = time.perf_counter(), None

    def watch(self, sequence: Sequence) -> None:
        """Keep the call's first sequence, which is the one that prefills its prompt."""
        self._first = self._first or sequence

    def end(self, request: int, prompt: list[int], images: Iterable[PlacedImage], output: Origins) -> Traced:
        first, now, output = self._first, time.perf_counter(), list(output)
        cached = len(prompt) if not first or first.cached_tokens is None else first.cached_tokens
        # What the branch's earlier calls have shown is shown again only if it had to be computed again.
        shown = min(common_length(self._shown, prompt), cached)
        new = [image for image in images if image.positions[-1] >= shown]
        spans = [
            self._prompt_span("cached", prompt, range(shown, min(cached, len(prompt))), new),
            self._prompt_span("computed", prompt, range(cached, len(prompt)), new),
        ]
        spans += [
            self._span(origin, [token for _, token in run]) for origin, run in groupby(output, itemgetter(0))
        ]
        self._shown = prompt + [token for _, token in output]
        started, writing = (first and first.first_step_at) or now, self.writing_seconds
        seconds = (started - self._began, max(now - started - writing, 0.0), writing)
        return Traced(
            request,
            [span for span in spans if span.tokens],
            *seconds,
            [image.layout.thumbnail for image in new],
        )

    def _span(self, origin: Any, tokens: list[int]) -> Span:
        return Span(origin, self._vocabulary.display_text(tokens), len(tokens))

    def _prompt_span(self, origin: Any, prompt: list[int], own: range, images: list[PlacedImage]) -> Span:
        """An image's hundreds of tokens are shown as one word."""
        start = max(own.start, own.stop - CACHED_TOKENS_SHOWN) if origin == "cached" else own.start
        text = "… " * (start > own.start)
        for positions in (image.positions for image in images):
            if start <= positions[-1] and positions[0] < own.stop:
                text += self._vocabulary.display_text(prompt[start : positions[0]]) + "[image]"
                start = positions[-1] + 1
        return Span(origin, text + self._vocabulary.display_text(prompt[start : own.stop]), len(own))
