"""A run of tokens as the scheduler sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from forkwright.protocol.step import Chunk
from forkwright.radix import Namespace, PageTable
from forkwright.runtime.engine.images import PromptImages


@dataclass(eq=False, slots=True)
class Sequence:
    """Known tokens, of which the first `computed` have KV. Steps compute more, and its job appends more."""

    tokens: list[int]
    wanted_from: int
    """The first position whose logits are still needed. A prefix cache hit may not reach past it."""
    namespace: Namespace = field(default_factory=Namespace)
    adapter: int = 0
    priority: int = 0
    images: PromptImages | None = None
    draft: list[int] = field(default_factory=list)
    """Draft tokens that may follow `tokens`. They are computed too if the step has room."""
    checkpoints: set[int] = field(default_factory=set)
    """Positions from which other sequences may want to resume. Only windows and recurrent layers need any."""

    table: PageTable | None = None
    is_in_flight: bool = False
    """Whether a launched step has outputs for it. Unless its table `is_tentative`, it waits for them."""
    pending_output: int | None = None
    """The index of the output, in the step in flight, that will be its next token."""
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
    def keys(self) -> list[int]:
        """What the cache knows the tokens by. All images have the same tokens, but not the same keys."""
        return self.images.keys(self.tokens) if self.images else self.tokens

    @property
    def order(self) -> tuple[int, int]:
        return self.priority, self.arrival

    @property
    def computed(self) -> int:
        return self.table.length if self.table else 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    def shares_next_token(self, running: "Sequence") -> bool:
        """Whether this sequence could take the next token that `running` computes from the cache."""
        position = running.computed
        return (
            position < min(self.wanted_from, len(running.tokens))
            and self.tokens[position] == running.tokens[position]
            and self.namespace == running.namespace
            and self.keys[: position + 1] == running.keys[: position + 1]
        )

    def checkpoints_in(self, chunk: Chunk) -> list[int]:
        return [position for position in self.checkpoints if chunk.start < position <= chunk.stop]


SequenceFactory = Callable[[list[int], int], Sequence]
"""Makes one of a session's sequences from its `tokens` and `wanted_from`."""
