"""The ways in which models write tool calls."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from forkwright.protocol.tools import ToolCall


class CallFormat(NamedTuple):
    """A block is `opening + before + JSON + after + closing`. The outer two may be tokens of their own."""

    evidence: str
    """What a template writes, given tools and a call, if and only if its model uses this format."""
    opening: str
    before: str = ""
    after: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    is_listed: bool = False
    """Whether one block holds a list of calls. Otherwise each call is a block."""
    is_parallel: bool = True
    id_length: int | None = None
    """For templates that refuse ids of any other length."""
    stand_in: str = ""
    """Plain text that some of these models write where their opening token belongs."""

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Arguments go in as they are: a client may send back a call that was cut short."""
        objects = [self._object(call) for call in calls]
        bodies = [f"[{', '.join(objects)}]"] if self.is_listed else objects
        return "\n".join(self.opening + self.before + body + self.after + self.closing for body in bodies)

    def _object(self, call: ToolCall) -> str:
        name = json.dumps(call.name, ensure_ascii=False)
        return f'{{"name": {name}, "{self.arguments_key}": {call.arguments or "{}"}}}'


HERMES = CallFormat('<tool_call>\n{"name"', "<tool_call>", "\n", "\n", "</tool_call>")
GRANITE = CallFormat("<|tool_call|>", "<|tool_call|>", is_listed=True, stand_in="<tool_call>")
MISTRAL = CallFormat('[TOOL_CALLS] [{"name"', "[TOOL_CALLS]", " ", is_listed=True, id_length=9)
MISTRAL_NEMO = CallFormat('[TOOL_CALLS][{"name"', "[TOOL_CALLS]", is_listed=True, id_length=9)
LLAMA = CallFormat('"probe", "parameters": {"x', "", arguments_key="parameters", is_parallel=False)

NATIVE_FORMATS = (HERMES, GRANITE, MISTRAL, MISTRAL_NEMO, LLAMA)

BUILT_IN = CallFormat("", "<tool_call>", closing="</tool_call>", is_listed=True)
"""For templates that know no tools. Small models have mostly met these tags in training."""
