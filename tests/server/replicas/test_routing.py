import random
from collections import Counter, deque

import pytest

from forkwright.protocol.operations import (
    AddMessage,
    Append,
    AppendTokens,
    BeginTurn,
    EndTurn,
    SessionOptions,
)
from forkwright.server.replicas.routing import Router, hash_edits, hash_tokens


def tokens_of(pages, seed):
    return random.Random(seed).choices(range(50_000), k=16 * pages)


def router_of(replicas, pages=10_000):
    router = Router()
    for replica in range(replicas):
        router.join(replica, pages)
    return router


def route(router, prompts, replicas=2, at_once=1):
    running, chosen = deque(maxlen=at_once - 1), []
    for prompt in prompts:
        hashes = hash_tokens(None, prompt)
        chosen.append(router.choose(hashes, {replica: running.count(replica) for replica in range(replicas)}))
        router.record(chosen[-1], hashes)
        running.append(chosen[-1])
    return chosen


@pytest.mark.parametrize("at_once", [1, 8, 64])
@pytest.mark.parametrize("system_pages", [0, 10])
def test_long_prefixes_are_spread_evenly_and_then_routed_to_their_replica(at_once, system_pages):
    system, documents = tokens_of(system_pages, "system"), random.Random(0).choices(range(8), k=400)
    prompts = [system + tokens_of(40, each) + tokens_of(1, 100 + n) for n, each in enumerate(documents)]
    chosen = route(router_of(2, pages=220), prompts, at_once=at_once)
    homes = [home for home, _ in Counter(zip(documents, chosen, strict=True)).most_common(8)]
    assert Counter(replica for _, replica in homes) == {0: 4, 1: 4}
    assert sum(pair in homes for pair in zip(documents, chosen, strict=True)) >= 390


@pytest.mark.parametrize("replicas", [2, 3, 8])
@pytest.mark.parametrize("at_once", [1, 32])
def test_one_hot_prefix_spreads_within_the_bound(replicas, at_once):
    prompts = [tokens_of(40, "hot") + tokens_of(1, number) for number in range(256)]
    shares = Counter(route(router_of(replicas), prompts, replicas, at_once))
    assert max(shares.values()) <= 1.2 * 256 / replicas + 6


def test_a_cached_prefix_wins_on_a_busier_replica_but_not_on_an_overloaded_one():
    router, hashes = router_of(2), hash_tokens(None, tokens_of(40, 0))
    router.record(1, hashes)
    assert [router.choose(hashes, {0: 0, 1: load}) for load in (8, 20)] == [1, 0]


def test_short_new_prompts_go_to_the_least_busy():
    assert router_of(3).choose(hash_tokens(None, [1, 2, 3]), {0: 2, 1: 1, 2: 2}) == 1


def test_a_conversation_stays_where_its_earlier_turns_are():
    history = tokens_of(100, 0)
    assert len(set(route(router_of(2), [history[: 16 * pages] for pages in range(20, 101, 10)]))) == 1


def test_a_restarted_replica_is_assumed_to_have_an_empty_cache():
    router, hashes = router_of(2), hash_tokens(None, tokens_of(10, 0))
    router.record(1, hashes)
    assert router.choose(hashes, {0: 0, 1: 1}) == 1
    router.join(1, 10_000)
    assert router.choose(hashes, {0: 0, 1: 1}) == 0


def test_salts_and_adapters_share_no_prefix():
    spaces = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"adapter": "a"}]
    all_hashes = [hash_edits(SessionOptions(**space), [Append(0, "text " * 100)]) for space in spaces]
    assert len({block for hashes in all_hashes for block in hashes}) == sum(map(len, all_hashes))


def test_a_prompt_is_the_same_by_any_route():
    text, options = "words " * 100, SessionOptions()
    pieces = [BeginTurn(0, "user"), Append(0, text[:7]), Append(0, text[7:]), EndTurn(0)]
    assert hash_edits(options, pieces) == hash_edits(options, [AddMessage(3, "user", text)])


def test_token_ids_out_of_range_are_left_for_the_engine_to_refuse():
    assert len(hash_edits(SessionOptions(), [AppendTokens(0, (-1, 2**70))])) == 1
