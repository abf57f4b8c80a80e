"""The recurrent layers' states. A running sequence overwrites its own, and leaves checkpoints on the tree."""

from collections.abc import Collection, Iterable
from operator import attrgetter

from forkwright.protocol.step import PAGE_TOKENS, CacheKind, CacheLayout
from forkwright.radix.pool import PagePool
from forkwright.radix.table import PageTable, RecurrentState, TreePosition
from forkwright.radix.tree import Namespace, RadixNode


class StateGroup:
    """Checkpoints are evicted by GreedyDual: the fewer tokens one saves, the sooner it ages out.

    With LRU, the many short branches of a `select` or a beam search would evict their long prompt's.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.pool: PagePool[RecurrentState] = PagePool(
            layout, CacheKind.RECURRENT, self._unlink, self._choose_victim
        )
        self._checkpoints: dict[RadixNode | Namespace, dict[tuple[int, ...], RecurrentState]] = {}
        self._clock = 0

    @property
    def is_crowded(self) -> bool:
        """Whether running sequences have taken all but a quarter, which is left to checkpoints."""
        return self.pool.available <= self.pool.total // 4

    def last_checkpoint(self, namespace: Namespace, nodes: list[RadixNode], limit: int) -> int:
        for start in range(limit - limit % PAGE_TOKENS, -1, -PAGE_TOKENS):
            parent, tail = TreePosition.of(namespace, nodes, min(start + PAGE_TOKENS - 1, limit))
            if tails := self._checkpoints.get(parent):
                for length in range(len(tail), -1, -1):
                    if tail[:length] in tails:
                        return start + length
        return 0

    def acquire(self, table: PageTable) -> None:
        table.last_checkpoint = table.length
        if table.length:
            parent, tail = TreePosition.of(table.namespace, table.nodes, table.length)
            table.state = self._checkpoints[parent][tail]
            table.state.priority = self._clock + table.state.cost
            self.pool.retain(table.state)

    def pages_needed(self, table: PageTable, length: int) -> int:
        if table.next_states:
            return 0
        return (not self._may_overwrite(table)) + bool(table.state and self.pool.is_on_host(table.state))

    def reserve(self, table: PageTable, length: int) -> None:
        """A step's first reservation ends with the known tokens, and only that state must be saved."""
        if table.next_states:
            return
        if table.state:
            self.pool.restore(table.state)
        if table.state and self._may_overwrite(table):
            self.pool.retain(table.state)
            table.next_states[length] = table.state
        else:
            table.next_states[length] = RecurrentState(self.pool.allocate())

    def save_if_room(self, table: PageTable, position: int) -> None:
        """Leaves room for a few checkpoints, or the step would have to evict even the costliest."""
        if position not in table.next_states and self.pool.available > max(self.pool.total // 8, 1):
            table.next_states[position] = RecurrentState(self.pool.allocate())

    def commit(self, table: PageTable, length: int, checkpoints: Collection[int]) -> bool:
        states = self._take_states(table)
        last = max((position for position in states if position <= length), default=None)
        for position, state in sorted(states.items()):
            # If the state at `length` was not saved, the sequence resumes from the last one before it.
            if position in checkpoints or position == last != length:
                self._publish(table, position, state)
            if position == length:
                table.state = state
            else:
                self.pool.release(state)
        return table.state is not None or length == 0

    def checkpoint(self, table: PageTable) -> None:
        """In the middle of a step, the state may already be overwritten."""
        if table.state and not table.next_states:
            self._publish(table, table.length, table.state)

    def release(self, table: PageTable) -> None:
        for state in self._take_states(table).values():
            self.pool.release(state)

    def forget(self, parent: RadixNode | Namespace) -> None:
        for state in list(self._checkpoints.get(parent, {}).values()):
            self.pool.drop(state)

    def _may_overwrite(self, table: PageTable) -> bool:
        if (state := table.state) is None or state.is_cached or table.is_tentative:
            return False
        return self.pool.references(state) == 1

    def _take_states(self, table: PageTable) -> dict[int, RecurrentState]:
        """Take over the table's references, by the position that each state has after the step."""
        states, old = table.next_states, table.state
        table.state, table.next_states = None, {}
        if old and old in states.values():
            self.pool.release(old)
        elif old:
            states[table.length] = old
        return states

    def _publish(self, table: PageTable, position: int, state: RecurrentState) -> None:
        place = TreePosition.of(table.namespace, table.nodes, position)
        if not state.is_cached and place.tail not in self._checkpoints.get(place.parent, ()):
            self._checkpoints.setdefault(place.parent, {})[place.tail] = state
            state.place, state.cost = place, position - table.last_checkpoint
            state.priority = self._clock + state.cost
        table.last_checkpoint = position

    def _unlink(self, state: RecurrentState) -> None:
        if state.place is None:
            return
        parent, tail = state.place
        del self._checkpoints[parent][tail]
        if not self._checkpoints[parent]:
            del self._checkpoints[parent]
        state.place = None

    def _choose_victim(self, unused: Iterable[RecurrentState]) -> RecurrentState:
        victim = min(unused, key=attrgetter("priority"))
        self._clock = max(self._clock, victim.priority)
        return victim
