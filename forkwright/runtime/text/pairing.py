"""Pairs tool calls with their results. Most templates write no ids, so the model goes by their order."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from operator import attrgetter

from msgspec.structs import replace

from forkwright.protocol.transcript import Turn


def paired(turns: Sequence[Turn]) -> list[Turn]:
    """Each run of results follows one turn, whose calls are in their order and have distinct ids."""
    runs = [list(run) for _, run in groupby(turns, attrgetter("role"))]
    for replies, results in pairwise(runs):
        first = next((index for index, turn in enumerate(replies) if turn.tool_calls), None)
        if first is not None and results[0].role == "tool":
            reply, results[:] = _with_ids(_joined(replies[first:]), results)
            replies[first:] = [_in_order(reply, [result.tool_call_id for result in results])]
    return [turn for run in runs for turn in run]


def _joined(turns: list[Turn]) -> Turn:
    """Some clients send each call, and the text beside them, as a message of its own."""
    if len(turns) == 1:
        return turns[0]
    pieces = tuple(piece for turn in turns for piece in turn.pieces)
    calls = tuple(call for turn in turns for call in turn.tool_calls)
    return replace(turns[0], pieces=pieces, tool_calls=calls, verbatim=())


def _with_ids(reply: Turn, results: list[Turn]) -> tuple[Turn, list[Turn]]:
    if len({call.id for call in reply.tool_calls}) == len(reply.tool_calls):
        return reply, results
    calls = tuple(replace(call, id=f"call_{index}") for index, call in enumerate(reply.tool_calls))
    named = [replace(result, tool_call_id=f"call_{index}") for index, result in enumerate(results)]
    return replace(reply, tool_calls=calls), named


def _in_order(reply: Turn, ids: list[str | None]) -> Turn:
    """The calls move, not the results, since images are matched to their places by order."""
    places = {id: index for index, id in enumerate(ids)}
    if not places.keys() <= {call.id for call in reply.tool_calls}:
        return reply
    calls = tuple(sorted(reply.tool_calls, key=lambda call: places.get(call.id, len(ids))))
    return reply if calls == reply.tool_calls else replace(reply, tool_calls=calls, verbatim=())
