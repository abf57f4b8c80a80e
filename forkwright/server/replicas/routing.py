"""Which replica gets a prompt: the one that has its prefix, unless that has too much to do already.

The router asks replicas nothing. It remembers what it has sent to each, as far as their pools could hold it.
"""

from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping
from itertools import count, takewhile

import msgspec

from forkwright.protocol import operations as ops

BLOCK_BYTES = 64
"""About a page of English text, and exactly a page of token ids."""
_MOST_BLOCKS = 2**14
"""Of one prompt. Its first megabyte says well enough where it belongs."""
_LONG_BLOCKS = 16
"""A prompt with fewer new blocks is placed by load. A longer one is placed by room, as it may come again."""

_WINDOW = 256
_FAIR_SHARES = 1.2
_SLACK = 6
"""No replica gets more than 1.2 times its share, and 6 more, of the open sessions or of the latest 256."""

BlockHashes = list[int]
"""A hash of each of a prompt's prefixes, block by block."""


def trail_of_tokens(namespace: Hashable, tokens: Iterable[int]) -> BlockHashes:
    return _trail(namespace, _packed(tokens))


def trail_of_edits(options: ops.SessionOptions, edits: Iterable[ops.Edit]) -> BlockHashes:
    return _trail((options.adapter, options.cache_salt), b"".join(map(_content, edits)))


def _trail(namespace: Hashable, content: bytes) -> BlockHashes:
    latest = hash(namespace)
    starts = range(0, len(content), BLOCK_BYTES)[:_MOST_BLOCKS]
    return [latest := hash((latest, content[start : start + BLOCK_BYTES])) for start in starts]


def _content(edit: ops.Edit) -> bytes:
    """The same however the text is split between edits."""
    match edit:
        case ops.Append(text=text):
            return text.encode()
        case ops.AppendTokens(token_ids=tokens):
            return _packed(tokens)
        case ops.BeginTurn(role=role):
            return role.encode()
        case ops.AddMessage(role=role, content=content):
            return (role + content).encode()
        case ops.DeclareTools(tools=tools):
            return msgspec.json.encode(tools, enc_hook=str.__str__)
    return b""


def _packed(tokens: Iterable[int]) -> bytes:
    return array("I", [token % 2**32 for token in tokens]).tobytes()


class _Memory:
    """The blocks that one replica probably has, each with the time of its last use, oldest first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: OrderedDict[int, int] = OrderedDict()

    def missing(self, trail: BlockHashes) -> int:
        return len(trail) - len(list(takewhile(self._blocks.__contains__, trail)))

    def dearness(self, blocks: int) -> tuple[int, int]:
        """Of room for more blocks: how fresh that is which they would evict, and else how full it is."""
        room = self._capacity - len(self._blocks)
        return (0, -room) if blocks <= room else (next(iter(self._blocks.values()), 0), 0)

    def add(self, trail: BlockHashes, time: int) -> None:
        for block in reversed(trail):  # As in the pool, a prefix is evicted from its far end.
            self._blocks[block] = time
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)


class Router:
    def __init__(self) -> None:
        self._memories: dict[int, _Memory] = {}
        self._latest: deque[int] = deque(maxlen=_WINDOW)
        self._clock = count(1)

    def join(self, replica: int, pages: int) -> None:
        """With an empty pool. Shares are counted afresh, or it would get everything until it caught up."""
        self._memories[replica] = _Memory(pages)
        self._latest.clear()

    def choose(self, trail: BlockHashes, loads: Mapping[int, int]) -> int:
        """Among the replicas in `loads`, which says how many sessions each has."""
        shares = Counter(self._latest)
        able = _within_bound(loads)
        fair = _within_bound({replica: shares[replica] for replica in loads})
        missing = {replica: self._memories[replica].missing(trail) for replica in sorted(able & fair or able)}
        least = min(missing.values())
        # A head start that is small beside the rest, as a system prompt's is, must not draw everything.
        near = [replica for replica, blocks in missing.items() if blocks <= 1.5 * least + 2]
        if least >= _LONG_BLOCKS:
            return min(near, key=lambda replica: (self._memories[replica].dearness(least), loads[replica]))
        return min(near, key=lambda replica: (loads[replica], shares[replica]))

    def record(self, replica: int, trail: BlockHashes) -> None:
        self._memories[replica].add(trail, next(self._clock))
        self._latest.append(replica)


def _within_bound(counts: Mapping[int, int]) -> set[int]:
    bound = _FAIR_SHARES * (sum(counts.values()) + 1) / len(counts) + _SLACK
    return {replica for replica, count in counts.items() if count + 1 <= bound}
