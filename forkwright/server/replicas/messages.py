"""What passes between the front and a replica. Sessions travel under a lease, as those of `fw.connect` do."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from forkwright.protocol.events import Stats

if TYPE_CHECKING:
    from forkwright.grammar.vocabulary import Vocabulary


class Remote(Protocol):
    async def __call__(self, method: str, *arguments: Any) -> Any:
        """Call a method of the replica's `Station`. A call to a dead replica may wait for its successor."""

    async def watch(self) -> None:
        """Wait until the replica dies, and raise `UnreachableError`."""


class Greeting(NamedTuple):
    lease: str
    """It names this life of the replica: a restarted one refuses it."""
    vocabulary: "Vocabulary"
    max_context: int
    cache_pages: int
    """How many pages the replica keeps for later sessions."""
    stats: Stats


class Report(NamedTuple):
    news: bytes
    """`leases.News`, as JSON."""
    stats: Stats


Peers = dict[int, tuple[str, int]]
"""The prefill replicas that are up, by number, each with its greeting's `lease` and `cache_pages`."""
