"""What is measured of each model call, and the figures that follow."""

import time
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Timing:
    asked: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    """When each piece of the output came."""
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
    """Over the whole run."""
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
        answered = [timing for timing in timings if timing.arrivals]
        waits = [(timing.asked, timing.arrivals[0]) for timing in answered]
        streams = [(timing.arrivals[0], timing.arrivals[-1]) for timing in answered]
        gaps = [gap for timing in answered for gap in pairwise(timing.arrivals)]
        output_tokens = sum(timing.output_tokens for timing in answered)
        return cls(
            workload,
            target,
            seconds,
            output_tokens / seconds,
            _rate(sum(timing.prompt_tokens for timing in answered), waits),
            _rate(output_tokens - len(answered), streams),
            *_percentiles(waits),
            *_percentiles(gaps),
        )


def _rate(tokens: int, spans: list[tuple[float, float]]) -> float:
    covered, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return tokens / covered if covered else 0.0


def _percentiles(spans: list[tuple[float, float]]) -> tuple[float, float]:
    lengths = sorted(1000 * (end - start) for start, end in spans) or [0.0]
    return lengths[len(lengths) // 2], lengths[len(lengths) * 99 // 100]
