"""DeepSeek's formats: JSON between tokens in V3.1, and since V3.2 DSML, which says if a value is a string."""

from forkwright.grammar.calls import CallSyntax
from forkwright.grammar.calls.syntax import Keywords, Wrapper
from forkwright.protocol.tools import MAX_CALLS
from forkwright.runtime.text.formats.base import ReplyFormat

_BAR = "\N{FULLWIDTH VERTICAL LINE}"


def _token(name: str) -> str:
    return f"<{_BAR}{name.replace(' ', '▁')}{_BAR}>"


def _dsml(block: str, gap: str = "") -> ReplyFormat:
    prefix = f"{_BAR}DSML{_BAR}{gap}"
    text, value = (Wrapper(f'" string="{flag}">', f"</{prefix}parameter>") for flag in ("true", "false"))
    return ReplyFormat(
        signature=f'<{prefix}{block}>\n<{prefix}invoke name="probe">',
        opening=f"<{prefix}{block}>",
        calls=CallSyntax(
            before_name=(f'\n<{prefix}invoke name="',),
            after_name=('">',),
            keywords=Keywords(f'\n<{prefix}parameter name="', value, (text,)),
            endings=(f"\n</{prefix}invoke>", f"\n\n</{prefix}invoke>"),
            after=f"\n</{prefix}{block}>",
            most=MAX_CALLS,
        ),
    )


FORMATS = (
    ReplyFormat(
        signature=f"{_token('tool call begin')}probe{_token('tool sep')}",
        opening=_token("tool calls begin"),
        calls=CallSyntax(
            before_name=(_token("tool call begin"),),
            after_name=(_token("tool sep"),),
            endings=(_token("tool call end"),),
            after=_token("tool calls end"),
            most=MAX_CALLS,
        ),
    ),
    _dsml("function_calls"),
    _dsml("tool_calls"),
    _dsml("calls", gap=" "),
)
