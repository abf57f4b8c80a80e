"""MiniMax M2's `<invoke name="..."><parameter name="...">`."""

from forkwright.grammar.calls import CallSyntax
from forkwright.grammar.calls.syntax import Keywords, Wrapper
from forkwright.protocol.tools import MAX_CALLS
from forkwright.runtime.text.formats.base import ReplyFormat

_VALUE = Wrapper('">', "</parameter>")

FORMATS = (
    ReplyFormat(
        signature='<minimax:tool_call>\n<invoke name="probe">',
        opening="<minimax:tool_call>",
        calls=CallSyntax(
            before_name=('\n<invoke name="',),
            after_name=('">',),
            keywords=Keywords('\n<parameter name="', _VALUE, (_VALUE,)),
            endings=("\n</invoke>",),
            after="\n</minimax:tool_call>",
            most=MAX_CALLS,
        ),
    ),
)
