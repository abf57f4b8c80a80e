"""Translates a chat request's messages and tools into operations."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from forkwright.protocol.operations import AddMessage, Append, BeginTurn, DeclareTools, Edit
from forkwright.protocol.tools import ReplyOptions, ToolCall, ToolSpec
from forkwright.server.errors import bad_parameter

MAX_MESSAGES = 4096
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class TextPart(msgspec.Struct):
    text: str


class ContentPart(msgspec.Struct):
    type: Literal["text", "input_text", "output_text", "refusal", "thinking"]
    text: str = ""
    refusal: str = ""
    thinking: str | list[TextPart] = ""
    """Anthropic's clients send a string, and Mistral's a list."""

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

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text or part.refusal for part in self._parts if part.type != "thinking")
        if isinstance(self.content, dict):
            return json.dumps(self.content, ensure_ascii=False)
        return self.content or self.refusal or ""

    def operation(self, call_ids: Mapping[str | None, str]) -> AddMessage:
        """`call_ids` has the id of each function's latest call."""
        calls = tuple(each.tool_call() for each in self.tool_calls or ())
        thoughts = "\n".join(part.reasoning for part in self._parts if part.type == "thinking")
        reasoning = self.reasoning or self.reasoning_content or thoughts or None
        if self.role == "function":
            return AddMessage(0, "tool", self.text, (), self.tool_call_id or call_ids.get(self.name))
        role = "system" if self.role == "developer" else self.role
        return AddMessage(0, role, self.text, calls, self.tool_call_id, reasoning)

    @property
    def _parts(self) -> list[ContentPart]:
        parts = self.content if isinstance(self.content, list) else []
        return [ContentPart("text", part) if isinstance(part, str) else part for part in parts]


class Function(msgspec.Struct):
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class FunctionTool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class NamedChoice(msgspec.Struct, tag="function"):
    function: Function


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool]


class AllowedChoice(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class Conversation(msgspec.Struct):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[FunctionTool] = []
    tool_choice: Literal["auto", "required", "none", ""] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False

    def edits(self) -> list[Edit]:
        tools, last = self._declared_tools(), self.messages[-1]
        edits: list[Edit] = [DeclareTools(0, tools)] if tools else []
        call_ids: dict[str | None, str] = {}
        for message in self.messages:
            edits.append(operation := message.operation(call_ids))
            call_ids |= {call.name: call.id for call in operation.tool_calls}
        if self.continue_final_message:
            if last.role != "assistant" or last.tool_calls or (tools and self.tool_choice != "none"):
                raise bad_parameter(
                    "continue_final_message", "needs an assistant's text last, and no tool use"
                )
            edits[-1:] = BeginTurn(0, "assistant"), Append(0, last.text)
        return edits

    def reply_options(self, reasoning_tokens: int | None) -> ReplyOptions:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedChoice):
            return ReplyOptions("required", choice.function.name, False, reasoning_tokens)
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedChoice) else choice
        return ReplyOptions(mode or "auto", None, parallel, reasoning_tokens)

    def _declared_tools(self) -> tuple[ToolSpec, ...]:
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, AllowedChoice):
            allowed = {tool.function.name for tool in self.tool_choice.allowed_tools.tools}
            if unknown := allowed - {each.name for each in functions}:
                raise bad_parameter("tool_choice", f"names {min(unknown)!r}, which is not among the tools")
            functions = [each for each in functions if each.name in allowed]
        return tuple(
            ToolSpec(each.name, each.description or "", each.parameters or NO_PARAMETERS)
            for each in functions
        )
