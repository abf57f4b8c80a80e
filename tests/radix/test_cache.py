from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from forkwright.protocol.step import PAGE_TOKENS, CacheLayout, Pools
from forkwright.radix import Namespace, RadixCache, common_length, pages_for

NAMESPACES = [Namespace(), Namespace(salt="tenant"), Namespace(adapter="tenant")]
runs = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 20)), min_size=1, max_size=4)
token_lists = runs.map(lambda pairs: [token for token, times in pairs for _ in range(times)])


def new_cache(pages, host_pages=0):
    return RadixCache(CacheLayout(Pools(pages, 0, 0), Pools(host_pages, 0, 0)), step_tokens=256)


def compute(cache, tokens, namespace=NAMESPACES[0]):
    table = cache.acquire(namespace, cache.match(namespace, tokens, len(tokens) - 1))
    cache.reserve(table, len(tokens))
    cache.commit(table, tokens, len(tokens))
    return table, cache.take_copies()


def cached(cache, tokens):
    return cache.match(NAMESPACES[0], tokens, len(tokens)).length


def test_a_match_is_exact_to_the_token():
    cache = new_cache(8)
    compute(cache, list(range(40)))
    assert [cached(cache, [*range(length), -1]) for length in range(41)] == list(range(41))


def test_the_first_branch_appends_in_place_and_the_next_copies_one_page():
    cache = new_cache(8)
    trunk, _ = compute(cache, list(range(20)))
    first, first_plan = compute(cache, [*range(20), 100])
    second, second_plan = compute(cache, [*range(20), 200])
    assert (first_plan.page_copies, first.pages) == ([], trunk.pages)
    assert second_plan.page_copies == [(trunk.pages[1], second.pages[1])]
    assert cache.pool.in_use == 3


def test_the_least_recently_used_is_evicted_from_its_end():
    cache = new_cache(4)
    old, new = [1] * 32, [2] * 32
    for tokens in (new, old):
        cache.release(compute(cache, tokens)[0])
    cache.release(cache.acquire(NAMESPACES[0], cache.match(NAMESPACES[0], new, 32)))
    compute(cache, [3] * 16)
    assert (cached(cache, old), cached(cache, new)) == (16, 32)


def test_evicted_pages_go_to_the_host_and_come_back_on_a_hit():
    cache = new_cache(3, host_pages=4)
    for token in (1, 2):
        table, plan = compute(cache, [token] * 40)
        cache.release(table)
    assert [move[1:] for move in plan.page_moves] == [(2, 3), (1, 4), (0, 5)]
    assert (cached(cache, [1] * 40), cached(cache, [2] * 40)) == (40, 40)
    table, plan = compute(cache, [1] * 41)
    assert sorted(table.pages) == [0, 1, 2]
    assert [move.source for move in plan.page_moves if move.source >= 3] == [5, 4, 3]
    assert cached(cache, [2] * 40) == 40


def test_a_full_host_drops_its_oldest_leaves():
    cache = new_cache(2, host_pages=3)
    for token in (1, 2, 3):
        cache.release(compute(cache, [token] * 32)[0])
    assert [cached(cache, [token] * 32) for token in (1, 2, 3)] == [16, 32, 32]


def test_a_page_computed_again_inherits_what_followed_it_on_the_host():
    cache = new_cache(3, host_pages=8)
    for token in (1, 2):
        cache.release(compute(cache, [token] * 48)[0])
    table = cache.acquire(NAMESPACES[0], cache.match(NAMESPACES[0], [], 0))
    cache.reserve(table, 16)
    cache.commit(table, [1] * 16, 16)
    match = cache.match(NAMESPACES[0], [1] * 48, 48)
    assert (match.length, match.nodes[0]) == (48, table.nodes[0])


class CacheAgainstNaiveModel(RuleBasedStateMachine):
    """Checks the cache against a fake KV store, whose slots record the prefix that produced them."""

    pages = 12
    host_pages = 0

    def __init__(self):
        super().__init__()
        self.cache = new_cache(self.pages, self.host_pages)
        self.store = {}
        self.live = []
        self.history = []
        self.may_have_evicted = False

    @rule(namespace=st.sampled_from(NAMESPACES), tokens=token_lists, data=st.data())
    def start(self, namespace, tokens, data):
        if self.history and data.draw(st.booleans()):
            earlier = data.draw(st.sampled_from(self.history))[1]
            tokens = earlier[: data.draw(st.integers(0, len(earlier)))] + tokens
        match = self.cache.match(namespace, tokens, len(tokens))
        seen = [common_length(tokens, other) for space, other in self.history if space == namespace]
        held = [common_length(tokens, other) for table, other in self.live if table.namespace == namespace]
        assert max(held, default=0) <= match.length <= max(seen, default=0)
        assert self.may_have_evicted or match.length == max(seen, default=0)
        self.live.append((self.cache.acquire(namespace, match), tokens[: match.length]))

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def step(self, data):
        """Several tables grow at once, and each keeps only some of what it computed, or rolls back."""
        work = []
        for table, tokens in self.live:
            grown = tokens + data.draw(token_lists)
            if data.draw(st.booleans()) and self.cache.has_room(table, len(grown)):
                self.cache.reserve(table, len(grown))
                self.may_have_evicted |= self.cache.pool.available == self.cache.pool.cached
                work.append((table, tokens, grown))
        plan = self.cache.take_copies()
        for *_, source, destination in [*plan.page_moves, *plan.page_copies]:
            for slot in range(PAGE_TOKENS):
                self.store[destination, slot] = self.store.get((source, slot))
        for table, tokens, grown in work:
            assert max(table.pages) < self.pages
            for position in range(len(tokens), len(grown)):
                self.store[self.slot(table, position)] = table.namespace, grown[: position + 1]
        for table, tokens, grown in work:
            tokens[:] = grown[: len(grown) - data.draw(st.integers(0, len(grown)))]
            self.cache.commit(table, tokens, len(tokens))
            self.history.append((table.namespace, list(tokens)))

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def release(self, data):
        table, _ = self.live.pop(data.draw(st.integers(0, len(self.live) - 1)))
        self.cache.release(table)
        self.cache.release(table)

    @invariant()
    def every_table_reads_its_own_prefix(self):
        for table, tokens in self.live:
            assert len(table.pages) == pages_for(len(tokens))
            for position in range(len(tokens)):
                assert self.store[self.slot(table, position)] == (table.namespace, tokens[: position + 1])

    @invariant()
    def pages_in_use_are_those_of_live_tables(self):
        held = {page for table, _ in self.live for page in table.pages if page < self.pages}
        assert self.cache.pool.in_use == len(held)

    def teardown(self):
        for table, _ in self.live:
            self.cache.release(table)
        for namespace in NAMESPACES:
            self.cache.forget(namespace)
        assert (self.cache.pool.in_use, self.cache.pool.cached) == (0, 0)

    @staticmethod
    def slot(table, position):
        return table.pages[position // PAGE_TOKENS], position % PAGE_TOKENS


class RoomyCacheAgainstNaiveModel(CacheAgainstNaiveModel):
    pages = 4096


class TieredCacheAgainstNaiveModel(CacheAgainstNaiveModel):
    pages = 7
    host_pages = 5


TestTieredCache = TieredCacheAgainstNaiveModel.TestCase
TestTightCache = CacheAgainstNaiveModel.TestCase
TestRoomyCache = RoomyCacheAgainstNaiveModel.TestCase
for case in (TestTightCache, TestRoomyCache, TestTieredCache):
    case.settings = settings(max_examples=40, stateful_step_count=25)
