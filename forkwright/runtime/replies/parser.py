"""Reads reasoning and tool calls out of a reply. Whole and streamed replies both come from here."""

import codecs
import json
import re
from dataclasses import dataclass, field
from hashlib import blake2b

from forkwright.protocol.tools import CallDelta, ToolCall

_CALL_HEAD = re.compile(rb'\{"name": ("(?:[^"\\]|\\.)*"), "\w+": ')
_QUOTE, _BACKSLASH = b'"\\'


def _decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("replace")


@dataclass
class _Call:
    id: str
    name: str
    arguments: bytearray = field(default_factory=bytearray)
    released: int | None = None
    depth: int = 0
    in_string: bool = False
    is_escaped: bool = False

    @property
    def is_whole(self) -> bool:
        return bool(self.arguments) and not self.depth

    @property
    def text(self) -> str:
        """Whole characters only."""
        return _decoder().decode(bytes(self.arguments))

    def add(self, byte: int) -> None:
        self.arguments.append(byte)
        if self.is_escaped or (self.in_string and byte == _BACKSLASH):
            self.is_escaped = not self.is_escaped
        elif byte == _QUOTE:
            self.in_string = not self.in_string
        elif not self.in_string:
            self.depth += (byte in b"{[") - (byte in b"}]")


class ReplyParser:
    """It is given only what a grammar has passed, so it need not know what a malformed call looks like."""

    def __init__(self, key: bytes) -> None:
        """`key` makes the calls' ids, which are then as reproducible as their text."""
        self._key = key
        self._thought = ""
        self._thought_decoder = _decoder()
        self._thought_released = 0
        self._calls: list[_Call] = []
        self._between = bytearray()

    @property
    def reasoning(self) -> str:
        return self._thought.strip()

    @property
    def calls(self) -> list[ToolCall]:
        return [ToolCall(call.id, call.name, call.text) for call in self._calls]

    def add_thought(self, piece: bytes) -> None:
        self._thought += self._thought_decoder.decode(piece)

    def add_calls(self, piece: bytes) -> None:
        for byte in piece:
            if self._calls and not self._calls[-1].is_whole:
                self._calls[-1].add(byte)
                continue
            self._between.append(byte)
            if head := _CALL_HEAD.search(self._between):
                self._calls.append(_Call(self._new_id(), json.loads(head[1])))
                self._between.clear()

    def release(self) -> tuple[str, list[CallDelta]]:
        """What is new since the last time."""
        thought = self.reasoning[self._thought_released :]
        self._thought_released += len(thought)
        deltas = []
        for index, call in enumerate(self._calls):
            text = call.text
            if call.released != len(text):
                deltas.append(CallDelta(index, call.id, call.name, text[call.released :]))
                call.released = len(text)
        return thought, deltas

    def _new_id(self) -> str:
        return "call_" + blake2b(self._key + bytes([len(self._calls)]), digest_size=12).hexdigest()
