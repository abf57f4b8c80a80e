"""One step of the model, as plain numbers: what the scheduler asks and what a runner answers."""

from collections.abc import Sequence
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 16
"""Position `p` of a sequence lives in slot `p % PAGE_TOKENS` of its page number `p // PAGE_TOKENS`."""

Mask = NDArray[np.int32]
"""Bit `t % 32` of word `t // 32` is set where token `t` is allowed. It spans the logits' full width."""


class Chunk(msgspec.Struct, array_like=True):
    """Consecutive tokens of one sequence. `pages` covers every position up to the chunk's end."""

    tokens: list[int]
    start: int
    pages: list[int]
    adapter: int = 0


class StepPlan(msgspec.Struct, array_like=True):
    """The chunks' tokens, end to end, are the step's rows.

    Chunks that name the same page share it, which is all that shared-prefix attention needs to know.
    No chunk reads a slot that another chunk of the step writes.
    """

    chunks: list[Chunk]
    logit_rows: list[int]
    """The rows that need logits, ascending. There may be none, or every row."""
    page_copies: list[tuple[int, int]]
    """Source and destination, copied before any row is computed. No page is both."""
    page_moves: Sequence[tuple[int, int]] = ()
    """Copies to and from host memory, whose pages are numbered from the runner's `page_count` up.

    They are made first of all, and one after another: a later one may reuse the pages of an earlier.
    """


class TokenSamplingParams(msgspec.Struct):
    """Applied in this order: repetition penalty, bias, mask, temperature, top-k, top-p, min-p."""

    key: int
    """64 random bits. With the logits they decide the token, whatever else is in the step."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    repeated: Sequence[int] = ()
    """The distinct tokens that the repetition penalty applies to."""
    bias: dict[int, float] = {}
    mask: Mask | None = None


class LogitsRequest(msgspec.Struct):
    """What is wanted from one row of logits. Log-probabilities are the raw ones, before sampling."""

    sampling: TokenSamplingParams | None = None
    logprob: bool = False
    """Whether the drawn token's log-probability is wanted."""
    targets: Sequence[int] = ()
    """Tokens whose log-probabilities are wanted."""
    top: int = 0
    """How many of the most probable tokens are wanted."""


class SamplerOutput(msgspec.Struct):
    token: int = -1
    """The drawn token; -1 if there was no draw, or if the logits were not numbers."""
    logprob: float = 0.0
    targets: Sequence[float] = ()
    top: Sequence[tuple[int, float]] = ()


class Runner(Protocol):
    """A model with its KV pages. It keeps no record of sequences."""

    page_count: int

    def forward(self, plan: StepPlan) -> None:
        """Start the step. A device may still be at work on return, while the caller prepares masks."""

    def sample(self, requests: Sequence[LogitsRequest]) -> list[SamplerOutput]:
        """Finish the step, with one question for each of its logit rows."""

    def close(self) -> None:
        """Give back threads and memory."""
