"""Translates a chat request's messages and tools into operations."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from forkwright.protocol.operations import AddMessage, Append, BeginTurn, DeclareTools, Edit
from forkwright.protocol.tools import ReplyOptions, ToolCall, ToolSpec
from forkwright.server.errors import bad_parameter

MAX_MESSAGES = 4096
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class ContentPart(msgspec.Struct):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = ""
    refusal: str = ""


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
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text or part.refusal for part in self.content)
        return self.content or self.refusal or ""

    def operation(self) -> AddMessage:
        role = "system" if self.role == "developer" else self.role
        calls = tuple(each.tool_call() for each in self.tool_calls or ())
        return AddMessage(
            0, role, self.text, calls, self.tool_call_id, self.reasoning or self.reasoning_content
        )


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
    tool_choice: Literal["auto", "required", "none"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False

    def edits(self) -> list[Edit]:
        tools, last = self._declared_tools(), self.messages[-1]
        edits: list[Edit] = [DeclareTools(0, tools)] if tools else []
        edits += [message.operation() for message in self.messages]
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
        return ReplyOptions(mode, None, parallel, reasoning_tokens)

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
