"""Calls in Python's syntax: a list of them for LFM, and one on each line for OLMo 3."""

import json
from collections.abc import Sequence

from forkwright.grammar.calls import CallSyntax
from forkwright.grammar.calls.syntax import PYTHON, Keywords, Wrapper
from forkwright.protocol.tools import MAX_CALLS, ToolCall
from forkwright.runtime.text.formats.base import ReplyFormat, parsed_arguments

_COMMAS = (", ", ",")


class _PythonFormat(ReplyFormat):
    def write(self, calls: Sequence[ToolCall]) -> str:
        assert isinstance(self.calls, CallSyntax)
        body = self.calls.separators[0].join(f"{call.name}({_arguments(call)})" for call in calls)
        return self.opening + self.calls.before + body + self.calls.after + self.closing


def _arguments(call: ToolCall) -> str:
    if not isinstance(arguments := parsed_arguments(call), dict):
        return call.arguments
    return ", ".join(f"{key}={_value(value)}" for key, value in arguments.items())


def _value(value: object) -> str:
    """Strings have double quotes, as in LFM's documentation."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _syntax(before: str, separators: tuple[str, ...], after: str) -> CallSyntax:
    return CallSyntax(
        before=before,
        after_name=("(",),
        keywords=Keywords("", Wrapper("=", ""), separators=_COMMAS),
        notation=PYTHON,
        endings=(")",),
        separators=separators,
        after=after,
        most=MAX_CALLS,
    )


FORMATS = (
    # Some of LFM's templates drop calls, and then only the way that they list the tools shows the format.
    *(
        _PythonFormat(
            signature=signature,
            opening="<|tool_call_start|>",
            calls=_syntax("[", _COMMAS, "]"),
            closing="<|tool_call_end|>",
        )
        for signature in (
            "<|tool_call_start|>[probe(",
            "List of tools: [",
            "List of tools: <|tool_list_start|>[",
        )
    ),
    _PythonFormat(
        signature="<function_calls>probe(",
        opening="<function_calls>",
        calls=_syntax("", ("\n",), "</function_calls>"),
    ),
)
