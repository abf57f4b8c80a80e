"""Translates input items, which Responses and Decisions both take, into turns."""

import json
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from forkwright.protocol.errors import InputError
from forkwright.protocol.images import Image
from forkwright.protocol.operations import AddMessage, Content, content_of, parts_of
from forkwright.protocol.tools import ToolCall
from forkwright.server.core.chat import MAX_MESSAGES, NO_FILES
from forkwright.server.core.parameters import parse
from forkwright.server.errors import bad_parameter
from forkwright.server.openai.responses.tools import INPUT, function_name
from forkwright.server.wire import Json


class Part(msgspec.Struct):
    type: Literal[
        "input_text",
        "output_text",
        "text",
        "refusal",
        "input_json",
        "input_image",
        "input_file",
        "reasoning_text",
        "summary_text",
    ]
    text: str = ""
    refusal: str = ""
    data: Any = None
    image_url: str | None = None

    def content(self) -> str | Image:
        if self.type == "input_file":
            raise InputError(NO_FILES)
        if self.type == "input_image":
            return Image.from_url(self.image_url or "a file's id")
        return (
            json.dumps(self.data, ensure_ascii=False)
            if self.type == "input_json"
            else self.text or self.refusal
        )


Parts = str | list[Part]


def read_parts(parts: Parts) -> Content:
    return parts if isinstance(parts, str) else content_of(part.content() for part in parts)


class Message(msgspec.Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def turn(self) -> AddMessage:
        return AddMessage(0, "system" if self.role == "developer" else self.role, read_parts(self.content))


class Reasoning(msgspec.Struct, tag="reasoning"):
    content: Parts | None = None
    summary: Parts | None = None

    def turn(self) -> AddMessage:
        parts = self.content or self.summary or ""
        text = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        return AddMessage(0, "assistant", reasoning=text or None)


class _Call(msgspec.Struct, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None

    def _turn(self, arguments: str) -> AddMessage:
        call = ToolCall(self.call_id, function_name(self.name, self.namespace), arguments)
        return AddMessage(0, "assistant", tool_calls=(call,))


class FunctionCall(_Call, tag="function_call"):
    arguments: str

    def turn(self) -> AddMessage:
        return self._turn(self.arguments)


class CustomCall(_Call, tag="custom_tool_call"):
    input: str

    def turn(self) -> AddMessage:
        return self._turn(json.dumps({INPUT: self.input}, ensure_ascii=False))


class FunctionOutput(msgspec.Struct, tag="function_call_output"):
    call_id: str
    output: Parts

    def turn(self) -> AddMessage:
        return AddMessage(0, "tool", read_parts(self.output), tool_call_id=self.call_id)


class CustomOutput(FunctionOutput, tag="custom_tool_call_output"):
    pass


Item = Message | Reasoning | FunctionCall | CustomCall | FunctionOutput | CustomOutput


def turns_of(given: str | list[Json], earlier_calls: Iterable[str] = ()) -> list[AddMessage]:
    """`earlier_calls` are the ids of the calls that came before these items."""
    if isinstance(given, str):
        return [AddMessage(0, "user", given)]
    if len(given) > MAX_MESSAGES:
        raise bad_parameter("input", f"has {len(given)} items, but the limit is {MAX_MESSAGES}")
    turns: list[AddMessage] = []
    call_ids = set(earlier_calls)
    for index, fields in enumerate(given):
        if fields.get("type") == "additional_tools":
            continue
        item: Item = parse(fields | {"type": fields.get("type") or "message"}, Item, f"input[{index}]")  # type: ignore[arg-type]
        turn = item.turn()
        call_ids.update(call.id for call in turn.tool_calls)
        if turn.role == "tool" and turn.tool_call_id not in call_ids:
            raise bad_parameter(f"input[{index}].call_id", f"is {turn.tool_call_id!r:.80}, which no call has")
        if turns and turns[-1].role == turn.role == "assistant":
            turn = _merged(turns.pop(), turn)
        turns.append(turn)
    return turns


def _merged(first: AddMessage, second: AddMessage) -> AddMessage:
    """An assistant's reasoning, text and calls are separate items, but one turn."""
    return replace(
        first,
        content=content_of(filter(None, [*parts_of(first.content), *parts_of(second.content)]), "\n\n"),
        reasoning="\n\n".join(filter(None, [first.reasoning, second.reasoning])) or None,
        tool_calls=first.tool_calls + second.tool_calls,
    )
