"""Running a server: the API key, limits, disconnects, metrics and shutdown."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.soak import soak
from tests.polling import eventually
from tests.server.support import CHAT, COMPLETIONS, ENDLESS, HELLO, chunks, metric
from tests.serving import serving

KEY = {"Authorization": "Bearer sesame"}
TRACE = "0af7651916cd43dd8448eb211c80319c"


@pytest.fixture(scope="module")
def strict(model_name):
    limits = ["--max-body-bytes", "10000", "--max-queue", "64", "--kv-cache-tokens", "1024"]
    with (
        serving(model_name, "--api-key", "sesame", "--step-tokens", "32", *limits) as (_, url),
        httpx.Client(base_url=url, headers=KEY, timeout=None) as client,
    ):
        yield client


@pytest.fixture
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            spans.extend(
                span for each in export.resource_spans for scope in each.scope_spans for span in scope.spans
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def is_idle(http):
    return not any(metric(http, name) for name in ("running", "waiting", "kv_pages_in_use"))


def test_every_route_but_health_needs_the_api_key(strict):
    assert strict.base_url.host == "127.0.0.1"
    for authorization in (b"", b"Bearer sesam", b"Basic sesame", "Bearer é".encode()):
        headers = {"Authorization": authorization}
        for path in ("/v1/models", "/v1/programs", "/v1/states", "/metrics", "/tokenize", "/nowhere"):
            assert strict.get(path, headers=headers).json()["error"]["code"] == "invalid_api_key"
        assert strict.get("/health", headers=headers).json() == {"status": "ok"}
    assert strict.get("/v1/models").status_code == 200


def test_a_large_body_gets_413_however_it_is_sent(strict):
    assert strict.post(CHAT, content=iter([b" " * 6000] * 2)).status_code == 413
    # urllib reads nothing until it has sent everything.
    with pytest.raises(HTTPError, match="413") as refusal:
        urlopen(Request(str(strict.base_url.join(CHAT)), b" " * 20_000_000, KEY))
    refusal.value.close()


def test_a_full_queue_gets_429_until_there_is_room(strict):
    with strict.stream("POST", COMPLETIONS, json=ENDLESS | {"n": 64, "stream": True}):
        refusal = strict.post(COMPLETIONS, json=ENDLESS)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert strict.get("/health").status_code == 200
    eventually(lambda: strict.post(COMPLETIONS, json={"prompt": "Hi", "max_tokens": 1}).status_code == 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_and_releases(strict, stream):
    eventually(lambda: is_idle(strict))
    before = {outcome: metric(strict, "calls_total", outcome=outcome) for outcome in ("cancelled", "length")}
    body = json.dumps(ENDLESS | {"n": 2, "stream": stream})
    headers = f"Host: here\r\nAuthorization: Bearer sesame\r\nContent-Length: {len(body)}"
    with socket.create_connection((strict.base_url.host, strict.base_url.port)) as connection:
        connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        eventually(lambda: metric(strict, "running") == 2)
    eventually(
        lambda: is_idle(strict) and metric(strict, "calls_total", outcome="cancelled") > before["cancelled"]
    )
    assert metric(strict, "calls_total", outcome="length") == before["length"]


@pytest.mark.parametrize("stream", [False, True])
def test_metrics_follow_a_request(strict, stream):
    expected = {
        "generated_tokens_total": 3,
        "time_to_first_token_seconds_count": 1,
        "time_between_tokens_seconds_count": 2 if stream else 1,
        "call_latency_seconds_count": 1,
    }
    before = {name: metric(strict, name) for name in expected}
    strict.post(
        COMPLETIONS, json=ENDLESS | {"prompt": [81], "max_tokens": 3, "temperature": 0, "stream": stream}
    )
    assert {name: metric(strict, name) - before[name] for name in expected} == expected
    assert metric(strict, "http_responses_total", route=COMPLETIONS, status="200") > 0


def test_a_small_soak_ends_with_no_fault_and_no_page_held(strict):
    report = asyncio.run(soak(str(strict.base_url), requests=48, at_once=16, seed=0, headers=KEY))
    assert report.faults == []
    assert report.outcomes.keys() == {"answered", "left", "malformed"}


def test_decode_continues_during_a_long_prefill(strict, tokenizer, prose):
    eventually(lambda: is_idle(strict))
    ids = tokenizer.encode(prose(1000, start=7))[:485]
    # As two choices of one response, their tokens arrive in the order in which the engine made them.
    body = ENDLESS | {"prompt": [ids[:3], ids], "max_tokens": 20, "logprobs": 0, "cache_salt": "unread"}
    response = strict.post(COMPLETIONS, json=body | {"stream": True})
    order = [chunk["choices"][0]["index"] for chunk in chunks(response)]
    assert 15 <= order.index(1) < 20  # A token for each of the 16 steps that the long prompt takes.


@pytest.mark.slow
def test_sigterm_drains_requests_then_exports_the_spans(model_name, collector):
    endpoint, spans = collector
    flags = ["--kv-cache-tokens", "9000", "--otlp-endpoint", endpoint, "--drain-seconds", "300"]
    with serving(model_name, *flags) as (process, url), ExitStack() as stack:
        http = stack.enter_context(httpx.Client(base_url=url, timeout=None))
        traced = {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}
        body = ENDLESS | {"max_tokens": 8000, "stream": True}
        long = stack.enter_context(http.stream("POST", COMPLETIONS, json=body))
        short = stack.enter_context(
            http.stream("POST", COMPLETIONS, json=body | {"max_tokens": 30}, headers=traced)
        )
        process.terminate()
        eventually(lambda: http.get("/health").json() == {"status": "draining"})
        assert http.post(CHAT, json={"messages": HELLO}).status_code == 503
        assert list(chunks(short))[-1]["choices"][0]["finish_reason"] == "length"
        process.terminate()
        assert list(chunks(long))[-1]["error"]["code"] == "unavailable"
        assert process.wait() == 0
    call, request = sorted(
        (span for span in spans if span.trace_id.hex() == TRACE), key=lambda span: span.kind
    )
    assert (request.name, call.name, call.parent_span_id) == (
        f"POST {COMPLETIONS}",
        "generate",
        request.span_id,
    )
    assert {each.key: each.value.int_value for each in call.attributes}["gen_ai.usage.output_tokens"] == 30


def test_a_port_in_use_is_reported_before_anything_heavy_is_imported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [
            "-X",
            "importtime",
            "-m",
            "forkwright",
            "serve",
            "none",
            "--port",
            str(taken.getsockname()[1]),
        ]
        outcome = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert "already in use" in outcome.stderr.splitlines()[-1]
    assert not {"torch", "transformers"} & set(outcome.stderr.split())
