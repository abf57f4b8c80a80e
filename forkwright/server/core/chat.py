"""A request for an assistant's next turn, in the form that each chat API is translated into."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from forkwright.protocol import operations as ops
from forkwright.protocol.sampling import Sampling
from forkwright.protocol.tools import ReplyOptions, ToolSpec
from forkwright.protocol.transcript import Transcript, Turn
from forkwright.server.core.thinking import Thinking

MAX_MESSAGES = 4096
NO_FILES = "This server reads no files: send a document's text, or its pages as images"
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
ANY_OBJECT = ops.JsonSchema({"type": "object"})


@dataclass(frozen=True, kw_only=True)
class Chat:
    earlier: tuple[Turn, ...] = ()
    """Turns before `messages`, which keep the token ids that were generated for them."""
    messages: Sequence[ops.AddMessage]
    tools: tuple[ToolSpec, ...] = ()
    reply: ReplyOptions
    thinking: Thinking
    continues: bool = False
    """Whether the last message is the start of the assistant's turn."""

    def edits(self) -> list[ops.Edit]:
        edits: list[ops.Edit] = [ops.Restore(0, Transcript(self.earlier))] if self.earlier else []
        edits += self.thinking.edits()
        edits += [ops.DeclareTools(0, self.tools)] if self.tools else []
        edits += self.messages
        if self.continues:
            edits[-1:] = ops.BeginTurn(0, "assistant"), *ops.appends(0, self.messages[-1].content)
        return edits

    def prompt(self) -> list[ops.Edit]:
        """The edits, and the opening of the assistant's turn, which a `Generate` would add by itself."""
        return self.edits() + [ops.BeginTurn(0, "assistant")] * (not self.continues)

    def generate(self, sampling: Sampling, constraint: ops.Constraint | None) -> ops.Generate:
        if self.continues:
            may_call = self.tools and not constraint and self.reply.tool_choice == "auto"
            rest = replace(self.reply, reasoning_tokens=0) if may_call else None
            return ops.Generate(0, 0, sampling, constraint, on_budget="cut", reply=rest, continues=True)
        reply = replace(self.reply, reasoning_tokens=self.thinking.budget(sampling.max_tokens))
        return ops.Generate(0, 0, sampling, constraint, on_budget="cut", reply=reply)


def schema_constraint(schema: dict[str, Any] | bool) -> ops.Constraint:
    """Allows only declared properties.

    pydantic's schemas allow others, and a small model would invent them until it reached `max_tokens`.
    """
    return ops.JsonSchema(schema, declared_only=True)
