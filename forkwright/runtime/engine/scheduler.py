"""Decides which tokens each step computes. It knows pages and integers, and nothing of models or text.

There are no prefill and decode phases. A sequence's gap is its known tokens less its computed ones, and each
step spends one token budget on closing gaps.
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from forkwright.protocol.step import PAGE_TOKENS, CacheLayout, Chunk
from forkwright.radix import Match, PageTable, RadixCache, common_length
from forkwright.runtime.engine.checkpoints import CheckpointPlanner
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.engine.waiting import WaitingQueue


@dataclass
class Batch:
    """One step's work, and what is left of its token budget."""

    budget: int
    may_overrun: bool = True
    """One chunk of a step may go past its share, to end with an image that cannot be split."""
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)


class _InProgress:
    """The running sequences, by the position and the token that each computes next."""

    def __init__(self, running: Iterable[Sequence]) -> None:
        self._sequences: defaultdict[tuple[int, int], list[Sequence]] = defaultdict(list)
        for sequence in running:
            self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        if sequence.pending_output is None:
            self._sequences[sequence.computed, sequence.tokens[sequence.computed]].append(sequence)

    def will_cache(self, waiting: Sequence, match: Match) -> bool:
        """Whether one of them is computing what a waiting sequence needs next."""
        return any(
            waiting.shares_next_token(running)
            for position in range(match.length, match.seen + 1)
            for running in self._sequences.get((position, waiting.tokens[position]), ())
        )


