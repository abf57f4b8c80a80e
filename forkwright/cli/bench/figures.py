"""The timing of each model call, and the throughput and latency computed from those timings."""

import time
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Timing:
    sent_at: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    """When each chunk of the output arrived."""
    prompt_tokens: int = 0
    output_tokens: int = 0

    def mark(self) -> None:
        self.arrivals.append(time.perf_counter())


@dataclass(frozen=True)
class Figures:
    workload: str
    target: str
    seconds: float
    output_tokens_per_second: float
    """Output tokens over the wall time of the whole run."""
    prefill_tokens_per_second: float
    """All prompt tokens, cached or not, over the time in which any call awaited its first token."""
    decode_tokens_per_second: float
    """Tokens after each call's first, over the time in which any call was receiving them."""
    first_token_p50_ms: float
    first_token_p99_ms: float
    between_tokens_p50_ms: float
    between_tokens_p99_ms: float

    @classmethod
    def of(cls, workload: str, target: str, seconds: float, timings: list[Timing]) -> "Figures":
        with_output = [timing for timing in timings if timing.arrivals]
        waits = [(timing.sent_at, timing.arrivals[0]) for timing in with_output]
        streams = [(timing.arrivals[0], timing.arrivals[-1]) for timing in with_output]
        gaps = [gap for timing in with_output for gap in pairwise(timing.arrivals)]
        output_tokens = sum(timing.output_tokens for timing in with_output)
        return cls(
            workload,
            target,
            seconds,
            output_tokens / seconds,
            _rate(sum(timing.prompt_tokens for timing in with_output), waits),
            _rate(output_tokens - len(with_output), streams),
            *_percentiles(waits),
            *_percentiles(gaps),
        )


def _rate(tokens: int, intervals: list[tuple[float, float]]) -> float:
    """Tokens a second, over the union of the intervals."""
    covered, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return tokens / covered if covered else 0.0


def _percentiles(intervals: list[tuple[float, float]]) -> tuple[float, float]:
    lengths = sorted(1000 * (end - start) for start, end in intervals) or [0.0]
    return lengths[len(lengths) // 2], lengths[len(lengths) * 99 // 100]
