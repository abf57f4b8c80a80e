"""GLM's `<arg_key>` and `<arg_value>`: on lines of their own up to 4.6, and on one line since."""

from forkwright.grammar.calls import CallSyntax
from forkwright.grammar.calls.syntax import Keywords, Wrapper
from forkwright.runtime.text.formats.base import ReplyFormat


def _format(gap: str) -> ReplyFormat:
    value = Wrapper(f"</arg_key>{gap}<arg_value>", "</arg_value>")
    return ReplyFormat(
        signature=f"<tool_call>probe{gap}<arg_key>x{value.opening}",
        opening="<tool_call>",
        calls=CallSyntax(
            keywords=Keywords(f"{gap}<arg_key>", value, (value,)), endings=(f"{gap}</tool_call>",)
        ),
        turn_ends=("<|observation|>",),
        starts_with_newline=bool(gap),
    )


FORMATS = (_format(""), _format("\n"))
