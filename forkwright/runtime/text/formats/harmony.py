"""gpt-oss's harmony: a reply is several messages, each with a channel, and a call is one with a recipient."""

from itertools import product

from forkwright.grammar.calls import CallSyntax
from forkwright.runtime.text.formats.base import ReplyFormat
from forkwright.runtime.text.messages import Message, one_call_each
from forkwright.runtime.text.reasoning import ReasoningFormat

# The recipient may come before the channel, as the template has it, or after, as the model prefers.
_CHANNELS = ("", "<|channel|>commentary", "<|channel|>analysis")
_CONTENT_TYPES = ("", " json", "<|constrain|>json", " <|constrain|>json", " <|constrain|> json")


def _arrange(messages: list[Message]) -> list[Message]:
    """The template refuses a call that has both reasoning and text, and renders either as reasoning."""
    return one_call_each(
        [
            message | {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}
            if message.get("tool_calls") and message.get("thinking") and message["content"]
            else message
            for message in messages
        ]
    )


FORMATS = (
    ReplyFormat(
        signature=" to=functions.probe<|channel|>commentary",
        calls=CallSyntax(
            before_name=tuple(f"{channel} to=functions." for channel in _CHANNELS),
            after_name=tuple(f"{a}{b}<|message|>" for a, b in product(_CHANNELS[:2], _CONTENT_TYPES)),
        ),
        is_parallel=False,
        reasoning=ReasoningFormat(
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant",
            is_kept=False,
            answer_opening="<|channel|>final<|message|>",
            answer_closing="<|end|>",
            preamble_opening="<|channel|>commentary<|message|>",
            always_opens_answer=True,
        ),
        arrange=_arrange,
    ),
)
