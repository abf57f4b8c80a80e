"""Finished responses, for retrieval and for `previous_response_id`. They live in the server's memory."""

import msgspec
from cachetools import LRUCache

from forkwright.protocol.errors import NotFoundError
from forkwright.protocol.transcript import Turn
from forkwright.server.wire import Json

_OVERHEAD_BYTES = 400


class ResponseStore:
    """It holds them encoded, so that its size is known. The least recently used go first."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[str, tuple[bytes, bytes]] = LRUCache(max_bytes, _size)

    def add(self, response: Json, turns: tuple[Turn, ...]) -> None:
        """`turns` is the whole conversation, so a chain outlives its earlier responses."""
        entry = msgspec.json.encode(response), msgspec.msgpack.encode(turns)
        if _size(entry) <= self._entries.maxsize:
            self._entries[response["id"]] = entry

    def response(self, id: str) -> bytes:
        return self._entry(id)[0]

    def turns(self, id: str) -> tuple[Turn, ...]:
        entry = self._entry(id, param="previous_response_id", code="previous_response_not_found")
        return msgspec.msgpack.decode(entry[1], type=tuple[Turn, ...])

    def item(self, id: str) -> Json:
        """An output item, whose id holds that of its response."""
        key = id.partition("_")[2].rpartition("_")[0]
        entry = self._entries.get(f"resp_{key}")
        items: list[Json] = msgspec.json.decode(entry[0])["output"] if entry else []
        if item := next((item for item in items if item["id"] == id), None):
            return item
        raise NotFoundError(f"No stored response has the item {id!r:.100}")

    def delete(self, id: str) -> None:
        self._entry(id)
        del self._entries[id]

    def _entry(self, id: str, **attributes: str) -> tuple[bytes, bytes]:
        if id not in self._entries:
            error = NotFoundError(
                f"There is no response {id!r:.100}: it was not stored, was deleted or evicted, or is from "
                "before the server started"
            )
            vars(error).update(attributes)
            raise error
        return self._entries[id]


def _size(entry: tuple[bytes, bytes]) -> int:
    return _OVERHEAD_BYTES + sum(map(len, entry))
