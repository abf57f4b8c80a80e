"""The replicas on Ray Serve. Each is an application of its own, so that it can be called by name."""

import asyncio
import logging
import math
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from forkwright.protocol.errors import EngineError, Error, Failure, InputError, UnreachableError
from forkwright.runtime.options import RuntimeOptions
from forkwright.server.replicas.config import ReplicaConfig

_LOGGING = {"log_level": "ERROR", "enable_access_log": False}
_SERVE_SETTINGS: dict[str, Any] = {
    "max_ongoing_requests": 2**16,  # The server admits requests, and the engine queues them.
    "health_check_period_s": 1,
    "graceful_shutdown_wait_loop_s": 0.1,
    "graceful_shutdown_timeout_s": 1,
    "max_constructor_retry_count": 3,
    "logging_config": _LOGGING,
}


class Application:
    """A handle to one replica. It holds only a name until it is called, so it can be sent to others."""

    def __init__(self, name: str) -> None:
        self.name = name

    async def __call__(self, method: str, *arguments: Any) -> Any:
        with _ray_errors_translated(self._handle.remote(method, *arguments)) as response:
            answer = await response
        if isinstance(answer, Failure):
            raise answer.error()
        return answer

    async def watch(self) -> None:
        """Raises when the replica dies. It is a stream, since Serve would silently retry a plain call."""
        with _ray_errors_translated(self._handle.options(method_name="live", stream=True).remote()) as stream:
            async for _ in stream:
                pass

    @cached_property
    def _handle(self) -> DeploymentHandle[Any]:
        return serve.get_deployment_handle(Replica.__name__, self.name)


@contextmanager
def _ray_errors_translated(response: Any) -> Iterator[Any]:
    try:
        yield response
    except (RayError, RayServeException) as error:
        raise UnreachableError(f"Ray reports {type(error).__name__}") from error
    except asyncio.CancelledError:
        response.cancel()
        raise


class Replica:
    """The Ray Serve deployment: Serve runs it, checks its health and restarts it."""

    def __init__(
        self, model: str, options: RuntimeOptions, cpus: float, prefillers: dict[int, Application] | None
    ) -> None:
        from forkwright.server.replicas.worker import ReplicaWorker, load_engine

        _bind_as_the_node_does()
        self._worker: ReplicaWorker | Failure
        self._failure_reported = False
        try:
            context = load_engine(model, options, cpus / _cpus_of_this_node())
            self._worker = ReplicaWorker(context, prefillers)
        except Error as error:
            # Raised from here, it would reach the user as a traceback, after several more attempts.
            self._worker = Failure.of(error)

    async def __call__(self, method: str, *arguments: Any) -> Any:
        if isinstance(self._worker, Failure):
            self._failure_reported = True
            return self._worker
        try:
            return await getattr(self._worker, method)(*arguments)
        except Error as error:
            return Failure.of(error)

    async def live(self) -> AsyncIterator[None]:
        yield
        await asyncio.Event().wait()

    async def check_health(self) -> None:
        if not isinstance(self._worker, Failure):
            self._worker.check()
        elif self._failure_reported:
            raise self._worker.error()

    def __del__(self) -> None:
        if close := getattr(vars(self).get("_station"), "close", None):
            close()


@contextmanager
def deployed(model: str, config: ReplicaConfig) -> Iterator[list[Application]]:
    """Yields the decoding replicas, and then the prefill replicas."""
    prefix = f"forkwright-{secrets.token_hex(4)}"
    applications = [Application(f"{prefix}-{number}") for number in range(config.size)]
    targets = _targets(str(Path(model).resolve()) if Path(model).exists() else model, config, applications)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    serve.start(proxy_location="Disabled", logging_config=None if config.ray_address else _LOGGING)
    try:
        try:
            serve.run_many(targets)
        except RuntimeError as error:
            raise EngineError(f"A replica did not start: {error}") from None
        yield applications
    finally:
        for application in applications if config.ray_address else ():
            serve.delete(application.name)


def _targets(model: str, config: ReplicaConfig, applications: list[Application]) -> list[serve.RunTarget]:
    needs = _needs(config)
    deployment = serve.deployment(Replica, ray_actor_options=needs, **_SERVE_SETTINGS)
    prefillers = dict(list(enumerate(applications))[config.replicas :])
    targets = []
    for number, application in enumerate(applications):
        own = {} if number in prefillers else prefillers or None
        replica = deployment.bind(model, config.options, needs["num_cpus"], own)
        targets.append(serve.RunTarget(replica, application.name, route_prefix=None))
    return targets


def _needs(config: ReplicaConfig) -> dict[str, Any]:
    """What each replica asks of Ray: an equal part of the free CPUs, and a GPU for each rank."""
    options, free = config.options, ray.available_resources()
    may_use_gpu = options.device is None and options.kernels != "cpu" and "GPU" in ray.cluster_resources()
    gpus = options.ranks if options.device == "cuda" or may_use_gpu else 0
    if gpus * config.size > free.get("GPU", 0):
        raise InputError(
            f"Ray has {free.get('GPU', 0):g} GPUs free, and the replicas need {gpus * config.size}"
        )
    if not free.get("CPU"):
        raise InputError("Ray has no CPU free for the replicas")
    nodes = [cpus for node in ray.nodes() if node["Alive"] and (cpus := node["Resources"].get("CPU"))]
    cpus = min(min(nodes) / math.ceil(config.size / len(nodes)), free["CPU"] / config.size)
    if gpus or options.threads:
        cpus = min(cpus, (options.threads or 1) * options.ranks)
    # Ray takes a fraction only below one, and only to four places.
    return {"num_cpus": math.floor(cpus) or math.floor(cpus * 1000) / 1000, "num_gpus": gpus}


def _cpus_of_this_node() -> float:
    own = ray.get_runtime_context().get_node_id()
    return float(next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == own))


def _bind_as_the_node_does() -> None:
    """Even on a loopback node, Serve opens a replica's gRPC port on every interface. It has no setting."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1" and (
        add := vars(replica).get("add_port_to_grpc_server")
    ):
        vars(replica)["add_port_to_grpc_server"] = lambda server, address: add(server, "127.0.0.1:0")
