"""What a model with sliding windows or recurrent layers recomputes, and what it holds."""

import random

import pytest

from forkwright.protocol.step import PAGE_TOKENS
from forkwright.radix import Namespace, window_span
from tests.runtime.fake_model import WINDOW_TOKENS, Continuation

each_group = pytest.mark.parametrize("groups", ["window", "recurrent"])


def text(length, seed=0):
    return random.Random(seed).choices(range(10, 1000), k=length)


def run(b, prompt, length=1, checkpoints=(), **options):
    job = b.add(Continuation(prompt, length, **options))
    job.sequence.checkpoints.update(checkpoints)
    b.finish()
    b.engine.release(job.sequence)
    assert job.finished
    assert job.is_right()
    return job.sequence


class Rewinding(Continuation):
    """Takes back some of its tokens a few times, as a grammar does when a value fails a check."""

    def __init__(self, prompt, length, rng):
        super().__init__(prompt, length, drafts=rng.random() < 0.5)
        self.rng, self.left = rng, 3

    def commit(self, outputs):
        super().commit(outputs)
        tokens = self.sequence.tokens
        if outputs and self.left and self.rng.random() < 0.03:
            self.left -= 1
            del tokens[self.rng.randint(len(self.prompt), len(tokens)) :]
            self.sequence.wanted_from, self.sequence.draft = len(tokens) - 1, []


@each_group
def test_the_next_turn_and_the_same_prompt_recompute_nothing(bench, groups):
    b = bench(groups=groups)
    first = run(b, text(300), 200)
    assert run(b, first.tokens + text(10)).computed_tokens == 1 + 10
    assert run(b, text(300)).computed_tokens == 1


@each_group
def test_an_unforeseen_divergence_is_recomputed_once(bench, groups):
    b = bench(groups=groups)
    counts = [run(b, text(205) + text(200, seed)).computed_tokens for seed in (1, 2, 3)]
    assert counts[:2] == [405, 405]
    assert counts[2] < 200 + PAGE_TOKENS  # The page of the divergence may have lost its window page.


@each_group
def test_a_divergence_that_is_asked_for_is_not_recomputed(bench, groups):
    b = bench(groups=groups)
    run(b, text(205) + text(200, 1), checkpoints=[205])
    assert run(b, text(205) + text(200, 2)).computed_tokens == 200


@each_group
def test_prompts_that_diverge_behind_a_checkpoint_recompute_together(bench, groups):
    b = bench(groups=groups)
    run(b, text(205) + text(200, 1))
    jobs = [b.add(Continuation(text(205) + text(3, seed), 1)) for seed in range(2, 10)]
    b.finish()
    assert sum(job.sequence.computed_tokens for job in jobs) < 205 + 8 * PAGE_TOKENS


@each_group
def test_a_long_prompt_leaves_periodic_checkpoints(bench, groups):
    b = bench(groups=groups, step_tokens=256)
    run(b, text(1500))
    assert run(b, [*text(1500)[:1100], 1]).computed_tokens == 1101 - 1024


@each_group
def test_rejected_drafts_cost_no_more_than_with_full_attention(bench, groups):
    counts = [
        run(bench(groups=each), text(40), 100, drafts=True).computed_tokens for each in ("full", groups)
    ]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("groups", ["window", "recurrent", "window and recurrent"])
@pytest.mark.parametrize("seed", range(6))
def test_rewinds_of_any_length(bench, groups, seed):
    rng = random.Random(seed)
    b = bench(rng.choice([20, 100]), rng.choice([5, 64]), groups, states=rng.choice([2, 30]))
    jobs = [b.add(Rewinding(text(40) + text(rng.randrange(3)), 150, rng)) for _ in range(4)]
    b.finish()
    assert all(job.finished and job.is_right() for job in jobs)
    assert min(job.left for job in jobs) < 3


def test_pages_behind_the_window_are_freed(bench):
    b = bench(groups="window")
    job, pool, most = b.add(Continuation(text(900), 100)), b.engine.scheduler.cache.windows.pool, 0
    while not job.finished:
        b.step()
        most = max(most, pool.in_use)
    assert most <= window_span(WINDOW_TOKENS, 64)
    assert (pool.in_use + pool.cached) * PAGE_TOKENS < 250


def test_short_branches_do_not_evict_their_prompts_checkpoint(bench):
    b = bench(groups="recurrent", states=6)
    run(b, text(500))
    for seed in range(1, 30):
        first = run(b, text(500) + text(3, seed))
        run(b, first.tokens + text(2))
        assert first.computed_tokens <= 4


@each_group
def test_a_forgotten_namespace_leaves_nothing(bench, groups):
    b = bench(groups=groups)
    run(b, text(7), 3)
    run(b, text(100), 3)
    b.engine.evict(Namespace())
    assert b.engine.stats().cache_bytes == 0
