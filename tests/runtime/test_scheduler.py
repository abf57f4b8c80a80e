"""The engine and its scheduler, over a runner whose next token is a hash of all that it reads from pages."""

import random
from itertools import pairwise

import pytest

from forkwright.protocol.step import DEVICE_OVERLAP, Overlap
from forkwright.runtime.engine.waiting import MAX_OVERTAKEN, WINDOW
from tests.runtime.fake_model import GROUPS, Continuation


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize(
    "overlap", [Overlap(), DEVICE_OVERLAP, Overlap(3)], ids=["serial", "device", "pipeline"]
)
@pytest.mark.parametrize("seed", range(8))
def test_random_arrivals_forks_and_cancellations(bench, seed, groups, overlap):
    rng = random.Random(seed)
    step_tokens = rng.choice([1, 7, 32, 256])
    b = bench(
        rng.choice([9, 12, 40]), step_tokens, groups, states=rng.choice([2, 4, 30, 60]), overlap=overlap
    )
    for _ in range(120):
        jobs = list(b.tasks)
        stem = (
            rng.choice(jobs).sequence.tokens[: rng.choice([17, 48, 80])]
            if jobs and rng.random() < 0.7
            else []
        )
        for _ in range(rng.choice([0, 0, 0, 1, 4])):
            prompt = stem + rng.choices(range(3), k=rng.randrange(not stem, 16))
            habits = {"drafts": rng.random() < 0.3, "rewinds": rng.sample(range(30), 2)}
            b.add(Continuation(prompt, rng.randint(1, 30), rng.choice([0, 0, 1]), **habits))
        if jobs and rng.random() < 0.2:
            b.tasks[rng.choice(jobs)].cancel()
        b.step()
    b.finish()
    assert all(job.is_right() and (task.cancelled() or job.finished) for job, task in b.tasks.items())
    assert all(0 < sum(len(chunk.tokens) for chunk in plan.chunks) <= step_tokens for plan in b.runner.plans)


@pytest.mark.parametrize("groups", GROUPS)
def test_a_prefix_that_arrives_many_times_at_once_is_computed_once(bench, groups):
    b = bench(groups=groups)
    jobs = [b.add(Continuation([7] * 1000 + [100 + index], 1)) for index in range(32)]
    b.finish()
    assert sum(job.sequence.computed_tokens for job in jobs) == 1000 + 32
    assert b.engine.stats().page_copies <= 31


@pytest.mark.parametrize("groups", GROUPS)
def test_on_a_device_each_step_takes_its_tokens_from_the_one_before(bench, groups):
    b = bench(groups=groups, overlap=DEVICE_OVERLAP)
    jobs = [b.add(Continuation([index], 20)) for index in range(4)]
    b.finish()
    assert len(b.runner.plans) == 21
    later = b.add(Continuation(jobs[0].sequence.tokens, 1))
    b.finish()
    assert later.sequence.cached_tokens == 20


def test_a_pipelines_stages_get_different_sequences(bench):
    b = bench(overlap=Overlap(2))
    for index in range(6):
        b.add(Continuation([index], 20))
    b.finish()
    halves = [{chunk.pages[0] for chunk in plan.chunks} for plan in b.runner.plans[4:30]]
    assert all(len(one) == 3 and one.isdisjoint(other) for one, other in pairwise(halves))


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill(bench):
    b = bench()
    b.add(Continuation([1], 1))
    stream = b.add(Continuation([2], 100))
    b.step()
    b.add(Continuation([3] * 4000, 1, priority=-1))
    for _ in range(50):
        b.step()
    assert len(stream.sequence.tokens) == 52


def test_a_short_prompt_does_not_wait_behind_a_backlog_of_long_ones(bench):
    b = bench()
    for token in range(WINDOW + 1):
        b.add(Continuation([token] * 100, 1))
    b.step()
    short = b.add(Continuation([1000] * 20, 1))
    b.step()
    assert short.finished


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(bench):
    b = bench()
    long = b.add(Continuation([1] * 640, 1))
    for step in range(21):
        for index in range(4):
            b.add(Continuation([100 + 4 * step + index] * 16, 1))
        b.step()
    assert long.finished


def test_cached_prefixes_go_first_but_nobody_starves(bench):
    b = bench(step_tokens=1)
    b.add(Continuation([1] * 40, 1))
    b.finish()
    cold = b.add(Continuation([2], 1))
    for step in range(MAX_OVERTAKEN + 1):
        assert not cold.finished
        b.add(Continuation([1] * 40 + [step], 1))
        b.step()
    assert cold.finished


def test_lower_priority_numbers_go_first(bench):
    b = bench(step_tokens=1)
    late, early = b.add(Continuation([1], 1, priority=5)), b.add(Continuation([2], 1, priority=-5))
    b.step()
    assert (early.finished, late.finished) == (True, False)


def test_parked_pages_yield_to_work(bench):
    b = bench(pages=5)
    for token in range(3):
        job = b.add(Continuation([token] * 60, 4))
        b.finish()
        assert job.finished
    assert b.engine.stats().preemptions == 0


@pytest.mark.parametrize("method", ["logits_request", "commit"])
def test_a_job_that_fails_takes_no_other_with_it(bench, method):
    b = bench()
    bad, good = b.add(Continuation([1, 2], 5)), b.add(Continuation([3, 4], 5))
    setattr(bad, method, lambda _: 1 / 0)
    b.finish()
    assert isinstance(b.tasks[bad].exception(), ZeroDivisionError)
    assert good.finished
    assert good.is_right()


def test_the_engine_outlives_a_failed_step(bench, monkeypatch):
    b = bench()
    lost = b.add(Continuation([1, 2], 5))
    with monkeypatch.context() as patch:
        patch.setattr(b.runner, "forward", lambda plan: 1 / 0)
        b.finish()
    later = b.add(Continuation([1, 2], 5))
    b.finish()
    assert isinstance(b.tasks[lost].exception(), ZeroDivisionError)
    assert later.is_right()
