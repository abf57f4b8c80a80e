"""JSON between tags, as Hermes, Qwen up to 3, SmolLM3 and Granite 4 write it, and Nemotron Nano 2's list."""

from forkwright.grammar.calls import CallLayout
from forkwright.protocol.tools import MAX_CALLS
from forkwright.runtime.text.formats.base import ReplyFormat

FORMATS = (
    ReplyFormat(
        signature='<tool_call>\n{"name"',
        opening="<tool_call>",
        calls=CallLayout("\n", "\n"),
        closing="</tool_call>",
    ),
    ReplyFormat(
        signature='<TOOLCALL>[{"name"',
        opening="<TOOLCALL>",
        calls=CallLayout(most=MAX_CALLS),
        closing="</TOOLCALL>",
    ),
)
