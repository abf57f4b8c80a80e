"""A runner whose next token is a hash of its context, and that checks all that it reads from each pool."""

import asyncio

import numpy as np

from forkwright.protocol.step import (
    NO_STATE,
    PAGE_TOKENS,
    CacheLayout,
    LogitsRequest,
    Overlap,
    Pools,
    SamplerOutput,
)
from forkwright.runtime.engine.engine import Engine
from forkwright.runtime.engine.sequence import Sequence

GROUPS = ["full", "window", "recurrent", "window and recurrent"]
WINDOW_TOKENS = 21


def layout_of(groups, pages, states, host_pages=0):
    has = Pools(1, "window" in groups, "recurrent" in groups)
    counts = [Pools(*(np.array(each) * has).tolist()) for each in ((pages, pages, states), host_pages)]
    return CacheLayout(*counts, Pools(1, 1, 1), WINDOW_TOKENS * has.window)


def digest(context):
    return hash(tuple(context))


def next_token(context):
    return digest(context) % 5


class FakeRunner:
    """A full page holds tokens. A window page's slots and a recurrent state hold their prefix's digest."""

    def __init__(self, layout, overlap=None):
        self.cache_layout, self.overlap = layout, overlap or Overlap()
        self.pools = Pools(*(np.full((count, PAGE_TOKENS), -1) for count in layout.pages))
        self.plans = []

    def forward(self, plan):
        self.plans.append(plan)
        for pool, copies in zip(self.pools, (plan.page_copies, plan.window_copies), strict=False):
            assert not {source for source, _ in copies} & {target for _, target in copies}
            for source, target in copies:
                pool[target] = pool[source]
        for chunk in plan.chunks:
            self.pools.full[slots(chunk.pages, range(chunk.start, chunk.stop))] = [
                token if token >= 0 else next_token(self.contexts[~token]) for token in chunk.tokens
            ]
        contexts = [self.pools.full[slots(chunk.pages, range(chunk.stop))].tolist() for chunk in plan.chunks]
        if self.cache_layout.window:
            self.run_windows(plan.chunks, contexts)
        if self.cache_layout.pages.recurrent:
            self.run_states(plan.chunks, contexts)
        rows = [
            (context, at)
            for chunk, context in zip(plan.chunks, contexts, strict=True)
            for at in range(chunk.start, chunk.stop)
        ]
        self.contexts = [context[: at + 1] for context, at in map(rows.__getitem__, plan.logit_rows)]

    def run_windows(self, chunks, contexts):
        for chunk, context in zip(chunks, contexts, strict=True):
            assert len(chunk.window_pages) == len(chunk.pages)
            new = range(chunk.start, chunk.stop)
            self.pools.window[slots(chunk.window_pages, new)] = [digest(context[: at + 1]) for at in new]
        for chunk, context in zip(chunks, contexts, strict=True):
            visible = range(max(chunk.start + 1 - WINDOW_TOKENS, 0), chunk.stop)
            found = self.pools.window[slots(chunk.window_pages, visible)].tolist()
            assert found == [digest(context[: at + 1]) for at in visible]

    def run_states(self, chunks, contexts):
        written = [page for chunk in chunks for _, page in chunk.saves]
        assert len(set(written)) == len(written)
        for chunk, context in zip(chunks, contexts, strict=True):
            assert chunk.state not in written or chunk.state in dict(chunk.saves).values()
            assert (chunk.state == NO_STATE) == (chunk.start == 0)
            assert not chunk.start or self.pools.recurrent[chunk.state, 0] == digest(context[: chunk.start])
            for position, page in chunk.saves:
                assert chunk.start < position <= chunk.stop
                self.pools.recurrent[page] = digest(context[:position])

    def sample(self, requests):
        return [SamplerOutput(next_token(context)) for context in self.contexts]


def slots(pages, positions):
    return [pages[at // PAGE_TOKENS] for at in positions], [at % PAGE_TOKENS for at in positions]


class Continuation:
    """With `rewinds`, it takes back its last three tokens at each of those lengths, as a grammar might."""

    may_run_ahead = True

    def __init__(self, prompt, length, priority=0, drafts=False, rewinds=()):
        self.rewinds = {len(prompt) + count for count in rewinds if 3 <= count < length}
        self.sequence = Sequence(list(prompt), len(prompt) - 1, priority=priority)
        self.prompt, self.goal, self.drafts = prompt, len(prompt) + length, drafts

    @property
    def finished(self):
        return len(self.sequence.tokens) == self.goal

    def wanted(self, start, stop):
        return list(range(max(start, self.sequence.wanted_from), stop))

    def logits_request(self, position):
        return LogitsRequest()

    def commit(self, outputs):
        tokens = self.sequence.tokens
        for output, drafted in zip(outputs.values(), [*self.sequence.draft, None], strict=False):
            tokens.append(output.token)
            if output.token != drafted or self.finished:
                break
        if len(tokens) in self.rewinds:
            self.rewinds.remove(len(tokens))
            del tokens[-3:]
        self.sequence.wanted_from = len(tokens) - (not self.finished)
        self.sequence.draft = [next_token(tokens), 0, 1] if self.drafts else []

    def is_right(self):
        tokens = self.sequence.tokens
        return all(tokens[end] == next_token(tokens[:end]) for end in range(len(self.prompt), len(tokens)))


class Bench:
    """Steps an engine by hand."""

    def __init__(self, pages=512, step_tokens=64, groups="full", states=64, overlap=None):
        self.runner = FakeRunner(layout_of(groups, pages, states), overlap)
        self.engine = Engine(self.runner, step_tokens)
        self.loop = asyncio.new_event_loop()
        self.tasks = {}

    def add(self, job):
        self.tasks[job] = self.loop.create_task(self.engine.complete(job))
        return job

    def settle(self):
        self.loop.run_until_complete(asyncio.sleep(0))

    def step(self):
        self.settle()
        if not self.engine.is_idle:
            self.engine.step()
        self.settle()

    def finish(self):
        for _ in range(20_000):
            if all(task.done() for task in self.tasks.values()):
                return
            self.step()
        raise AssertionError("no progress")
