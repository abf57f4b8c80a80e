"""A run of tokens as the scheduler sees it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from forkwright.protocol.step import PAGE_TOKENS
from forkwright.radix import Match, Namespace, PageTable


@dataclass(eq=False, slots=True)
class Sequence:
    """Known tokens, of which the first `computed` have KV. Steps compute more, and its job appends more."""

    tokens: list[int]
    wanted_from: int
    """The first position whose logits are still needed. A prefix cache hit may not reach past it."""
    namespace: Namespace = field(default_factory=Namespace)
    adapter: int = 0
    priority: int = 0
    draft: list[int] = field(default_factory=list)
    """Draft tokens that may follow `tokens`. They are computed too if the step has room."""

    table: PageTable | None = None
    arrival: int = 0
    prefill_tokens: int = 0
    """How many tokens the cache lacked when the sequence was last queued."""
    overtaken: int = 0
    """How often a later sequence was admitted while this one led the queue."""
    cached_tokens: int | None = None
    """How many tokens the cache had when the sequence first ran."""
    computed_tokens: int = 0
    first_step_at: float | None = None
    first_logits_at: float | None = None

    @property
    def order(self) -> tuple[int, int]:
        return self.priority, self.arrival

    @property
    def computed(self) -> int:
        return self.table.length if self.table else 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    def next_slot(self, known: Match | PageTable) -> Hashable:
        """A key that is equal for sequences that would compute the same token after the same prefix."""
        full_pages = known.length // PAGE_TOKENS
        parent = known.nodes[full_pages - 1] if full_pages else self.namespace
        return parent, *self.tokens[full_pages * PAGE_TOKENS : known.length + 1]


SequenceFactory = Callable[[list[int], int], Sequence]
"""Makes one of a session's sequences from its `tokens` and `wanted_from`."""
