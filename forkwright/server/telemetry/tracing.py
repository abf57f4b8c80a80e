"""OpenTelemetry: a span for each request, and under it one for each model call. Spans hold no user text."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, propagate
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from starlette.datastructures import Headers

from forkwright.protocol.events import Details, Done, Ended, Event, Failed
from forkwright.server.telemetry.middleware import RequestSummary
from forkwright.server.telemetry.observers import ModelCall

_UNTRACED = ("/health", "/metrics")


class Tracing:
    def __init__(self, endpoint: str, model: str) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "forkwright"}))
        # The provider flushes its remaining spans when the interpreter exits.
        provider = TracerProvider(resource=resource)
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = provider.get_tracer("forkwright")
        self._model = model

    @contextmanager
    def observe_request(self, request: RequestSummary) -> Iterator[None]:
        if request.scope["path"] in _UNTRACED:
            yield
            return
        method, parent = request.scope["method"], propagate.extract(Headers(scope=request.scope))
        with self._tracer.start_as_current_span(method, parent, SpanKind.SERVER) as span:
            try:
                yield
            finally:
                span.update_name(f"{method} {request.route}".strip())
                span.set_attribute("http.request.method", method)
                span.set_attribute("http.route", request.route)
                span.set_attribute("http.response.status_code", request.status)
                if request.status >= 500:
                    span.set_status(StatusCode.ERROR)

    def observe_session(self) -> "_CallSpans":
        return _CallSpans(self._tracer, self._model)


class _CallSpans:
    def __init__(self, tracer: Tracer, model: str) -> None:
        self._tracer = tracer
        self._model = model
        self._parent = context.get_current()
        self._spans: dict[int, Span] = {}

    def on_call(self, call: ModelCall) -> None:
        span = self._spans[call.id] = self._tracer.start_span(type(call).__name__.lower(), self._parent)
        span.set_attributes({"gen_ai.request.model": self._model, "forkwright.state": call.state})

    def on_event(self, event: Event) -> None:
        if isinstance(event, Ended):
            while self._spans:
                _, cancelled = self._spans.popitem()
                cancelled.set_attribute("gen_ai.response.finish_reasons", ["cancelled"])
                cancelled.end()
        elif isinstance(event, Done | Failed) and (span := self._spans.pop(event.id, None)):
            _record_outcome(span, event)
            span.end()


def _record_outcome(span: Span, event: Done | Failed) -> None:
    if isinstance(event, Failed):
        span.set_attribute("error.type", event.failure.kind)
        span.set_status(StatusCode.ERROR)
    elif isinstance(details := event.outcome, Details):
        span.set_attribute("gen_ai.response.finish_reasons", [details.finish_reason])
        span.set_attribute("gen_ai.usage.input_tokens", details.usage.prompt_tokens)
        span.set_attribute("gen_ai.usage.cache_read.input_tokens", details.usage.cached_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", details.usage.generated_tokens)
