"""Messages between the frontend and a replica. Sessions are held under a lease, as with `fw.connect`."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from forkwright.protocol.events import Stats

if TYPE_CHECKING:
    from forkwright.grammar.vocabulary import Vocabulary


class ReplicaHandle(Protocol):
    async def __call__(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `ReplicaWorker`. A call to a dead replica may block until it restarts."""

    async def watch(self) -> None:
        """Wait until the replica dies, and raise `UnreachableError`."""


class ReplicaInfo(NamedTuple):
    lease: str
    """The lease's name. A replica rejects it after a restart, which tells the frontend of the restart."""
    vocabulary: "Vocabulary"
    max_context: int
    cache_pages: int
    """The capacity of the replica's prefix cache."""
    stats: Stats


class ReplicaReport(NamedTuple):
    events: bytes
    """A `leases.EventBatch`, as JSON."""
    stats: Stats


PrefillPeers = dict[int, tuple[str, int]]
"""The prefill replicas that are up, by number, each with its `lease` and `cache_pages`."""
