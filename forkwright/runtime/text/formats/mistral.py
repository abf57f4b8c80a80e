"""Mistral's formats: a JSON list up to Nemo, and `name[ARGS]{...}` since."""

from forkwright.grammar.calls import CallLayout, CallSyntax
from forkwright.grammar.calls.syntax import ID
from forkwright.protocol.tools import MAX_CALLS
from forkwright.runtime.text.formats.base import ReplyFormat

_CALLS: dict[str, CallLayout | CallSyntax] = {
    '[TOOL_CALLS] [{"name"': CallLayout(" ", most=MAX_CALLS),
    '[TOOL_CALLS][{"name"': CallLayout(most=MAX_CALLS),
    "[TOOL_CALLS]probe[CALL_ID]": CallSyntax(after_name=("[ARGS]", f"[CALL_ID]{ID}[ARGS]")),
}

FORMATS = (
    *(
        ReplyFormat(signature=signature, opening="[TOOL_CALLS]", calls=calls, id_length=9)
        for signature, calls in _CALLS.items()
    ),
    ReplyFormat(
        signature="[TOOL_CALLS]probe[ARGS]", opening="[TOOL_CALLS]", calls=CallSyntax(after_name=("[ARGS]",))
    ),
)
