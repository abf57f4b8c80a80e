"""Parses reasoning and tool calls out of a reply, for both streamed and non-streamed output."""

import codecs
import copy
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b

from forkwright.grammar import Grammar
from forkwright.grammar.calls.readers import TranslatingReader
from forkwright.protocol.tools import CallDelta, ToolCall

_CALL_HEAD = re.compile(rb'"name": ("(?:[^"\\]|\\.)*"), "\w+": ')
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
    def is_complete(self) -> bool:
        return bool(self.arguments) and not self.depth

    @property
    def text(self) -> str:
        """The arguments so far, without a trailing incomplete character."""
        return _decoder().decode(bytes(self.arguments))

    @cached_property
    def identity(self) -> tuple[str, str]:
        """Equal for complete calls that differ only in spacing, escapes and the order of keys."""
        return self.name, json.dumps(json.loads(self.text, strict=False), sort_keys=True)

    def add(self, byte: int) -> None:
        self.arguments.append(byte)
        if self.is_escaped or (self.in_string and byte == _BACKSLASH):
            self.is_escaped = not self.is_escaped
        elif byte == _QUOTE:
            self.in_string = not self.in_string
        elif not self.in_string:
            self.depth += (byte in b"{[") - (byte in b"}]")


class ReplyParser:
    """An incremental parser. Its input has passed the call grammar, so it handles no malformed calls.

    A call that repeats an earlier one is dropped, and ends the calls: a model that has begun to repeat itself
    rarely stops. Forbidding the repeat instead would make it invent another call.
    """

    def __init__(self, key: bytes, grammar: Grammar | None = None) -> None:
        """Call ids are derived from `key`, so a seeded run reproduces them."""
        self.has_repeated = False
        self._key = key
        self._reasoning = ""
        self._reasoning_decoder = _decoder()
        self._reasoning_released = 0
        self._calls: list[_Call] = []
        self._between = bytearray()
        reader = grammar.reader if grammar else None
        self._translator = copy.copy(reader.translator) if isinstance(reader, TranslatingReader) else None
        self._text = b""

    @property
    def reasoning(self) -> str:
        return self._reasoning.strip()

    @property
    def calls(self) -> list[ToolCall]:
        return [ToolCall(call.id, call.name, call.text) for call in self._calls]

    def add_reasoning(self, piece: bytes) -> None:
        self._reasoning += self._reasoning_decoder.decode(piece)

    def add_calls(self, piece: bytes) -> None:
        if self._translator:
            self._text += piece
            piece = self._translator.read(self._text)
        for byte in piece:
            if self.has_repeated:
                return
            if self._calls and not self._calls[-1].is_complete:
                self._add_to_arguments(byte)
                continue
            self._between.append(byte)
            if head := _CALL_HEAD.search(self._between):
                self._calls.append(_Call(self._new_id(), json.loads(head[1])))
                self._between.clear()

    def release(self, final: bool = False) -> tuple[str, list[CallDelta]]:
        """The reasoning text and the call deltas that are new since the previous call.

        Unless `final`, a call that may turn out to be a repeat is held back.
        """
        new_reasoning = self.reasoning[self._reasoning_released :]
        self._reasoning_released += len(new_reasoning)
        deltas = []
        for index, call in enumerate(self._calls):
            if not (final or call.is_complete) and self._earlier_of_same_tool():
                break
            text = call.text
            if call.released != len(text):
                deltas.append(CallDelta(index, call.id, call.name, text[call.released :]))
                call.released = len(text)
        return new_reasoning, deltas

    def _add_to_arguments(self, byte: int) -> None:
        (call := self._calls[-1]).add(byte)
        if call.is_complete and any(call.identity == one.identity for one in self._earlier_of_same_tool()):
            self._calls.pop()
            self.has_repeated = True

    def _earlier_of_same_tool(self) -> list[_Call]:
        return [call for call in self._calls[:-1] if call.name == self._calls[-1].name]

    def _new_id(self) -> str:
        return "call_" + blake2b(self._key + bytes([len(self._calls)]), digest_size=12).hexdigest()
