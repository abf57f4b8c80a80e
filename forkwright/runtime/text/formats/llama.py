"""Llama 3's bare JSON object, which Meta's documentation also shows with `"type": "function"` first."""

from forkwright.grammar.calls import CallLayout
from forkwright.runtime.text.formats.base import ReplyFormat
from forkwright.runtime.text.messages import one_call_each, with_leading_systems_merged

FORMATS = (
    ReplyFormat(
        signature='"probe", "parameters": {"x',
        calls=CallLayout(arguments_key="parameters", may_state_type=True),
        trigger=r'\{\s{0,8}"(?:name": ?"[^"]{1,256}",\s{0,8}"(?:parameters|arguments)"|type": ?"function")',
        is_parallel=False,
        # The template takes the message after the first system message for the user's question.
        arrange=lambda messages: one_call_each(with_leading_systems_merged(messages)),
    ),
)
