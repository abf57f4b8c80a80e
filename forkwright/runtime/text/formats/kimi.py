"""Kimi K2's JSON between tokens, after `functions.name:index`."""

from forkwright.grammar.calls import CallSyntax
from forkwright.grammar.calls.syntax import ID
from forkwright.protocol.tools import MAX_CALLS
from forkwright.runtime.text.formats.base import ReplyFormat

FORMATS = (
    ReplyFormat(
        signature="<|tool_call_begin|>functions.probe:",
        opening="<|tool_calls_section_begin|>",
        calls=CallSyntax(
            before_name=("<|tool_call_begin|>functions.",),
            after_name=(f":{ID}<|tool_call_argument_begin|>",),
            endings=("<|tool_call_end|>",),
            after="<|tool_calls_section_end|>",
            most=MAX_CALLS,
        ),
    ),
)
