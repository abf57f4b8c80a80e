"""What the radix cache asks of a cache group whose pages do not reach back to a sequence's start."""

from collections.abc import Collection
from typing import Any, Protocol

from forkwright.radix.pool import PagePool
from forkwright.radix.table import PageTable
from forkwright.radix.tree import Namespace, RadixNode


class CheckpointedGroup(Protocol):
    """Such a group can resume a sequence only at a checkpoint: a position for which it kept enough."""

    @property
    def pool(self) -> PagePool[Any]: ...

    def last_checkpoint(self, namespace: Namespace, nodes: list[RadixNode], limit: int) -> int:
        """The last position up to `limit`, along `nodes`, from which the group can resume."""

    def acquire(self, table: PageTable) -> None:
        """Take what a new table needs to resume at its length, which is a checkpoint."""

    def pages_needed(self, table: PageTable, length: int) -> int: ...

    def reserve(self, table: PageTable, length: int) -> None: ...

    def commit(self, table: PageTable, length: int, checkpoints: Collection[int]) -> bool:
        """End a step, whose tokens are in the table's nodes by now. Returns whether it can go on at `length`.

        `table.length` is still the step's start.
        """

    def checkpoint(self, table: PageTable) -> None:
        """Let other sequences resume at the table's length."""

    def release(self, table: PageTable) -> None: ...

    def forget(self, parent: RadixNode | Namespace) -> None:
        """Drop what hangs on a node that is leaving the tree."""
