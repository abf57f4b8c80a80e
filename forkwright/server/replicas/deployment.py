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
    "max_ongoing_requests": 2**16,  # The front admits requests, and the engine queues them.
    "health_check_period_s": 1,
    "graceful_shutdown_wait_loop_s": 0.1,
    "graceful_shutdown_timeout_s": 1,
    "max_constructor_retry_count": 3,
    "logging_config": _LOGGING,
}


class Application:
    """A `Remote`. It is only a name until it is called, so it can be handed to other replicas."""

    def __init__(self, name: str) -> None:
        self.name = name

    async def __call__(self, method: str, *arguments: Any) -> Any:
        with _answering(self._handle.remote(method, *arguments)) as response:
            answer = await response
        if isinstance(answer, Failure):
            raise answer.error()
        return answer

    async def watch(self) -> None:
        """Serve quietly sends a call again when its replica dies, but not a stream that has begun."""
        with _answering(self._handle.options(method_name="live", stream=True).remote()) as stream:
            async for _ in stream:
                pass

    @cached_property
    def _handle(self) -> DeploymentHandle[Any]:
        return serve.get_deployment_handle(Replica.__name__, self.name)


@contextmanager
def _answering(response: Any) -> Iterator[Any]:
    try:
        yield response
    except (RayError, RayServeException) as error:
        raise UnreachableError(f"Ray reports {type(error).__name__}") from error
    except asyncio.CancelledError:
        response.cancel()
        raise


class Replica:
    """What Serve runs, checks and restarts."""

    def __init__(
        self, model: str, options: RuntimeOptions, cpus: float, prefillers: dict[int, Application] | None
    ) -> None:
        from forkwright.runtime.context import EngineContext
        from forkwright.server.replicas.share import within_share
        from forkwright.server.replicas.worker import ReplicaWorker

        _bind_as_the_node_does()
        self._station: ReplicaWorker | Failure
        self._has_told = False
        try:
            options = within_share(model, options, cpus / _cpus_of_this_node())
            self._station = ReplicaWorker(EngineContext(model, options), prefillers)
        except Error as error:
            # Raised from here, it would reach the user as a traceback, after several more attempts.
            self._station = Failure.of(error)

    async def __call__(self, method: str, *arguments: Any) -> Any:
        if isinstance(self._station, Failure):
            self._has_told = True
            return self._station
        try:
            return await getattr(self._station, method)(*arguments)
        except Error as error:
            return Failure.of(error)

    async def live(self) -> AsyncIterator[None]:
        yield
        await asyncio.Event().wait()

    async def check_health(self) -> None:
        if not isinstance(self._station, Failure):
            self._station.check()
        elif self._has_told:
            raise self._station.error()

    def __del__(self) -> None:
        if close := getattr(vars(self).get("_station"), "close", None):
            close()


@contextmanager
def deployed(model: str, fleet: ReplicaConfig) -> Iterator[list[Application]]:
    """Yields the decoding replicas, and then the prefill replicas."""
    prefix = f"forkwright-{secrets.token_hex(4)}"
    applications = [Application(f"{prefix}-{number}") for number in range(fleet.size)]
    targets = _targets(str(Path(model).resolve()) if Path(model).exists() else model, fleet, applications)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    serve.start(proxy_location="Disabled", logging_config=None if fleet.ray_address else _LOGGING)
    try:
        try:
            serve.run_many(targets)
        except RuntimeError as error:
            raise EngineError(f"A replica did not start: {error}") from None
        yield applications
    finally:
        for application in applications if fleet.ray_address else ():
            serve.delete(application.name)


def _targets(model: str, fleet: ReplicaConfig, applications: list[Application]) -> list[serve.RunTarget]:
    needs = _needs(fleet)
    deployment = serve.deployment(Replica, ray_actor_options=needs, **_SERVE_SETTINGS)
    prefillers = dict(list(enumerate(applications))[fleet.replicas :])
    targets = []
    for number, application in enumerate(applications):
        own = {} if number in prefillers else prefillers or None
        replica = deployment.bind(model, fleet.options, needs["num_cpus"], own)
        targets.append(serve.RunTarget(replica, application.name, route_prefix=None))
    return targets


def _needs(fleet: ReplicaConfig) -> dict[str, Any]:
    """What each replica asks of Ray: an equal part of the free CPUs, and a GPU for each rank."""
    options, free = fleet.options, ray.available_resources()
    may_use_gpu = options.device is None and options.kernels != "cpu" and "GPU" in ray.cluster_resources()
    gpus = fleet.ranks if options.device == "cuda" or may_use_gpu else 0
    if gpus * fleet.size > free.get("GPU", 0):
        raise InputError(
            f"Ray has {free.get('GPU', 0):g} GPUs free, and the replicas need {gpus * fleet.size}"
        )
    if not free.get("CPU"):
        raise InputError("Ray has no CPU free for the replicas")
    nodes = [cpus for node in ray.nodes() if node["Alive"] and (cpus := node["Resources"].get("CPU"))]
    cpus = min(min(nodes) / math.ceil(fleet.size / len(nodes)), free["CPU"] / fleet.size)
    if gpus or options.threads:
        cpus = min(cpus, (options.threads or 1) * fleet.ranks)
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
