"""Translates a chat request's messages and tools into a `Chat`."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from forkwright.protocol.messages import Message, operations_of
from forkwright.protocol.tools import ReplyOptions, ToolSpec
from forkwright.server.core.chat import MAX_MESSAGES, NO_PARAMETERS, Chat
from forkwright.server.core.parameters import Body, parse
from forkwright.server.core.thinking import Thinking
from forkwright.server.errors import bad_parameter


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

    def chat(self, thinking: Thinking) -> Chat:
        tools, last = self._declared_tools(), self.messages[-1]
        may_call = last.tool_calls or (tools and self.tool_choice != "none")
        if self.continue_final_message and (last.role != "assistant" or may_call):
            raise bad_parameter("continue_final_message", "needs an assistant's text last, and no tool use")
        return Chat(
            messages=operations_of(self.messages),
            tools=tools,
            reply=self._reply_options(),
            thinking=thinking,
            continues=self.continue_final_message,
        )

    def _reply_options(self) -> ReplyOptions:
        choice = self.tool_choice
        if isinstance(choice, NamedChoice):
            return ReplyOptions("required", choice.function.name, False)
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedChoice) else choice
        return ReplyOptions(mode or "auto", None, self.parallel_tool_calls)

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


def chat_of(body: Body) -> Chat:
    return parse(body, Conversation).chat(Thinking.of(body))
