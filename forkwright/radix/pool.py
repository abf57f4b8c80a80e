"""A cache group's page numbers: reference counts, eviction, and moves to and from host memory."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, Protocol, TypeVar

from forkwright.protocol.step import CacheKind, CacheLayout, PageMove


class PageHolder(Protocol):
    page: int

    @property
    def is_cached(self) -> bool:
        """Whether the page stays, until it is evicted, once nothing refers to it."""


Holder = TypeVar("Holder", bound=PageHolder)


class _Tier(Generic[Holder]):
    """The pages in one memory. Freed ones are reused first, so that memory is committed only as needed."""

    def __init__(self, pages: range) -> None:
        self.pages = pages
        self.unused: OrderedDict[Holder, None] = OrderedDict()
        """Cached pages without references, the least recently used first."""
        self.references: dict[int, int] = {}
        self._freed: list[int] = []

    @property
    def free_count(self) -> int:
        return len(self.pages) - len(self.references)

    @property
    def available_count(self) -> int:
        return self.free_count + len(self.unused)

    def allocate(self, references: int) -> int:
        page = self._freed.pop() if self._freed else self.pages[len(self.references)]
        self.references[page] = references
        return page

    def free(self, holder: Holder) -> int:
        """Returns the reference count that the page had."""
        self.unused.pop(holder, None)
        self._freed.append(holder.page)
        return self.references.pop(holder.page)


def least_recently_used(unused: Iterable[Holder]) -> Holder:
    return next(iter(unused))


class PagePool(Generic[Holder]):
    """An evicted page goes to host memory if there is any. `on_drop` hears of each page that is given up."""

    def __init__(
        self,
        layout: CacheLayout,
        kind: CacheKind,
        on_drop: Callable[[Holder], None],
        choose_victim: Callable[[Iterable[Holder]], Holder] = least_recently_used,
    ) -> None:
        self.kind = kind
        self.total = layout.pages[kind]
        self.moves: list[PageMove] = []
        """Copies to and from host memory, which must run in order before the next step."""
        self._device: _Tier[Holder] = _Tier(range(self.total))
        self._host: _Tier[Holder] = _Tier(range(self.total, self.total + layout.host_pages[kind]))
        self._on_drop = on_drop
        self._choose_victim = choose_victim

    @property
    def cached(self) -> int:
        return len(self._device.unused)

    @property
    def available(self) -> int:
        return self._device.available_count

    @property
    def in_use(self) -> int:
        return self.total - self.available

    def is_on_host(self, holder: Holder) -> bool:
        return holder.page >= self.total

    def references(self, holder: Holder) -> int:
        return self._tier_of(holder).references[holder.page]

    def is_unused(self, holder: Holder) -> bool:
        return holder in self._tier_of(holder).unused

    def allocate(self) -> int:
        """A page on the device, with one reference. One must be available."""
        self._ensure_free_page(self._device)
        return self._device.allocate(references=1)

    def retain(self, holder: Holder) -> None:
        tier = self._tier_of(holder)
        tier.references[holder.page] += 1
        tier.unused.pop(holder, None)

    def release(self, holder: Holder) -> None:
        tier = self._tier_of(holder)
        assert tier.references[holder.page]
        tier.references[holder.page] -= 1
        if tier.references[holder.page]:
            return
        if holder.is_cached:
            tier.unused[holder] = None
        else:
            self._on_drop(holder)
            tier.free(holder)

    def restore(self, holder: Holder) -> None:
        """Bring a referenced page back from host memory, if it is there."""
        if self.is_on_host(holder):
            self._move(holder, self._device)

    def drop(self, holder: Holder) -> None:
        """Stop caching a page. It is freed now, or with its last reference."""
        self._on_drop(holder)
        if self.is_unused(holder):
            self._tier_of(holder).free(holder)

    def _tier_of(self, holder: Holder) -> _Tier[Holder]:
        return self._device if holder.page < self.total else self._host

    def _ensure_free_page(self, tier: _Tier[Holder]) -> None:
        if tier.free_count:
            return
        victim = self._choose_victim(tier.unused)
        if tier is self._device and self._host.available_count:
            self._move(victim, self._host)
            self._host.unused[victim] = None
        else:
            self.drop(victim)

    def _move(self, holder: Holder, tier: _Tier[Holder]) -> None:
        self._ensure_free_page(tier)
        source = holder.page
        holder.page = tier.allocate(references=self._tier_of(holder).free(holder))
        self.moves.append(PageMove(self.kind, source, holder.page))
