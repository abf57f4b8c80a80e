"""Llama 3's bare JSON object, which Meta's documentation also shows with `"type": "function"` first."""

from forkwright.grammar.calls import CallLayout
from forkwright.runtime.text.formats.base import ReplyFormat, one_call_each

FORMATS = (
    ReplyFormat(
        signature='"probe", "parameters": {"x',
        calls=CallLayout(arguments_key="parameters", may_state_type=True),
        trigger=r'\{\s{0,8}"(?:name":|type": ?"function")',
        is_parallel=False,
        arrange=one_call_each,
    ),
)
