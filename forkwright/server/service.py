"""A server's configuration: its backend, model, programs and limits."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from forkwright.protocol.backend import Backend

if TYPE_CHECKING:
    from prometheus_client.registry import Collector
    from starlette.requests import Request

    from forkwright.grammar.vocabulary import Vocabulary
    from forkwright.programs.interface import ProgramInterface


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_bytes: int = 8 * 2**20
    max_nesting: int = 128
    """How deeply a body's arrays and objects may be nested."""
    max_fan_out: int = 128
    """How many choices or branches one request may ask for."""
    max_queue: int = 1024
    """How many model calls may be running or waiting before new work is refused."""
    max_stored_bytes: int = 256 * 2**20
    """The memory for responses that `previous_response_id` may name."""
    stall_seconds: float = 120
    """How long the engine may have work and finish no step before it counts as unhealthy."""
    drain_seconds: float = 30
    """How long running work may go on once the server is told to stop."""

    @property
    def max_json_nodes(self) -> int:
        """How many arrays, objects and keys a body may have. Each costs far more to parse than its bytes."""
        return max(400_000, self.max_body_bytes // 32)


@dataclass(frozen=True, kw_only=True)
class Service:
    backend: Backend
    model: str
    vocabulary: "Vocabulary"
    max_context: int
    embedding_model: str = ""
    adapters: Sequence[str] = ()
    """Names of LoRA adapters. On the OpenAI routes, a request selects one with `model`."""
    fingerprint: Mapping[str, Any] = field(default_factory=dict)
    """A digest of the model's files, and the flags that can change a result. A resumed batch compares it."""
    limits: Limits = Limits()
    programs: Mapping[str, "ProgramInterface[Any]"] = field(default_factory=dict)
    api_key: str | None = None
    allowed_origins: Sequence[str] = ()
    """Origins whose web pages may use the server, as browsers write them, or `*` for all."""
    has_playground: bool = True
    otlp_endpoint: str | None = None
    collectors: Sequence["Collector"] = ()
    """Prometheus collectors for metrics that are specific to the backend."""
    created: int = field(default_factory=lambda: int(time.time()))


def service_of(request: "Request") -> Service:
    service: Service = request.app.state.service
    return service
