"""Gemma 4's `call:name{key:<|"|>text<|"|>}`, and its thought channel."""

from forkwright.grammar.calls import CallSyntax
from forkwright.grammar.calls.syntax import Notation
from forkwright.runtime.text.formats.base import ReplyFormat
from forkwright.runtime.text.messages import Message
from forkwright.runtime.text.reasoning import ReasoningFormat


def _text_before_calls(messages: list[Message]) -> list[Message]:
    """Give the text before a call a message of its own, which the template joins to the next.

    It would otherwise put that text after the results, and end the turn there without opening another.
    """
    arranged = []
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            arranged.append({key: value for key, value in message.items() if key != "tool_calls"})
            arranged.append({"role": "assistant", "content": "", "tool_calls": message["tool_calls"]})
        else:
            arranged.append(message)
    return arranged


FORMATS = (
    ReplyFormat(
        signature='<|tool_call>call:probe{x:<|"|>',
        opening="<|tool_call>",
        calls=CallSyntax(
            before_name=("call:",),
            notation=Notation((",",), (":",), has_python_words=True, raw_quote='<|"|>'),
        ),
        closing="<tool_call|>",
        turn_ends=("<|tool_response>",),
        reasoning=ReasoningFormat(
            "<|channel>thought\n", "<channel|>", separator="\n<channel|>", is_kept=False
        ),
        arrange=_text_before_calls,
    ),
)
