"""The flags that put a command on replicas."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from forkwright.runtime.options import RuntimeOptions

if TYPE_CHECKING:
    from forkwright.server.replicas.config import ReplicaConfig

_MOST = 1024
_PANEL = "Replicas"

Replicas = Annotated[
    int | None, Option(min=1, max=_MOST, help="Run this many engines, on Ray Serve.", rich_help_panel=_PANEL)
]
PrefillReplicas = Annotated[
    int, Option(min=0, max=_MOST, help="Extra engines that only prefill prompts.", rich_help_panel=_PANEL)
]
RayAddress = Annotated[
    str | None,
    Option(help="A Ray cluster, as HOST:PORT or auto. By default, a private one.", rich_help_panel=_PANEL),
]


def replica_config(
    runtime: dict[str, Any], replicas: int | None, ray_address: str | None, prefill_replicas: int = 0
) -> "ReplicaConfig | None":
    if not (replicas or prefill_replicas or ray_address):
        return None
    from forkwright.server.replicas.config import ReplicaConfig

    return ReplicaConfig(RuntimeOptions(**runtime), replicas or 1, prefill_replicas, ray_address or None)
