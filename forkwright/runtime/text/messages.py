"""Rearranges messages for templates that would refuse or drop some of them."""

from functools import reduce
from itertools import pairwise, takewhile
from operator import or_
from typing import Any

Message = dict[str, Any]

_AFTER_CALLS = {"role": "assistant", "content": "OK."}


def is_system(message: Message) -> bool:
    return bool(message["role"] == "system")


def without_system_role(messages: list[Message]) -> list[Message]:
    return _merged([message | {"role": "user"} if is_system(message) else message for message in messages])


def with_leading_systems_merged(messages: list[Message]) -> list[Message]:
    leading = list(takewhile(is_system, messages))
    return _merged(leading) + messages[len(leading) :]


def with_one_system(messages: list[Message]) -> list[Message]:
    """Later system messages become the user's."""
    first, *rest = with_leading_systems_merged(messages)
    return _merged([first, *without_system_role(rest)])


def alternating(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse an empty reply, and a user's message straight after a call or its result."""
    kept = _merged(
        [one for one in messages if one["role"] != "assistant" or one["content"] or "tool_calls" in one]
    )
    arranged = kept[:1]
    for before, message in pairwise(kept):
        if message["role"] == "user" and (before["role"] == "tool" or "tool_calls" in before):
            arranged.append(_AFTER_CALLS)
        arranged.append(message)
    return arranged


def one_call_each(messages: list[Message]) -> list[Message]:
    """Follow each call with its own result, for a template that takes one call in a turn."""
    arranged: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            arranged += waiting
            first, *others = message.get("tool_calls") or [None]
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
            arranged.append(message | {"tool_calls": [first]} if first else message)
        elif waiting and arranged[-1]["role"] == "tool":
            arranged += [waiting.pop(0), message]
        else:
            arranged.append(message)
    return arranged + waiting


def _merged(messages: list[Message]) -> list[Message]:
    """Merge consecutive messages of the same role into one, separated by blank lines."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and runs[-1][-1]["role"] == message["role"] != "tool" and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [reduce(or_, run) | {"content": "\n\n".join(each["content"] for each in run)} for run in runs]
