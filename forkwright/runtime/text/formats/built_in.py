"""The fallback for templates without tool support. Most small models saw these tags in training."""

from forkwright.grammar.calls import CallLayout
from forkwright.protocol.tools import MAX_CALLS
from forkwright.runtime.text.formats.base import ReplyFormat

BUILT_IN = ReplyFormat(
    signature="", opening="<tool_call>", calls=CallLayout(most=MAX_CALLS), closing="</tool_call>"
)
