"""MiniCPM's `<function name="..."><param name="...">`, with CDATA for awkward text."""

from forkwright.grammar.calls import CallSyntax
from forkwright.grammar.calls.syntax import PYTHON, Keywords, Wrapper
from forkwright.runtime.text.formats.base import ReplyFormat

_VALUE = Wrapper('">', "</param>")

FORMATS = (
    ReplyFormat(
        signature='<function name="probe"><param name="x">',
        opening="<function",
        calls=CallSyntax(
            before_name=(' name="',),
            after_name=('">',),
            keywords=Keywords('<param name="', _VALUE, (_VALUE, Wrapper('"><![CDATA[', "]]></param>"))),
            notation=PYTHON,
            endings=("</function>",),
        ),
        trigger=r'<function name="[^"]{1,256}">\s?<',
    ),
)
