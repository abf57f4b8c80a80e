"""Messages in the format of OpenAI's chat API, as programs and HTTP clients give them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec

from forkwright.protocol.images import Image
from forkwright.protocol.operations import AddMessage, Content, content_of
from forkwright.protocol.tools import ToolCall


class TextPart(msgspec.Struct):
    text: str


class ImageUrl(msgspec.Struct):
    url: str


class ContentPart(msgspec.Struct):
    type: Literal["text", "input_text", "output_text", "refusal", "thinking", "image_url", "input_image"]
    text: str = ""
    refusal: str = ""
    thinking: str | list[TextPart] = ""
    """Anthropic's clients send a string, and Mistral's a list."""
    image_url: str | ImageUrl = ""

    @property
    def content(self) -> str | Image:
        if self.type not in ("image_url", "input_image"):
            return self.text or self.refusal
        return Image.from_url(self.image_url if isinstance(self.image_url, str) else self.image_url.url)

    @property
    def reasoning(self) -> str:
        if isinstance(self.thinking, list):
            return "".join(part.text for part in self.thinking)
        return self.thinking or self.text


class FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class MessageToolCall(msgspec.Struct):
    function: FunctionCall
    id: str | None = None

    def tool_call(self) -> ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments or {}).decode()
        return ToolCall(self.id or "", self.function.name, text)


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[str | ContentPart] | dict[str, Any] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[MessageToolCall] | None = None
    function_call: FunctionCall | None = None
    """The older form of a call. Its result has the role `function`, and a name in place of an id."""
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.content, dict) and self.role not in ("tool", "function"):
            raise ValueError("only a tool's result may have an object as its content")
        if self.role != "assistant" and any(part.type == "thinking" for part in self._parts):
            raise ValueError("only an assistant's message may have a thinking part")
        if self.function_call and not self.tool_calls:
            self.tool_calls = [MessageToolCall(self.function_call)]

    def _content(self) -> Content:
        if isinstance(self.content, list):
            return content_of(part.content for part in self._parts if part.type != "thinking")
        if isinstance(self.content, dict):
            return json.dumps(self.content, ensure_ascii=False)
        return self.content or self.refusal or ""

    def operation(self, call_ids: Mapping[str | None, str]) -> AddMessage:
        """`call_ids` has the id of each function's latest call."""
        calls = tuple(each.tool_call() for each in self.tool_calls or ())
        thoughts = "\n".join(part.reasoning for part in self._parts if part.type == "thinking")
        reasoning = self.reasoning or self.reasoning_content or thoughts or None
        if self.role == "function":
            call_id = self.tool_call_id or call_ids.get(self.name)
            return AddMessage(0, "tool", self._content(), tool_call_id=call_id, name=self.name)
        role = "system" if self.role == "developer" else self.role
        return AddMessage(0, role, self._content(), calls, self.tool_call_id, reasoning, self.name)

    @property
    def _parts(self) -> list[ContentPart]:
        parts = self.content if isinstance(self.content, list) else []
        return [ContentPart("text", part) if isinstance(part, str) else part for part in parts]


def operations_of(messages: Iterable[Message]) -> list[AddMessage]:
    """They are for state 0."""
    operations: list[AddMessage] = []
    call_ids: dict[str | None, str] = {}
    for message in messages:
        operations.append(message.operation(call_ids))
        call_ids |= {call.name: call.id for call in operations[-1].tool_calls}
    return operations
