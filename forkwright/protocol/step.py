"""One model step as plain numbers: the scheduler's plan, and the runner's output."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 16
"""Position `p` of a sequence lives in slot `p % PAGE_TOKENS` of its page number `p // PAGE_TOKENS`."""

Mask = NDArray[np.int32]
"""Bit `t % 32` of word `t // 32` is set where token `t` is allowed. It spans the logits' full width."""


NO_STATE = -1
"""In place of a page, the recurrent state before the first token. It is all zeros."""

T = TypeVar("T")


class CacheKind(IntEnum):
    """What a layer keeps of earlier tokens. The layers of one kind form a cache group, with its own pool."""

    FULL = 0
    """Keys and values of every position."""
    WINDOW = 1
    """Keys and values of the positions in a sliding window."""
    RECURRENT = 2
    """A state of fixed size. One page holds the whole group's state at one position."""


class Pools(NamedTuple, Generic[T]):
    """One value for each cache group, indexed by `CacheKind`."""

    full: T
    window: T
    recurrent: T


class CacheLayout(NamedTuple):
    """What the scheduler knows of a model's cache. A group that the model lacks has no pages."""

    pages: Pools[int]
    host_pages: Pools[int] = Pools(0, 0, 0)
    """In each pool, they are numbered after `pages`."""
    page_bytes: Pools[int] = Pools(0, 0, 0)
    window: int = 0
    """The widest sliding window."""


class PageMove(NamedTuple):
    kind: CacheKind
    source: int
    destination: int


class StateSave(NamedTuple):
    position: int
    """The state is that after this many of the sequence's tokens."""
    page: int


class ImageRows(msgspec.Struct, array_like=True):
    """The rows of a chunk that belong to one image, and what a vision encoder has made of them."""

    positions: list[int]
    features: bytes
    """Float32, as rows by levels by the hidden size. Level 0 replaces a row's embedding.

    Each further level is added to the row after another layer, as Qwen3-VL's are.
    """

    def level(self, level: int, width: int) -> NDArray[np.float32]:
        return np.frombuffer(self.features, np.float32).reshape(len(self.positions), -1, width)[:, level]


class Chunk(msgspec.Struct, array_like=True, gc=False):
    """Consecutive tokens of one sequence. `pages` covers every position up to the chunk's end."""

    tokens: list[int]
    """For a runner that `feeds_tokens`, `~i` stands for the token of the previous step's `i`th output."""
    start: int
    pages: Sequence[int]
    """The scheduler gives an array of int32, which a runner can copy without looking at each page."""
    adapter: int = 0
    window_pages: Sequence[int] = ()
    """As long as `pages`, if there are sliding windows. Pages that no window reaches are given as 0."""
    state: int = NO_STATE
    """The page that holds the recurrent state at `start`."""
    saves: Sequence[StateSave] = ()
    """The recurrent states to write, by ascending position. One of them may overwrite `state`."""
    images: Sequence[ImageRows] = ()
    rope_positions: Sequence[tuple[int, int, int]] = ()
    """For M-RoPE: each row's time, height and width. Without them, all three are its position."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def last_visible(self) -> list[int]:
        """For each row, the last position that it sees where attention within an image is bidirectional.

        For such a model, no chunk ends inside an image.
        """
        ends = {position: image.positions[-1] for image in self.images for position in image.positions}
        return [ends.get(position, position) for position in range(self.start, self.stop)]

    def rope_rows(self) -> Sequence[tuple[int, int, int]]:
        return self.rope_positions or [(at, at, at) for at in range(self.start, self.stop)]

    def pages_of(self, kind: CacheKind) -> Sequence[int]:
        return self.window_pages if kind == CacheKind.WINDOW else self.pages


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
    window_copies: Sequence[tuple[int, int]] = ()
    """The same, in the window pool."""
    page_moves: Sequence[PageMove] = ()
    """Copies to and from host memory.

    They come before the other copies, and run in order, because a later one may reuse an earlier one's pages.
    """
    order: Sequence[int] = ()
    """For ranks with different pages: the order that a back end which sorts chunks must give them."""


class PackedBias(NamedTuple):
    numbers: NDArray[np.float64]
    """The tokens, and then their values."""
    address: int
    size: int
    lowest: int
    highest: int


class LogitBias(msgspec.Struct, frozen=True, eq=False, dict=True):
    """Values to add to the logits of distinct tokens. As arrays, even many are cheap in each step."""

    tokens: NDArray[np.int64]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> "LogitBias":
        return cls(np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float64))

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def packed(self) -> PackedBias:
        """Most generations have one bias throughout, so this is made once."""
        numbers = np.concatenate([self.tokens, self.values], dtype=np.float64)
        ends = (int(self.tokens.min()), int(self.tokens.max())) if self else (0, 0)
        return PackedBias(numbers, numbers.ctypes.data, len(self), *ends)

    def updated(self, biases: Mapping[int, float]) -> "LogitBias":
        if not biases:
            return self
        new = self.of(biases)
        if not self:
            return new
        kept = ~np.isin(self.tokens, new.tokens)
        return LogitBias(np.append(self.tokens[kept], new.tokens), np.append(self.values[kept], new.values))


class TokenSamplingParams(msgspec.Struct, gc=False):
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


class LogitsRequest(msgspec.Struct, gc=False):
    """What to compute from one row of logits. Log-probabilities are raw: before penalties and masks."""

    sampling: TokenSamplingParams | None = None
    logprob: bool = False
    """Whether to return the sampled token's log-probability."""
    targets: Sequence[int] = ()
    """Tokens whose log-probabilities to return."""
    top: int = 0
    """How many of the most probable tokens to return."""


class SamplerOutput(msgspec.Struct, gc=False):
    token: int = -1
    """The sampled token; -1 if sampling was not requested, or if the logits were NaN."""
    logprob: float = 0.0
    targets: Sequence[float] = ()
    top: Sequence[tuple[int, float]] = ()


class PendingOutputs(Sequence[SamplerOutput]):
    """A step's outputs, before the device has them. The first read waits."""

    def __init__(self, wait: Callable[[], Sequence[SamplerOutput]]) -> None:
        self._wait = wait

    @cached_property
    def _outputs(self) -> Sequence[SamplerOutput]:
        return self._wait()

    def __len__(self) -> int:
        return len(self._outputs)

    def __getitem__(self, index: Any) -> Any:
        return self._outputs[index]

    def __iter__(self) -> Iterator[SamplerOutput]:
        return iter(self._outputs)


class Overlap(NamedTuple):
    """How far an engine may plan ahead of a runner's outputs."""

    depth: int = 1
    """How many steps may be in flight. They take effect in the order of their launch."""
    feeds_tokens: bool = False
    """Whether a step can take tokens from the previous step's outputs, while those are on the device."""


DEVICE_OVERLAP = Overlap(2, feeds_tokens=True)


class Runner(Protocol):
    """A model with its page pools. It keeps nothing else about a sequence."""

    def forward(self, plan: StepPlan) -> None:
        """Launch the step. It may return before the device is done, so that masks are built meanwhile."""

    def sample(self, requests: Sequence[LogitsRequest]) -> Sequence[SamplerOutput]:
        """Finish the step, given one request for each of its logit rows. It may return `PendingOutputs`."""

    def close(self) -> None:
        """Release threads and memory."""


class PagedRunner(Runner, Protocol):
    """A runner that an engine can schedule: it describes its cache, and does a plan's `page_moves`."""

    cache_layout: CacheLayout
    overlap: Overlap
