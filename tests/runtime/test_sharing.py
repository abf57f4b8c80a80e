import pytest

import forkwright as fw


@fw.program
def ask(s, context, question="Go on", tokens=2):
    s += f"{context}\n{question}\n" + fw.gen("answer", max_tokens=tokens, ignore_eos=True)
    return s["answer"]


@fw.program
def fan_out(s, context, width, tokens=2):
    s += context
    return s.fork(width).map(lambda index: ask("", f"{index:02}", tokens), range(width))


def test_a_fork_computes_its_context_once(runtime, prose):
    before = runtime.stats()
    usage = runtime.run(fan_out(prose(1000), 32), cache_salt="fork").usage
    assert 1000 <= usage.computed_tokens <= 1000 + 32 * 6
    assert usage.cached_tokens >= 31 * 1000
    assert runtime.stats().page_copies - before.page_copies <= 32


def test_simultaneous_programs_compute_their_prefix_once(runtime, prose):
    before = runtime.stats()
    results = list(runtime.map([ask(prose(1000), f"{index:02}") for index in range(32)], cache_salt="map"))
    assert 1000 <= sum(result.usage.computed_tokens for result in results) <= 1000 + 32 * 6
    assert runtime.stats().page_copies - before.page_copies <= 32


def test_tenants_share_nothing(runtime, prose):
    cached = [runtime.run(ask(prose(30)), cache_salt=salt).usage.cached_tokens for salt in ("a", "b", "a")]
    assert cached[:2] == [0, 0]
    assert cached[2] >= 30


@pytest.fixture(scope="module")
def small(model_name):
    with fw.Runtime(model_name, device="cpu", kv_cache_tokens=128, prefix_cache=False) as runtime:
        yield runtime


def test_a_fork_wider_than_the_pool_finishes(small, prose):
    assert len(small.run(fan_out(prose(40), 24, tokens=6)).value) == 24
    assert small.stats().pages_in_use == 0


def test_without_the_prefix_cache_only_forks_share(small, prose):
    first, second = (small.run(fan_out(prose(40), 2)).usage for _ in range(2))
    assert first == second
    assert first.cached_tokens >= 40
    assert small.stats().pages_cached == 0


def test_an_idle_state_gives_up_its_pages_and_recomputes(small, prose):
    with small.state() as idle:
        idle.call(ask(prose(80)))
        assert small.stats().pages_in_use
        small.run(ask(prose(100, start=200)))
        idle += fw.gen("more", max_tokens=2)
        assert idle.details("more").usage.computed_tokens > 60


@pytest.mark.parametrize(("length", "tokens"), [(200, 1), (50, 500)])
def test_what_can_never_fit_is_refused(small, prose, length, tokens):
    with pytest.raises(fw.ContextLengthError, match="kv_cache_tokens"):
        small.run(ask(prose(length), tokens=tokens))
