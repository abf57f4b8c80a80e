"""Translates Anthropic's messages, which are lists of content blocks, into turns."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

import msgspec

from forkwright.protocol.errors import InputError
from forkwright.protocol.images import Image
from forkwright.protocol.messages import FunctionCall, MessageToolCall
from forkwright.protocol.operations import AddMessage, Content, content_of, parts_of
from forkwright.server.core.chat import NO_FILES

_BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code's first system block. It differs in each request, so with it no prefix would be cached."""


class TextBlock(msgspec.Struct, tag="text"):
    text: str


class TextSource(msgspec.Struct, tag="text"):
    data: str


class ContentSource(msgspec.Struct, tag="content"):
    content: str | list[TextBlock]


class Base64Source(msgspec.Struct, tag="base64"):
    data: str


class UrlSource(msgspec.Struct, tag="url"):
    url: str


class Document(msgspec.Struct, tag="document"):
    source: TextSource | ContentSource | Base64Source | UrlSource
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.source, Base64Source | UrlSource):
            raise InputError(NO_FILES)
        body = self.source.data if isinstance(self.source, TextSource) else text_of(self.source.content)
        return "\n".join(filter(None, [self.title, self.context, body]))


class SearchResult(msgspec.Struct, tag="search_result"):
    title: str
    source: str
    content: list[TextBlock]

    @property
    def text(self) -> str:
        return f"{self.title} ({self.source})\n{text_of(self.content)}"


class ToolReference(msgspec.Struct, tag="tool_reference"):
    text: str = msgspec.field(name="tool_name")


class ImageBlock(msgspec.Struct, tag="image"):
    source: Base64Source | UrlSource

    def image(self) -> Image:
        source = self.source
        return (
            Image.from_base64(source.data) if isinstance(source, Base64Source) else Image.from_url(source.url)
        )


Readable = TextBlock | ImageBlock | Document | SearchResult | ToolReference


class ThinkingBlock(msgspec.Struct, tag="thinking"):
    thinking: str


class RedactedThinking(msgspec.Struct, tag="redacted_thinking"):
    """Only the model that wrote it can read it."""


class ToolUse(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Readable] | None = None
    is_error: bool | None = None

    def message(self) -> AddMessage:
        parts = parts_of(_content(self.content or ""))
        content = content_of(["Error: ", *parts] if self.is_error else parts, separator="")
        return AddMessage(0, "tool", content, (), self.tool_use_id)


Block = Readable | ThinkingBlock | RedactedThinking | ToolUse | ToolResult


class Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    def __post_init__(self) -> None:
        own = (ThinkingBlock, RedactedThinking, ToolUse) if self.role == "assistant" else (ToolResult,)
        for block in self.blocks:
            if not (isinstance(block, Readable) or isinstance(block, own)):  # noqa: SIM101
                raise ValueError(f"the role {self.role} cannot have a {block.__struct_config__.tag} block")

    @property
    def blocks(self) -> list[Block]:
        return [TextBlock(self.content)] if isinstance(self.content, str) else self.content


def _content(given: str | Iterable[Readable]) -> Content:
    if isinstance(given, str):
        return given
    return content_of(block.image() if isinstance(block, ImageBlock) else block.text for block in given)


def text_of(content: str | Iterable[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def system_turns(system: str | list[TextBlock]) -> list[AddMessage]:
    blocks = [TextBlock(system)] if isinstance(system, str) else system
    text = text_of(block for block in blocks if not block.text.startswith(_BILLING_HEADER))
    return [AddMessage(0, "system", text)] if text else []


def turns_of(messages: list[Message]) -> Iterator[AddMessage]:
    """Consecutive messages of one role are one turn. Tool results become turns of their own, before it."""
    for role, run in groupby(messages, key=lambda message: message.role):
        blocks = [block for message in run for block in message.blocks]
        results = [block.message() for block in blocks if isinstance(block, ToolResult)]
        content = _content(block for block in blocks if isinstance(block, Readable))
        reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
        uses = (block for block in blocks if isinstance(block, ToolUse))
        calls = tuple(MessageToolCall(FunctionCall(use.name, use.input), use.id).tool_call() for use in uses)
        yield from results
        if content or not results:
            yield AddMessage(0, role, content, calls, reasoning=reasoning or None)
