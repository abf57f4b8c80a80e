"""The tool call formats of the supported model families."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from forkwright.protocol.tools import ToolCall


class CallFormat(NamedTuple):
    """A block of calls is `opening + before + JSON + after + closing`. The outer two may be single tokens."""

    signature: str
    """Text that identifies this format in a chat template's rendering of a probe call."""
    opening: str
    before: str = ""
    after: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    is_listed: bool = False
    """Whether one block holds a list of calls. Otherwise each call is a block."""
    is_parallel: bool = True
    id_length: int | None = None
    """The length of call ids, if the template rejects any other."""
    text_opening: str = ""
    """Plain text that some of these models write where their opening token belongs."""

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Serialize calls. Arguments are not parsed, since a client may send back a truncated call."""
        objects = [self._object(call) for call in calls]
        bodies = [f"[{', '.join(objects)}]"] if self.is_listed else objects
        return "\n".join(self.opening + self.before + body + self.after + self.closing for body in bodies)

    def _object(self, call: ToolCall) -> str:
        name = json.dumps(call.name, ensure_ascii=False)
        return f'{{"name": {name}, "{self.arguments_key}": {call.arguments or "{}"}}}'


HERMES = CallFormat('<tool_call>\n{"name"', "<tool_call>", "\n", "\n", "</tool_call>")
GRANITE = CallFormat("<|tool_call|>", "<|tool_call|>", is_listed=True, text_opening="<tool_call>")
MISTRAL = CallFormat('[TOOL_CALLS] [{"name"', "[TOOL_CALLS]", " ", is_listed=True, id_length=9)
MISTRAL_NEMO = CallFormat('[TOOL_CALLS][{"name"', "[TOOL_CALLS]", is_listed=True, id_length=9)
LLAMA = CallFormat('"probe", "parameters": {"x', "", arguments_key="parameters", is_parallel=False)

NATIVE_FORMATS = (HERMES, GRANITE, MISTRAL, MISTRAL_NEMO, LLAMA)

BUILT_IN = CallFormat("", "<tool_call>", closing="</tool_call>", is_listed=True)
"""The fallback for templates without tool support. Most small models saw these tags in training."""
