"""Prometheus metrics: the engine's statistics, and the latency and token counts of model calls."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from forkwright.protocol.backend import Backend
from forkwright.protocol.events import Delta, Details, Done, Ended, Event, Failed, Usage
from forkwright.server.telemetry.middleware import RequestSummary
from forkwright.server.telemetry.observers import ModelCall

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKENS = {
    "prompt_tokens": "Tokens in the contexts of model calls.",
    "cached_tokens": "Prompt tokens that hit the prefix cache.",
    "generated_tokens": "Output tokens, sampled or forced.",
    "forced_tokens": "Output tokens forced by a grammar.",
    "computed_tokens": "Tokens that the model computed, including rejected draft tokens.",
}


class Metrics:
    def __init__(self, backend: Backend, collectors: Sequence[Collector]) -> None:
        self.route = Route("/metrics", self._respond)
        self._registry = CollectorRegistry()
        for collector in (_EngineCollector(backend), *collectors):
            self._registry.register(collector)
        ProcessCollector(registry=self._registry)
        self.tokens = {name: self._counter(name, text) for name, text in _TOKENS.items()}
        self.calls = self._counter("calls", "Model calls, by how they ended.", "outcome")
        self._responses = self._counter("http_responses", "HTTP responses.", "route", "status")
        self.first_token = self._histogram("time_to_first_token", "From a model call to its first token.")
        self.between_tokens = self._histogram(
            "time_between_tokens", "Between a call's outputs; their mean, if it is not streamed."
        )
        self.latency = self._histogram("call_latency", "From a model call to its end.")

    @contextmanager
    def observe_request(self, request: RequestSummary) -> Iterator[None]:
        try:
            yield
        finally:
            self._responses.labels(request.route, request.status).inc()

    def observe_session(self) -> "_SessionMetrics":
        return _SessionMetrics(self)

    async def _respond(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"forkwright_{name}", text, labels, registry=self._registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"forkwright_{name}_seconds", text, buckets=_SECONDS, registry=self._registry)


class _SessionMetrics:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._sent_at: dict[int, float] = {}
        self._output_at: dict[int, float] = {}
        self._counted = dict.fromkeys(_TOKENS, 0)

    def on_call(self, call: ModelCall) -> None:
        self._sent_at[call.id] = time.perf_counter()

    def on_event(self, event: Event) -> None:
        match event:
            case Delta(id=call) if call in self._sent_at:
                self._time_output(call)
            case Done(id=call, outcome=Details() as details):
                self._time_unstreamed(call, event.writing_seconds, details.usage.generated_tokens)
                self._end(call, details.finish_reason)
                self._count(details.usage)
            case Failed(id=call):
                self._end(call, "error")
            case Ended(usage=usage):
                for call in list(self._sent_at):
                    self._end(call, "cancelled")
                # Usage that is not counted yet belongs to calls that never finished.
                self._count(Usage(**{name: getattr(usage, name) - self._counted[name] for name in _TOKENS}))

    def _time_output(self, call: int) -> None:
        now = time.perf_counter()
        if call in self._output_at:
            self._metrics.between_tokens.observe(now - self._output_at[call])
        else:
            self._metrics.first_token.observe(now - self._sent_at[call])
        self._output_at[call] = now

    def _time_unstreamed(self, call: int, writing_seconds: float, tokens: int) -> None:
        if call in self._sent_at and call not in self._output_at:
            self._metrics.first_token.observe(
                max(time.perf_counter() - self._sent_at[call] - writing_seconds, 0)
            )
            if tokens > 1:
                self._metrics.between_tokens.observe(writing_seconds / (tokens - 1))

    def _end(self, call: int, outcome: str) -> None:
        self._output_at.pop(call, None)
        if (sent_at := self._sent_at.pop(call, None)) is not None:
            self._metrics.calls.labels(outcome).inc()
            if outcome not in ("error", "cancelled"):
                self._metrics.latency.observe(time.perf_counter() - sent_at)

    def _count(self, usage: Usage) -> None:
        for name, counter in self._metrics.tokens.items():
            if (tokens := getattr(usage, name)) > 0:
                self._counted[name] += tokens
                counter.inc(tokens)


class _EngineCollector(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def collect(self) -> Iterator[Metric]:
        stats = self._backend.stats()
        for name, text, value in (
            ("running", "Sequences that the engine is working on.", stats.running),
            ("waiting", "Sequences that wait to be scheduled.", stats.waiting),
            ("kv_pages", "Pages in the KV pool.", stats.pages_total),
            ("kv_pages_in_use", "Pages held by live requests.", stats.pages_in_use),
            ("kv_pages_cached", "Evictable pages in the prefix cache.", stats.pages_cached),
            (
                "kv_usage_ratio",
                "The share of the pool that is in use.",
                stats.pages_in_use / stats.pages_total,
            ),
        ):
            yield GaugeMetricFamily(f"forkwright_{name}", text, value)
        yield CounterMetricFamily(
            "forkwright_preemptions", "Sequences preempted to free KV pages.", stats.preemptions
        )
        yield CounterMetricFamily("forkwright_steps", "Forward passes.", stats.steps)
