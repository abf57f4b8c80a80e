"""`forkwright serve`."""

from contextlib import closing
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forkwright.cli.fingerprint import fingerprint
from forkwright.cli.options import with_runtime_flags
from forkwright.cli.replicas import PrefillReplicas, RayAddress, Replicas, replica_config
from forkwright.protocol.errors import InputError
from forkwright.runtime.options import RuntimeOptions
from forkwright.server.service import Limits, Service

if TYPE_CHECKING:
    from forkwright.server.replicas.config import ReplicaConfig


def _limit(text: str, least: int = 1) -> Any:
    return typer.Option(help=text, min=least, rich_help_panel="Limits")


@with_runtime_flags
def serve(
    model: Annotated[str, typer.Argument(help="A hub name, a folder or a GGUF file.")],
    *,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.", min=0, max=65535)] = 8000,
    programs: Annotated[
        Path | None, typer.Option(help="A Python file whose programs are served by name.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            help="Require this key on every route but /health and the playground.",
            envvar="FORKWRIGHT_API_KEY",
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Accept web pages from this origin, or * for all. Repeatable."),
    ] = None,
    playground: Annotated[bool, typer.Option(help="Serve the playground at /.")] = True,
    served_model_name: Annotated[str | None, typer.Option(help="What clients call the model.")] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATH", help="A LoRA adapter, which clients name as a model. Repeatable."),
    ] = None,
    otlp_endpoint: Annotated[
        str | None, typer.Option(help="Send OpenTelemetry spans to this collector, over HTTP.")
    ] = None,
    replicas: Replicas = None,
    prefill_replicas: PrefillReplicas = 0,
    ray_address: RayAddress = None,
    max_body_bytes: Annotated[int, _limit("A larger body gets 413.")] = Limits.max_body_bytes,
    max_fan_out: Annotated[int, _limit("The most choices or branches in a request.")] = Limits.max_fan_out,
    max_queue: Annotated[int, _limit("With this many calls under way, requests get 429.")] = Limits.max_queue,
    max_stored_bytes: Annotated[
        int, _limit("The memory for stored responses. The least recently used go first.", 0)
    ] = Limits.max_stored_bytes,
    drain_seconds: Annotated[
        float, _limit("How long work may go on after SIGTERM.", 0)
    ] = Limits.drain_seconds,
    runtime: dict[str, Any],
) -> None:
    """Serve a model over HTTP: OpenAI's and Anthropic's APIs, programs, and a playground."""
    from forkwright.programs.loading import load_interfaces
    from forkwright.server.middleware.origin import normalize_origin
    from forkwright.server.running import Server, listen

    if api_key == "":
        raise InputError("The API key is empty: give one, or leave --api-key out")
    origins = [normalize_origin(origin) for origin in allow_origin or []]
    if otlp_endpoint:
        _check_telemetry()
    runtime["adapters"] = _adapters(adapter or [], served_model_name or model)
    options = RuntimeOptions(**runtime)
    cluster_config = replica_config(runtime, replicas, ray_address, prefill_replicas)
    limits = Limits(
        max_body_bytes=max_body_bytes,
        max_fan_out=max_fan_out,
        max_queue=max_queue,
        max_stored_bytes=max_stored_bytes,
        drain_seconds=drain_seconds,
    )
    served = load_interfaces(programs) if programs else {}
    # Whatever can be refused is refused before the slow imports and the model.
    with listen(host, port) as listener:
        from forkwright.server.app import create_app

        bare = _on_replicas(model, cluster_config) if cluster_config else _in_process(model, options)
        with closing(bare.backend):
            service = replace(
                bare,
                model=served_model_name or model,
                embedding_model=str(options.embedding_model),
                adapters=list(runtime["adapters"]),
                fingerprint=fingerprint(model, options),
                limits=limits,
                programs=served,
                api_key=api_key,
                allowed_origins=origins,
                has_playground=playground,
                otlp_endpoint=otlp_endpoint,
            )
            Server(create_app(service)).run([listener])


def _in_process(model: str, options: RuntimeOptions) -> Service:
    from forkwright.runtime.backend import LocalBackend
    from forkwright.runtime.context import EngineContext
    from forkwright.runtime.models import Checkpoint

    context = EngineContext(Checkpoint.open(model), options)
    return Service(
        backend=LocalBackend(context),
        model=model,
        vocabulary=context.vocabulary,
        max_context=context.limit.tokens,
    )


def _on_replicas(model: str, cluster_config: "ReplicaConfig") -> Service:
    from forkwright.server.replicas.cluster import start

    backend = start(model, cluster_config)
    return Service(
        backend=backend,
        model=model,
        vocabulary=backend.vocabulary,
        max_context=backend.max_context,
        collectors=[backend],
    )


def _adapters(flags: list[str], model: str) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for flag in flags:
        name, _, source = flag.partition("=")
        if not name or not source:
            raise InputError(f"--adapter takes NAME=PATH, not {flag!r}")
        if name in (model, *adapters):
            raise InputError(f"--adapter {flag}: the name {name!r} is taken")
        adapters[name] = source
    return adapters


def _check_telemetry() -> None:
    try:
        import_module("forkwright.server.telemetry.tracing")
    except ImportError:
        raise InputError("--otlp-endpoint needs Forkwright's `telemetry` extra") from None
