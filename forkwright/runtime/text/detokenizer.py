"""Incremental detokenization with stop strings. It works in bytes, as a character may span tokens."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Iterable


class Detokenizer:
    def __init__(self, stops: Iterable[str] = (), keep_stop: bool = False) -> None:
        self.stop_string: str | None = None
        self._stops = sorted(stop.encode() for stop in stops)
        self._keep_stop = keep_stop
        self._data = bytearray()
        self._token_ends: list[int] = []
        self._released = 0
        self._stop_start = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __len__(self) -> int:
        """How many tokens contribute to the text."""
        return len(self._token_ends)

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def text(self) -> str:
        """The text so far, without a trailing incomplete character."""
        return _decode(self._data)[0]

    def add(self, piece: bytes, may_stop: bool = True) -> None:
        known = len(self._data)
        self._data += piece
        self._token_ends.append(len(self._data))
        if may_stop and self._stops:
            places = [(self._data.find(stop, max(known - len(stop) + 1, 0)), stop) for stop in self._stops]
            if found := [(place, stop) for place, stop in places if place >= 0]:
                place, stop = min(found)
                self.stop_string = stop.decode()
                self._cut(place + len(stop) * self._keep_stop)

    def take_delta(self, final: bool) -> tuple[str, int]:
        """Return the new text that is safe to stream, and the total number of tokens that are.

        Unless `final`, a suffix that could grow into a stop string is held back.
        """
        end = len(self._data) if final else self._possible_stop_start()
        text = self._decoder.decode(bytes(self._data[self._released : end]))
        self._released = max(end, self._released)
        return text, len(self) if final else bisect_right(self._token_ends, end)

    def tokens_before_stop(self) -> int:
        """How many tokens come before a stop string, or before a tail that could grow into one."""
        return bisect_right(
            self._token_ends, len(self._data) if self.stopped else self._possible_stop_start()
        )

    def whole_tokens(self) -> tuple[int, str]:
        """The count and text of the leading tokens that no stop string cut, up to a character boundary."""
        for count in range(bisect_right(self._token_ends, len(self._data)), 0, -1):
            text, used = _decode(self._data[: self._token_ends[count - 1]])
            if used == self._token_ends[count - 1]:
                return count, text
        return 0, ""

    def _cut(self, length: int) -> None:
        del self._data[length:]
        begun = bisect_left(self._token_ends, length) + 1 if length else 0
        del self._token_ends[max(begun, bisect_right(self._token_ends, length)) :]

    def _possible_stop_start(self) -> int:
        """Where the longest tail that could grow into a stop string starts. It only ever moves on."""
        starts = range(self._stop_start, len(self._data)) if self._stops else ()
        found = (at for at in starts if self._begins_a_stop(bytes(self._data[at:])))
        self._stop_start = next(found, len(self._data))
        return self._stop_start

    def _begins_a_stop(self, tail: bytes) -> bool:
        index = bisect_right(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)


def _decode(data: bytearray) -> tuple[str, int]:
    return codecs.utf_8_decode(data, "replace", False)