class Scheduler:
    def __init__(self, layout: CacheLayout, step_tokens: int, image_span: int = 0, stages: int = 1) -> None:
        """A step may have `image_span` rows more than `step_tokens`.

        Decoding sequences are spread over `stages` steps, so that each stage of a pipeline has one.
        """
        self._stages = stages
        self.cache = RadixCache(layout, step_tokens + image_span)
        self.step_tokens = step_tokens
        self.waiting = WaitingQueue(self.cache)
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._parked: dict[PageTable, None] = {}
        self._arrivals = count(1)
        self._planner = CheckpointPlanner(self.cache) if self.cache.needs_checkpoints else None

    @property
    def capacity(self) -> int:
        """The longest sequence that can always run. One page is spare, for a copy-on-write."""
        pages, windows = self.cache.pool.total, self.cache.windows
        if windows and not windows.holds_any_length:
            pages = min(pages, windows.pool.total)
        return (pages - 1) * PAGE_TOKENS

    @property
    def has_spare_states(self) -> bool:
        """Running ahead takes a second recurrent state for each sequence."""
        states = self.cache.states
        return not states or states.pool.available > states.pool.total // 4 + len(self.running)

    def add(self, sequence: Sequence) -> None:
        assert sequence.wanted_from < len(sequence.tokens) <= self.capacity
        sequence.arrival = next(self._arrivals)
        sequence.checkpoints.add(sequence.wanted_from)
        self.waiting.add(sequence)

    def park(self, sequence: Sequence) -> None:
        """Stop running a sequence, but keep its pages for as long as nobody needs the room."""
        self.running.remove(sequence)
        if sequence.table:
            self.cache.park(sequence.table)
            self._parked[sequence.table] = None

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence, whether it waits, runs or is parked. Harmless to repeat."""
        self.waiting.discard(sequence)
        sequence.is_in_flight, sequence.pending_output = False, None
        if sequence in self.running:
            self.running.remove(sequence)
        if sequence.table:
            self._parked.pop(sequence.table, None)
            self.cache.release(sequence.table)
            sequence.table = None

    def schedule(self) -> Batch:
        batch = Batch(self.step_tokens)
        # Up to half of the spare budget goes to short prompts, so that no backlog of long ones holds them up.
        short = self.waiting.shortest((self.step_tokens - len(self.running)) // 2)
        self._continue_running(batch, self.step_tokens - sum(each.prefill_tokens for each in short))
        if batch.budget and self.waiting:
            self._admit_waiting(batch, short)
        self._add_drafts(batch)
        if self._planner:
            waiting = self.waiting.oldest
            for sequence, chunk in batch.chunks.items():
                self._planner.plan(sequence, chunk, waiting)
        return batch

    def commit(self, sequence: Sequence, chunk: Chunk) -> None:
        """Keep the KV of the chunk, less any rejected draft tokens and tokens that were rolled back."""
        assert sequence.table
        start, tokens = chunk.start, chunk.tokens
        kept = start + common_length(tokens, sequence.tokens[start : start + len(tokens)])
        sequence.is_in_flight = False
        self._commit(sequence, sequence.table, chunk, min(kept, sequence.wanted_from))

    def commit_ahead(self, sequence: Sequence, chunk: Chunk, last_output: int) -> None:
        """Keep a chunk whose step is still in flight, so that the next step can continue it.

        `confirm` must follow, once the job has had the step's outputs.
        """
        assert sequence.table
        self._commit(sequence, sequence.table, chunk, chunk.stop)
        sequence.table.is_tentative = True
        sequence.pending_output = None if sequence.gap else last_output

    def confirm(self, sequence: Sequence, continuation: list[int]) -> bool:
        """Whether the job went on with these tokens. If not, the table is rolled back to what it kept."""
        table = sequence.table
        assert table
        table.is_tentative, sequence.pending_output, sequence.is_in_flight = False, None, bool(continuation)
        start, stop = table.length, table.length + len(continuation)
        if (
            start <= sequence.wanted_from < len(sequence.tokens)
            and sequence.tokens[start:stop] == continuation
        ):
            return True
        sequence.is_in_flight = False
        self.cache.commit(table, sequence.keys, min(start, sequence.wanted_from))
        return False

    def _commit(self, sequence: Sequence, table: PageTable, chunk: Chunk, length: int) -> None:
        # A chunk that was committed ahead had not yet heard of a checkpoint at its end: this one's start.
        checkpoints = (
            [at for at in sequence.checkpoints if chunk.start <= at <= length] if self._planner else []
        )
        self.cache.commit(table, sequence.keys, length, checkpoints)
        sequence.computed_tokens += len(chunk.tokens)

    def _continue_running(self, batch: Batch, budget: int) -> None:
        """Out of pages, preempt the newest sequence, so that the oldest always advances."""
        for sequence, share in self._token_shares(budget).items():
            if (table := sequence.table) is None:
                continue
            share = _fitted_to_images(batch, sequence, share) if sequence.images else share
            start, pending = table.length, sequence.pending_output
            tokens = sequence.tokens[start : start + share] if pending is None else [~pending]
            if share == 1 and self.cache.reserve_in_place(table):
                batch.chunks[sequence] = Chunk(tokens, start, table.numbers[:], sequence.adapter)
                batch.budget -= 1
            elif share and self._preempt_for(sequence, start + share):
                self._extend(batch, sequence, tokens)

    def _preempt_for(self, sequence: Sequence, length: int) -> bool:
        """Whether the sequence has room. One in flight cannot be preempted until its step ends."""
        while sequence.table and not self.make_room(sequence.table, length):
            if self.running[-1].is_in_flight:
                return False
            self._preempt(self.running[-1])
        return sequence.table is not None

    def _ready(self) -> list[Sequence]:
        """The running sequences that the next step may continue."""
        ready = [
            each for each in self.running if not each.is_in_flight or (each.table and each.table.is_tentative)
        ]
        if self._stages == 1:
            return ready
        later = set([each for each in ready if each.gap == 1][-(-len(self.running) // self._stages) :])
        return [each for each in ready if each not in later]

    def _token_shares(self, budget: int) -> dict[Sequence, int]:
        """One token each, then short gaps before long ones, so a long prefill never stalls decoding."""
        shares = dict.fromkeys(self._ready(), 1)
        spare = budget - len(shares)
        for sequence in sorted([each for each in shares if each.gap > 1], key=attrgetter("gap")):
            extra = min(sequence.gap - 1, spare)
            shares[sequence] += extra
            spare -= extra
        return shares

    def _admit_waiting(self, batch: Batch, first: list[Sequence]) -> None:
        in_progress = _InProgress(self.running)
        for sequence in self.waiting.candidates(first):
            if len(self.running) >= self.step_tokens or (self.cache.states and self.cache.states.is_crowded):
                return
            match = self.cache.match(sequence.namespace, sequence.keys, sequence.wanted_from)
            if in_progress.will_cache(sequence, match):
                continue
            table = self.cache.acquire(sequence.namespace, match)
            if not self.make_room(table, len(sequence.tokens)):
                self.cache.release(table)
                return
            self._start(sequence, table)
            sequence.checkpoints.add(match.seen)  # Where two prompts have diverged, more are likely to.
            if share := _fitted_to_images(batch, sequence, min(batch.budget, sequence.gap)):
                self._extend(batch, sequence, sequence.tokens[table.length : table.length + share])
            in_progress.add(sequence)
            if not batch.budget:
                return

    def _add_drafts(self, batch: Batch) -> None:
        """Draft tokens get only spare budget and free pages, and never cause a preemption."""
        for sequence, chunk in batch.chunks.items():
            if not sequence.draft or sequence.is_in_flight or len(chunk.tokens) < sequence.gap:
                continue
            draft = sequence.draft[: batch.budget]
            if draft and sequence.table and self.cache.has_room(sequence.table, chunk.stop + len(draft)):
                self._extend(batch, sequence, draft)

    def _start(self, sequence: Sequence, table: PageTable) -> None:
        self.waiting.take(sequence)
        insort(self.running, sequence, key=attrgetter("order"))
        sequence.table = table
        if sequence.cached_tokens is None:
            sequence.cached_tokens = table.length

    def _extend(self, batch: Batch, sequence: Sequence, tokens: list[int]) -> None:
        assert sequence.table
        chunk = batch.chunks.setdefault(sequence, Chunk([], sequence.computed, [], sequence.adapter))
        chunk.tokens += tokens
        self.cache.reserve(sequence.table, chunk.stop)
        chunk.pages = sequence.table.numbers[:]
        batch.budget -= len(tokens)

    def make_room(self, table: PageTable, length: int) -> bool:
        """Whether the table can grow to `length`, after taking pages from parked sequences if need be."""
        while not self.cache.has_room(table, length):
            if not self._parked:
                return False
            oldest_parked = next(iter(self._parked))
            del self._parked[oldest_parked]
            self.cache.release(oldest_parked)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.release(sequence)
        self.waiting.add(sequence)
        self.preemptions += 1


def _fitted_to_images(batch: Batch, sequence: Sequence, share: int) -> int:
    """The share, moved to the end of an image that it would split, or else to its start."""
    if not (span := sequence.images and sequence.images.whole_span(sequence.computed + share)):
        return share
    if not batch.may_overrun:
        return max(span.start - sequence.computed, 0)
    batch.may_overrun = False
    batch.budget += span.stop - sequence.computed - share
    return span.stop - sequence.computed
