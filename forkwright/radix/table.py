"""What one sequence holds in each cache group."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from forkwright.protocol.step import NO_STATE, PAGE_TOKENS, StateSave
from forkwright.radix.tree import Namespace, RadixNode


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False, slots=True)
class WindowPage:
    """The sliding-window layers' keys and values for the tokens of one node."""

    page: int
    node: RadixNode | None = None
    """Set while other sequences can find the page through this node."""
    is_full: bool = False
    is_cached: bool = False


class TreePosition(NamedTuple):
    """A prefix, as its last full page and the tokens after that."""

    parent: RadixNode | Namespace
    tail: tuple[int, ...]

    @classmethod
    def of(cls, namespace: Namespace, nodes: list[RadixNode], length: int) -> "TreePosition":
        full_pages, rest = divmod(length, PAGE_TOKENS)
        parent = nodes[full_pages - 1] if full_pages else namespace
        return cls(parent, nodes[full_pages].tokens[:rest] if rest else ())


@dataclass(eq=False, slots=True)
class RecurrentState:
    """The recurrent layers' state after one prefix."""

    page: int
    place: TreePosition | None = None
    """Set while the state is a checkpoint, which any sequence may read and none may overwrite."""
    cost: int = 0
    """How many tokens lie between a checkpoint and the one before it."""
    priority: int = 0

    @property
    def is_cached(self) -> bool:
        return self.place is not None


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's pages, holding a reference to each. The first `length` positions are computed."""

    namespace: Namespace
    nodes: list[RadixNode] = field(default_factory=list)
    length: int = 0
    numbers: "array[int]" = field(default_factory=lambda: array("i"))
    """The page numbers of the leading nodes, and after a reservation of all. Those pages no longer move."""
    claim: RadixNode | None = None
    """The partial page that the current step appends to in place."""
    source: RadixNode | None = None
    """The partial page that the current step copies. It stays referenced so that it is not evicted."""

    window: dict[int, WindowPage] = field(default_factory=dict)
    """By their index in `nodes`, which is consecutive and ascending."""
    window_source: WindowPage | None = None
    imported_from: int | None = None
    """The first index of `window`, if its pages are to be copied from another engine and not computed."""

    state: RecurrentState | None = None
    """The state at `length`."""
    next_states: dict[int, RecurrentState] = field(default_factory=dict)
    """Those that the current step writes, by position."""
    last_checkpoint: int = 0
    is_tentative: bool = False
    """Whether the next step may yet be discarded, so that it must not overwrite `state`."""

    @property
    def pages(self) -> list[int]:
        return [node.page for node in self.nodes]

    @property
    def window_pages(self) -> "array[int]":
        behind = array("i", [0]) * next(iter(self.window), 0)
        return behind + array("i", [each.page for each in self.window.values()])

    @property
    def state_page(self) -> int:
        return self.state.page if self.state else NO_STATE

    @property
    def saves(self) -> list[StateSave]:
        return sorted(StateSave(position, state.page) for position, state in self.next_states.items())

    def checkpoint_pages(self) -> tuple[list[int], list[int]]:
        """The window pages and the recurrent states that the table holds."""
        states = [state.page for state in (self.state, *self.next_states.values()) if state]
        return [each.page for each in self.window.values()], states
