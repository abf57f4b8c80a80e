"""One model step as plain numbers: the scheduler's plan, and the runner's output."""

from collections.abc import Mapping, Sequence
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
    """The batch of one step. Its rows are the chunks' tokens, concatenated.

    Chunks that list the same page share it, which is all that shared-prefix attention needs to know. No chunk
    reads a slot that another chunk of the step writes.
    """

    chunks: list[Chunk]
    logit_rows: list[int]
    """The rows that need logits, ascending. There may be none, or every row."""
    page_copies: list[tuple[int, int]]
    """Source and destination, copied before any row is computed. No page is both."""
    page_moves: Sequence[tuple[int, int]] = ()
    """Copies to and from host memory, whose pages are numbered from the runner's `page_count` up.

    They come before `page_copies`, and run in order, because a later one may reuse an earlier one's pages.
    """


class LogitBias(msgspec.Struct, frozen=True, eq=False):
    """Values to add to the logits of distinct tokens. As arrays, even many are cheap in each step."""

    tokens: NDArray[np.int64]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> "LogitBias":
        return cls(np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float64))

    def __len__(self) -> int:
        return len(self.tokens)

    def updated(self, biases: Mapping[int, float]) -> "LogitBias":
        if not biases:
            return self
        new = self.of(biases)
        if not self:
            return new
        kept = ~np.isin(self.tokens, new.tokens)
        return LogitBias(np.append(self.tokens[kept], new.tokens), np.append(self.values[kept], new.values))


class TokenSamplingParams(msgspec.Struct):
    """Applied in this order: repetition penalty, bias, mask, temperature, top-k, top-p, min-p."""

    key: int
    """64 random bits. The token depends only on these and the logits, not on the rest of the batch."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    repeated: Sequence[int] = ()
    """The distinct tokens that the repetition penalty applies to."""
    bias: LogitBias = LogitBias.of({})
    mask: Mask | None = None


class LogitsRequest(msgspec.Struct):
    """What to compute from one row of logits. Log-probabilities are raw: before penalties and masks."""

    sampling: TokenSamplingParams | None = None
    logprob: bool = False
    """Whether to return the sampled token's log-probability."""
    targets: Sequence[int] = ()
    """Tokens whose log-probabilities to return."""
    top: int = 0
    """How many of the most probable tokens to return."""


class SamplerOutput(msgspec.Struct):
    token: int = -1
    """The sampled token; -1 if sampling was not requested, or if the logits were NaN."""
    logprob: float = 0.0
    targets: Sequence[float] = ()
    top: Sequence[tuple[int, float]] = ()


class Runner(Protocol):
    """A model with its KV cache. It keeps no per-sequence state."""

    page_count: int

    def forward(self, plan: StepPlan) -> None:
        """Launch the step. It may return before the device is done, so that masks are built meanwhile."""

    def sample(self, requests: Sequence[LogitsRequest]) -> list[SamplerOutput]:
        """Finish the step, given one request for each of its logit rows."""

    def close(self) -> None:
        """Release threads and memory."""
