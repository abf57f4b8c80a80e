"""Granite 3's JSON list. Its smaller models often write a plain tag where the token belongs."""

from forkwright.grammar.calls import CallLayout
from forkwright.protocol.tools import MAX_CALLS
from forkwright.runtime.text.formats.base import ReplyFormat

FORMATS = (
    ReplyFormat(
        signature="<|tool_call|>",
        opening="<|tool_call|>",
        calls=CallLayout(most=MAX_CALLS),
        trigger=r"<tool_call>|<\|tool_call\|>",
    ),
)
