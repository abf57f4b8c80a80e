"""The HTTP target: runs scripts as streamed requests to any OpenAI-compatible server."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import httpx

from forkwright.cli.bench.figures import Timing
from forkwright.cli.bench.workloads import SAMPLING, BenchRequest, Script
from forkwright.protocol.errors import InputError

Body = dict[str, Any]


class OverHttp:
    def __init__(self, url: str) -> None:
        self.name = url
        key = os.environ.get("FORKWRIGHT_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._root = url.rstrip("/").removesuffix("/v1")
        self._http = httpx.Client(headers=headers, timeout=900, limits=httpx.Limits(max_connections=None))
        with self._request("GET", "/v1/models") as response:
            self._model = json.loads(response.read())["data"][0]["id"]

    def run(self, scripts: list[Script]) -> list[Timing] | None:
        with ThreadPoolExecutor(len(scripts)) as pool:
            return [timing for timings in pool.map(self._time_script, scripts) for timing in timings]

    def close(self) -> None:
        self._http.close()

    def _time_script(self, script: Script) -> list[Timing]:
        timings: list[Timing] = []
        trunk, messages = "", [{"role": "system", "content": script.system}] if script.system else []
        for stage in script.stages:
            with ThreadPoolExecutor(len(stage)) as pool:
                responses = list(
                    pool.map(self._stream, [_body(request, trunk, messages) for request in stage])
                )
            for request, (text, timing) in zip(stage, responses, strict=True):
                trunk += f"\n{text}" if len(stage) > 1 else request.text + text
                messages += [
                    {"role": "user", "content": request.text},
                    {"role": "assistant", "content": text},
                ]
                timings.append(timing)
        return timings

    def _stream(self, body: Body) -> tuple[str, Timing]:
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = body | {"model": self._model, "stream": True, "stream_options": {"include_usage": True}}
        text, timing = "", Timing()
        with self._request("POST", route, body) as response:
            for chunk in _chunks(response):
                for choice in chunk["choices"]:
                    if piece := choice.get("text") or choice.get("delta", {}).get("content"):
                        timing.mark()
                        text += piece
                if usage := chunk.get("usage"):
                    timing.prompt_tokens, timing.output_tokens = (
                        usage["prompt_tokens"],
                        usage["completion_tokens"],
                    )
        return text, timing

    @contextmanager
    def _request(self, method: str, route: str, body: Body | None = None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, self._root + route, json=body) as response:
                if response.is_error:
                    raise InputError(
                        f"{response.url} answered {response.status_code}: {response.read()[:200]!r}"
                    )
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise InputError(f"Cannot reach {self.name}: {error}") from error
        except (LookupError, json.JSONDecodeError) as error:
            raise InputError(
                f"{self._root}{route} does not answer as OpenAI's API does: {error!r}"
            ) from error


def _body(request: BenchRequest, trunk: str, messages: list[dict[str, str]]) -> Body:
    if not request.schema:
        return {"prompt": trunk + request.text, "max_tokens": request.max_tokens, **SAMPLING}
    return {
        "messages": [*messages, {"role": "user", "content": request.text}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": request.schema},
        },
        "max_tokens": request.max_tokens,
        "temperature": 0,
    }


def _chunks(response: httpx.Response) -> Iterator[Body]:
    # Not `iter_lines`, which also splits at separators that JSON strings may hold, such as U+2028.
    pending = b""
    for data in response.iter_bytes():
        *lines, pending = (pending + data).split(b"\n")
        events = (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:"))
        yield from (json.loads(event) for event in events if event != b"[DONE]")
