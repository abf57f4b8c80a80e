"""Detects a chat template's support for tools, and builds messages that make up for what it lacks."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from itertools import groupby
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from forkwright.protocol.errors import InputError
from forkwright.protocol.tools import ToolCall, ToolSpec
from forkwright.protocol.transcript import Turn
from forkwright.runtime.text.formats import BUILT_IN, NATIVE_FORMATS, ReplyFormat
from forkwright.runtime.text.jinja import REASONING_KEYS
from forkwright.runtime.text.markup import Markup
from forkwright.runtime.text.messages import Message
from forkwright.runtime.text.pairing import paired
from forkwright.runtime.text.schemas import SchemaSimplifier

TOOLS_PROMPT = """\
You can call these functions to find out what you do not know:
<tools>{tools}</tools>

To call functions, reply in exactly this format and with nothing else:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>
Once you have their results, or if you need none, answer in plain words."""

RESULTS_PROMPT = """\
The functions returned:
{results}

If that is all you need, answer my question in plain words."""

_PROBE_TOOL = ToolSpec(
    "probe", "Probes.", {"type": "object", "properties": {}, "$defs": {"probe_definition": {}}}
)
_PROBE_CALL = ToolCall("probe0001", "probe", '{"x": "probe_argument"}')


@dataclass(frozen=True)
class ToolDialect:
    format: ReplyFormat = BUILT_IN
    renders_calls: bool = False
    """Whether the template renders a message's `tool_calls`. Some list the tools but drop the calls."""
    reasoning_key: str = REASONING_KEYS[0]
    shows_definitions: bool = True
    """Whether the template writes a schema's `$defs`. One that does not knows few keywords."""

    @classmethod
    def probe(cls, render: Callable[..., str]) -> "ToolDialect":
        """Detect the dialect by rendering a sample call, so fine-tunes and renamed models work too."""
        call = Turn("assistant", tool_calls=(_PROBE_CALL,))
        reasoning = {key: f"probe_{key}." for key in REASONING_KEYS}
        messages = [
            {"role": "user", "content": "Hello"},
            cls()._native_calls(call) | {"content": ""} | reasoning,
        ]
        with suppress(InputError):
            rendered = render(messages, tools=[_function(_PROBE_TOOL)])
            key = next((key for key, text in reasoning.items() if text in rendered), REASONING_KEYS[0])
            for form in NATIVE_FORMATS:
                if form.signature in rendered and _PROBE_TOOL.description in rendered:
                    return cls(form, "probe_argument" in rendered, key, "probe_definition" in rendered)
        return cls()

    def options(self, tools: Sequence[ToolSpec], markup: Markup) -> Iterator[dict[str, Any]]:
        """The template's arguments for these tools, and then those to try if it raises."""
        if not tools or self.format is BUILT_IN:
            yield {}
            return
        for is_thorough in (False, True):
            as_given = self.shows_definitions and not is_thorough
            shown = tools if as_given else [_simplified(tool, is_thorough) for tool in tools]
            yield {"tools": markup.escape(list(map(_function, shown)))}

    def messages(self, turns: Sequence[Turn], tools: Sequence[ToolSpec], markup: Markup) -> list[Message]:
        messages = [self._message(turn, markup) for turn in paired(turns)]
        if self.format is not BUILT_IN:
            return self.format.arrange(messages)
        messages = _results_from_user(messages)
        return _with_tools_prompt(messages, tools, markup) if tools and messages else messages

    def _message(self, turn: Turn, markup: Markup) -> Message:
        if turn.verbatim and not self.renders_calls:
            return {"role": turn.role, "content": markup.write(turn.verbatim, turn.role)}
        message: Message = {"role": turn.role, "content": markup.write(turn.pieces, turn.role)}
        if turn.name:
            message["name"] = markup.escape(turn.name)
        if turn.reasoning:
            message[self.reasoning_key] = markup.escape(turn.reasoning)
        if turn.role == "tool":
            message["tool_call_id"] = markup.escape(self._id(turn.tool_call_id or ""))
        if turn.tool_calls and self.renders_calls:
            message |= markup.escape(self._native_calls(turn))
        elif turn.tool_calls:
            calls = [ToolCall("", *markup.escape([call.name, call.arguments])) for call in turn.tool_calls]
            message["content"] += self.format.write(calls)
        return message

    def _native_calls(self, turn: Turn) -> Message:
        calls = [
            {
                "id": self._id(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": self.format.arguments_of(call)},
            }
            for call in turn.tool_calls
        ]
        return {"role": turn.role, "tool_calls": calls}

    def _id(self, given: str) -> str:
        length = self.format.id_length
        if length is None or len(given) == length:
            return given
        return blake2b(given.encode(errors="replace")).hexdigest()[:length]


def _function(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _simplified(tool: ToolSpec, is_thorough: bool) -> ToolSpec:
    return replace(
        tool, parameters=SchemaSimplifier(tool.parameters, is_thorough).simplified(tool.parameters)
    )


def _with_tools_prompt(messages: list[Message], tools: Sequence[ToolSpec], markup: Markup) -> list[Message]:
    listing = json.dumps([_function(tool) for tool in tools], ensure_ascii=False)
    prompt = TOOLS_PROMPT.format(tools=markup.escape(listing))
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{prompt}"}, *rest]
    return [{"role": "system", "content": prompt}, *messages]


def _results_from_user(messages: list[Message]) -> list[Message]:
    """Merge each run of tool results into one user turn, as the template may require alternating roles."""
    merged: list[Message] = []
    for role, run in groupby(messages, key=itemgetter("role")):
        if role == "tool":
            results = "\n".join(message["content"] for message in run)
            merged.append({"role": "user", "content": RESULTS_PROMPT.format(results=results)})
        else:
            merged += run
    return merged
