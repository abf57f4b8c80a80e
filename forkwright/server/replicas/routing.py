"""Prefix-aware routing: a prompt goes to the replica that has its prefix cached, unless that is overloaded.

The router never queries replicas. It estimates each cache from the prompts that it has sent there.
"""

from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping
from itertools import count, takewhile

import msgspec
from xxhash import xxh3_128_digest

from forkwright.protocol import operations as ops
from forkwright.protocol.images import Image
from forkwright.protocol.transcript import Piece, Turn

BLOCK_BYTES = 64
"""About a page of English text, and exactly a page of token ids."""
_MAX_BLOCKS = 2**14
"""Only a prompt's first megabyte is hashed, which is enough to route it."""
_LONG_PROMPT_BLOCKS = 16
"""With this many uncached blocks, a prompt is worth caching, and is routed by eviction cost, not by load."""

_WINDOW = 256
_MAX_IMBALANCE = 1.2
_SLACK = 6
"""A replica gets at most 1.2 times the mean, plus 6, of the open sessions and of the last 256 routed."""

BlockHashes = list[int]
"""A hash of each of a prompt's prefixes, block by block."""


def hash_tokens(namespace: Hashable, tokens: Iterable[int]) -> BlockHashes:
    return _block_hashes(namespace, _packed(tokens))


def hash_edits(options: ops.SessionOptions, edits: Iterable[ops.Edit]) -> BlockHashes:
    return _block_hashes((options.adapter, options.cache_salt), b"".join(map(_content, edits)))


def _block_hashes(namespace: Hashable, content: bytes) -> BlockHashes:
    prefix_hash = hash(namespace)
    starts = range(0, len(content), BLOCK_BYTES)[:_MAX_BLOCKS]
    return [prefix_hash := hash((prefix_hash, content[start : start + BLOCK_BYTES])) for start in starts]


def _content(edit: ops.Edit) -> bytes:
    """The bytes to hash for an edit. Joined, they do not depend on how the text is split between edits."""
    match edit:
        case ops.Append(text=text):
            return text.encode()
        case ops.AppendTokens(token_ids=tokens):
            return _packed(tokens)
        case ops.BeginTurn(role=role):
            return role.encode()
        case ops.AppendImage(image=image):
            return _piece_content(image)
        case ops.AddMessage():
            return _turn_content(edit.turn())
        case ops.Restore(transcript=transcript):
            return b"".join(map(_turn_content, transcript.turns))
        case ops.DeclareTools(tools=tools):
            return msgspec.json.encode(tools, enc_hook=str.__str__)
    return b""


def _turn_content(turn: Turn) -> bytes:
    return (turn.role or "").encode() + b"".join(map(_piece_content, turn.pieces))


def _piece_content(piece: Piece) -> bytes:
    """An image counts as a long prompt, whatever the size of its file."""
    if isinstance(piece, Image):
        return xxh3_128_digest(piece.data) * (_LONG_PROMPT_BLOCKS * BLOCK_BYTES // 16)
    return piece.text.encode()


def _packed(tokens: Iterable[int]) -> bytes:
    return array("I", [token % 2**32 for token in tokens]).tobytes()


class _CacheEstimate:
    """An LRU model of one replica's prefix cache: block hashes with their last use, oldest first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: OrderedDict[int, int] = OrderedDict()

    def missing(self, hashes: BlockHashes) -> int:
        return len(hashes) - len(list(takewhile(self._blocks.__contains__, hashes)))

    def eviction_cost(self, blocks: int) -> tuple[int, int]:
        """A sort key for adding `blocks`: the last use of the first block evicted, or if none, free space."""
        free = self._capacity - len(self._blocks)
        return (0, -free) if blocks <= free else (next(iter(self._blocks.values()), 0), 0)

    def add(self, hashes: BlockHashes, time: int) -> None:
        for block in reversed(hashes):  # As in the radix cache, a prefix is evicted from its end.
            self._blocks[block] = time
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)


class Router:
    def __init__(self) -> None:
        self._caches: dict[int, _CacheEstimate] = {}
        self._recent: deque[int] = deque(maxlen=_WINDOW)
        self._clock = count(1)

    def join(self, replica: int, pages: int) -> None:
        """Adds a replica with an empty cache.

        The history of recent choices is cleared, or the new replica would get every prompt to catch up.
        """
        self._caches[replica] = _CacheEstimate(pages)
        self._recent.clear()

    def choose(self, hashes: BlockHashes, loads: Mapping[int, int]) -> int:
        """Picks a replica for a prompt. `loads` maps each available replica to its open sessions."""
        shares = Counter(self._recent)
        not_overloaded = _within_bound(loads)
        fair = _within_bound({replica: shares[replica] for replica in loads})
        missing = {
            replica: self._caches[replica].missing(hashes)
            for replica in sorted(not_overloaded & fair or not_overloaded)
        }
        least = min(missing.values())
        # A hit that is small beside the uncached rest, such as a system prompt, must not attract all traffic.
        candidates = [replica for replica, blocks in missing.items() if blocks <= 1.5 * least + 2]
        if least >= _LONG_PROMPT_BLOCKS:
            return min(
                candidates, key=lambda replica: (self._caches[replica].eviction_cost(least), loads[replica])
            )
        return min(candidates, key=lambda replica: (loads[replica], shares[replica]))

    def record(self, replica: int, hashes: BlockHashes) -> None:
        self._caches[replica].add(hashes, next(self._clock))
        self._recent.append(replica)


def _within_bound(counts: Mapping[int, int]) -> set[int]:
    bound = _MAX_IMBALANCE * (sum(counts.values()) + 1) / len(counts) + _SLACK
    return {replica for replica, count in counts.items() if count + 1 <= bound}
