"""Translates the body of a Messages request into a `Chat`."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from forkwright.protocol.errors import NotFoundError
from forkwright.protocol.operations import AddMessage, Constraint
from forkwright.protocol.tools import ReplyOptions, ToolSpec
from forkwright.server.anthropic.content import Message, TextBlock, system_turns, turns_of
from forkwright.server.core.chat import MAX_MESSAGES, NO_PARAMETERS, Chat, schema_constraint
from forkwright.server.core.thinking import Effort, Thinking
from forkwright.server.errors import bad_parameter


class Tool(msgspec.Struct):
    type: str | None = None
    """Any but "custom" names one of Anthropic's own tools, such as its web search. Those are left out."""
    name: Annotated[str, Meta(max_length=256)] = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "tool" and not self.name:
            raise ValueError("it needs the tool's name")

    def reply_options(self) -> ReplyOptions:
        if self.type == "tool":
            return ReplyOptions("required", self.name, False)
        mode: Literal["auto", "required", "none"] = "required" if self.type == "any" else self.type
        return ReplyOptions(mode, None, not self.disable_parallel_tool_use)


class ThinkingConfig(msgspec.Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Thread(msgspec.Struct):
    type: Literal["create", "continue"]


class MessagesRequest(msgspec.Struct):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[TextBlock] = ""
    tools: list[Tool] = []
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: ThinkingConfig = msgspec.field(default_factory=ThinkingConfig)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    """Where the beta had `output_config.format`."""
    thread: Thread | None = None

    def chat(self) -> Chat:
        if self.thread and self.thread.type == "continue":
            # At this code the SDK sends the whole conversation, which the prefix cache still holds.
            error = NotFoundError("This server keeps no threads: send all of the messages")
            vars(error)["details"] = {"error_code": "thread_not_found"}
            raise error
        turns = list(turns_of(self.messages))
        if len(turns) > 1 and turns[-1] == AddMessage(0, "assistant"):
            turns.pop()
        reply, continues = self.tool_choice.reply_options(), turns[-1].role == "assistant"
        if continues and (turns[-1].tool_calls or turns[-1].reasoning or reply.tool_choice == "required"):
            raise bad_parameter("messages", "ends with an assistant's message, which can go on only as text")
        tools = tuple(
            ToolSpec(tool.name, tool.description or "", tool.input_schema or NO_PARAMETERS)
            for tool in self.tools
            if tool.type in (None, "custom")
        )
        messages = [*system_turns(self.system), *turns]
        return Chat(
            messages=messages, tools=tools, reply=reply, thinking=self._thinking(), continues=continues
        )

    def constraint(self) -> Constraint | None:
        output_format = self.output_config.format or self.output_format
        return schema_constraint(output_format.schema) if output_format else None

    def _thinking(self) -> Thinking:
        if self.thinking.type == "disabled":
            return Thinking("none")
        return Thinking(self.output_config.effort or "medium", self.thinking.budget_tokens)
