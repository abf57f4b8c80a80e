"""A request's tools. The model sees each one as a function, since that is all that chat templates know."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from forkwright.protocol.operations import Ebnf
from forkwright.protocol.tools import ReplyOptions, ToolSpec
from forkwright.server.core.chat import NO_PARAMETERS
from forkwright.server.core.parameters import parse
from forkwright.server.errors import bad_parameter
from forkwright.server.wire import Json

INPUT = "input"
"""The one argument of the function that stands for a custom tool."""

_OWN_TYPES = ("function", "custom", "namespace")
"""Other tools, such as web search, are OpenAI's to define or to run. They are left out."""

Mode = Literal["auto", "required", "none"]
_Name = Annotated[str, Meta(min_length=1, max_length=256)]


class TextFormat(msgspec.Struct, tag="text"):
    pass


class GrammarFormat(msgspec.Struct, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class FunctionTool(msgspec.Struct, tag="function"):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def spec(self, name: str) -> ToolSpec:
        return ToolSpec(name, self.description or "", self.parameters or NO_PARAMETERS)


class CustomTool(msgspec.Struct, tag="custom", omit_defaults=True):
    """A tool that takes one text."""

    name: _Name
    description: str | None = None
    format: TextFormat | GrammarFormat | None = None

    @property
    def lark(self) -> Ebnf | None:
        form = self.format
        return Ebnf(form.definition) if isinstance(form, GrammarFormat) and form.syntax == "lark" else None

    def spec(self, name: str) -> ToolSpec:
        text = {"type": "string"}
        if lark := self.lark:
            text["description"] = f"Text that follows this Lark grammar:\n{lark.text}"
        elif isinstance(self.format, GrammarFormat):
            text["pattern"] = _whole_match(self.format.definition)
        parameters = NO_PARAMETERS | {"properties": {INPUT: text}, "required": [INPUT]}
        return ToolSpec(name, self.description or "", parameters)


def _whole_match(pattern: str) -> str:
    """Flags such as `(?i)` may stand only at the start, so they become those of the group."""
    if flagged := re.match(r"\(\?([a-z]+)\)", pattern):
        return f"^(?{flagged[1]}:{pattern[flagged.end() :]})$"
    return f"^(?:{pattern})$"


class Namespace(msgspec.Struct, tag="namespace"):
    name: _Name
    tools: list[FunctionTool | CustomTool]
    description: str = ""

    def described_tools(self) -> list[FunctionTool | CustomTool]:
        """Only the first has the namespace's description, which may be long."""
        if not (self.description and self.tools):
            return self.tools
        first, *others = self.tools
        about = f"About all {function_name('*', self.name)} tools: {self.description}"
        return [replace(first, description=f"{first.description or ''}\n{about}".lstrip()), *others]


class NamedChoice(msgspec.Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedChoice(msgspec.Struct):
    tools: list[Json]
    mode: Mode = "auto"


class Offered(msgspec.Struct):
    tool: FunctionTool | CustomTool
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolset:
    def __init__(self, tools: list[Json], choice: Mode | Json, parallel: bool) -> None:
        self.listed: list[FunctionTool | CustomTool | Namespace] = [
            parse(tool, FunctionTool | CustomTool | Namespace, f"tools[{index}]")  # type: ignore[arg-type]
            for index, tool in enumerate(tools)
            if tool.get("type") in (*_OWN_TYPES, None)
        ]
        self.by_function: dict[str, Offered] = {}
        for each in self.listed:
            for tool in each.described_tools() if isinstance(each, Namespace) else [each]:
                self._add(Offered(tool, each.name if isinstance(each, Namespace) else None))
        self.reply = self._choose(choice, parallel)

    def specs(self) -> tuple[ToolSpec, ...]:
        return tuple(offered.tool.spec(name) for name, offered in self.by_function.items())

    def lark_grammars(self) -> dict[str, Ebnf]:
        tools = ((name, offered.tool) for name, offered in self.by_function.items())
        return {name: tool.lark for name, tool in tools if isinstance(tool, CustomTool) and tool.lark}

    def _add(self, offered: Offered) -> None:
        name = function_name(offered.tool.name, offered.namespace)
        if self.by_function.setdefault(name, offered) is not offered:
            raise bad_parameter("tools", f"has two that are named {name!r}")

    def _choose(self, choice: Mode | Json, parallel: bool) -> ReplyOptions:
        if isinstance(choice, str):
            return ReplyOptions(choice, None, parallel)
        if choice.get("type") != "allowed_tools":
            return ReplyOptions("required", self._named(choice), False)
        allowed = parse(choice, AllowedChoice, "tool_choice")
        names = {self._named(tool) for tool in allowed.tools if tool.get("type") in (*_OWN_TYPES, None)}
        self.by_function = {name: offered for name, offered in self.by_function.items() if name in names}
        return ReplyOptions(allowed.mode, None, parallel)

    def _named(self, reference: Json) -> str:
        named = parse(reference, NamedChoice, "tool_choice")
        if (name := function_name(named.name, named.namespace)) not in self.by_function:
            raise bad_parameter("tool_choice", f"names {name!r:.80}, which is not among the tools")
        return name
