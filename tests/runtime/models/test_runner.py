"""The runner's side of the step contract, and the same answer in any batch."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import Chunk, LogitBias, LogitsRequest, StepPlan, TokenSamplingParams
from tests.polling import eventually
from tests.runtime.models.support import SMALL_MODEL, load, logprobs, save_tiny


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), torch.bfloat16)


def request_for(key):
    return LogitsRequest(
        TokenSamplingParams(key, temperature=0.9, top_p=0.95), logprob=True, targets=[7], top=3
    )


def answer_alone(runner, tokens, key):
    runner.forward(StepPlan([Chunk(tokens, 0, list(range(16)))], [len(tokens) - 1], []))
    return runner.sample([request_for(key)])[0]


def answer_in_a_crowd(runner, prefix, endings, rng):
    """Compute the prefix once, then its branches in random pieces, in random company and in random pages."""
    free = rng.sample(range(runner.cache_layout.pages.full), runner.cache_layout.pages.full)
    shared = [free.pop() for _ in range(len(prefix) // 16 + 1)]
    runner.forward(StepPlan([Chunk(prefix, 0, shared)], [], []))
    runner.sample([])
    tables = [shared[:-1] + [free.pop() for _ in range(4)] for _ in endings]
    copies = [(shared[-1], table[len(shared) - 1]) for table in tables]
    done, answers = dict.fromkeys(range(len(endings)), 0), {}
    while done:
        chunks, rows, finished = [], [], []
        for branch in rng.sample(list(done), rng.randint(1, len(done))):
            piece = endings[branch][done[branch] : done[branch] + rng.randint(1, 8)]
            chunks.append(Chunk(piece, len(prefix) + done[branch], tables[branch]))
            done[branch] += len(piece)
            if done[branch] == len(endings[branch]):
                del done[branch]
                rows.append(sum(len(chunk.tokens) for chunk in chunks) - 1)
                finished.append(branch)
        runner.forward(StepPlan(chunks, rows, copies))
        answers |= zip(finished, runner.sample([request_for(branch) for branch in finished]), strict=True)
        copies = []
    return [answers[branch] for branch in range(len(endings))]


def branches(rng, count):
    return rng.choices(range(101), k=75), [
        rng.choices(range(101), k=rng.randint(1, 20)) for _ in range(count)
    ]


@pytest.mark.parametrize(
    "options", [{}, {"quantize": "int8"}, {"quantize": "int4", "kv_cache_dtype": "int8"}]
)
def test_answers_are_identical_in_any_batch(tiny, options):
    rng = random.Random(0)
    prefix, endings = branches(rng, 32)
    single = load(tiny, threads=1, **options)
    expected = [answer_alone(single, prefix + ending, key) for key, ending in enumerate(endings)]
    for threads in (1, 2, 7):
        assert answer_in_a_crowd(load(tiny, threads=threads, **options), prefix, endings, rng) == expected


def test_answers_of_a_real_model_are_identical_in_any_batch():
    rng, runner = random.Random(1), load(SMALL_MODEL)
    prefix, endings = branches(rng, 8)
    expected = [answer_alone(runner, prefix + ending, key) for key, ending in enumerate(endings)]
    assert answer_in_a_crowd(runner, prefix, endings, rng) == expected


def test_sharing_can_be_switched_off_and_changes_no_answer(tiny):
    prefix, endings = branches(random.Random(5), 12)
    runner = load(tiny, kernels="cpu")
    together = answer_in_a_crowd(runner, prefix, endings, random.Random(6))
    runner.shares_prefixes = False
    assert answer_in_a_crowd(runner, prefix, endings, random.Random(6)) == together


def test_the_reference_agrees_on_forks_and_page_copies(tiny):
    prefix, endings = branches(random.Random(2), 12)
    ours, theirs = (
        answer_in_a_crowd(load(tiny, kernels=kernels), prefix, endings, random.Random(3))
        for kernels in ("cpu", "reference")
    )
    assert [answer.token for answer in ours] == [answer.token for answer in theirs]
    assert [answer.logprob for answer in ours] == pytest.approx(
        [answer.logprob for answer in theirs], abs=2e-3
    )


def test_runners_work_side_by_side_on_other_threads(tiny):
    tokens = random.Random(4).choices(range(101), k=400)
    runners = [load(tiny, threads=3) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda runner: logprobs(runner, tokens, 2), runners))
    assert all(torch.equal(result, logprobs(runners[0], tokens)) for result in results)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_step_that_is_never_answered_still_writes_its_pages(tiny, kernels):
    runner = load(tiny, kernels=kernels)
    runner.forward(StepPlan([Chunk([1, 2, 3], 0, [20])], [2], []))
    runner.forward(StepPlan([], [], [(20, 21)]))
    runner.forward(StepPlan([Chunk([4], 3, [21])], [0], []))
    (answer,) = runner.sample([request_for(0)])
    assert answer.logprob == pytest.approx(answer_alone(runner, [1, 2, 3, 4], 0).logprob, abs=1e-5)


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (StepPlan([Chunk([101], 0, [0])], [], []), "token"),
        (StepPlan([Chunk([-1], 0, [0])], [], []), "token"),
        (StepPlan([Chunk([1], 0, [256])], [], []), "page"),
        (StepPlan([Chunk([1], 16, [0])], [], []), "position"),
        (StepPlan([Chunk([1], 0, [0], adapter=1)], [], []), "adapter"),
        (StepPlan([Chunk([1], 0, [0])], [1], []), "logit row"),
        (StepPlan([], [], [(0, 256)]), "page"),
        (StepPlan([Chunk([1] * 257, 0, list(range(17)))], [], []), "step_tokens"),
    ],
)
def test_a_wrong_plan_is_refused_and_the_runner_carries_on(tiny, plan, cause):
    runner = load(tiny)
    with pytest.raises(EngineError, match=cause):
        runner.forward(plan)
    assert answer_alone(runner, [1], 0).token >= 0


@pytest.mark.parametrize(
    "requests",
    [
        [],
        [LogitsRequest(targets=[101])],
        [LogitsRequest(TokenSamplingParams(0, bias=LogitBias.of({-1: 1.0})))],
        [LogitsRequest(TokenSamplingParams(0, mask=torch.zeros(3, dtype=torch.int32).numpy()))],
    ],
)
def test_wrong_requests_are_refused_and_the_runner_carries_on(tiny, requests):
    runner = load(tiny)
    runner.forward(StepPlan([Chunk([1], 0, [0])], [0], []))
    with pytest.raises(EngineError):
        runner.sample(requests)
    assert answer_alone(runner, [1], 0).token >= 0


def new_threads(tiny):
    before = set(threading.enumerate())
    return load(tiny, threads=3), [thread for thread in threading.enumerate() if thread not in before]


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux reports a thread's status")
def test_workers_sleep_when_idle(tiny):
    runner, workers = new_threads(tiny)
    logprobs(runner, list(range(100)))
    threads = [psutil.Process(worker.native_id) for worker in workers]
    eventually(lambda: [thread.status() for thread in threads] == [psutil.STATUS_SLEEPING] * 2)


def test_workers_end_on_close(tiny):
    runner, workers = new_threads(tiny)
    assert len(workers) == 2
    logprobs(runner, list(range(100)))
    runner.close()
    runner.close()
    assert not any(worker.is_alive() for worker in workers)
    with pytest.raises(EngineError, match="closed"):
        answer_alone(runner, [1], 0)


def test_workers_end_when_a_runner_is_dropped(tiny):
    runner, workers = new_threads(tiny)
    del runner
    gc.collect()
    for worker in workers:
        worker.join(timeout=60)
        assert not worker.is_alive()


def test_the_pool_takes_memory_only_as_it_is_used_and_gives_it_back(tiny):
    def resident():
        return psutil.Process().memory_info().rss

    load(tiny).close()
    gc.collect()
    start, runner = resident(), load(tiny, kv_cache_tokens=2**19)
    assert resident() - start < 50e6
    runner.forward(StepPlan([], [], [(0, page) for page in range(1, runner.cache_layout.pages.full)]))
    assert resident() - start > 200e6
    runner.close()
    assert resident() - start < 50e6
