"""Builds a trace's activities and fork tree from the recorded events."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter, itemgetter

from jsonpointer import resolve_pointer

from forkwright.programs.session.client_session import PendingResult, TraceEntry
from forkwright.protocol.errors import Failure
from forkwright.protocol.events import Details, FieldDetails, Span, ToolRun, Traced
from forkwright.protocol.images import Image

OPTIONS_SHOWN = 12
FIELDS_SHOWN = 48


@dataclass
class Activity:
    """A model call or a tool call."""

    path: tuple[int, ...]
    order: int
    """The id of the part that it belongs to, which gives its position in the program."""
    name: str
    end: float
    phases: dict[str, float] = field(default_factory=dict)
    """The duration of each phase in seconds, in order."""
    spans: Sequence[Span] = ()
    thumbnails: Sequence[str] = ()
    """As `data:` URLs."""
    probabilities: Sequence[tuple[str, float]] = ()
    fields: Sequence[tuple[str, str, FieldDetails]] = ()
    """The pointer, the JSON and the details of each field that has no parts."""
    note: str = ""
    error: str = ""

    @property
    def start(self) -> float:
        return max(self.end - sum(self.phases.values()), 0.0)


@dataclass
class TraceNode:
    path: tuple[int, ...]
    parts: list[tuple[bool, list["TraceNode | Activity"]]]
    """Alternating runs of child branches and own activities, as `(is_fork, run)` pairs."""


def activities(trace_entries: Sequence[TraceEntry]) -> list[Activity]:
    found: dict[object, Activity] = {}
    for entry in trace_entries:
        at, pending, event = entry
        part = pending.owner or pending
        key = id(entry) if isinstance(event, ToolRun) else pending
        activity = found.setdefault(key, Activity(part.path, part.id, part.name or "unnamed", at))
        match event:
            case Traced():
                _describe_call(activity, event, pending)
            case ToolRun():
                _describe_tool(activity, event)
            case Failure():
                activity.error = f"{event.kind}: {event.message}"
    return list(found.values())


def fork_tree(found: Sequence[Activity], path: tuple[int, ...] = ()) -> TraceNode:
    """Arrange activities as a tree. Each branch is placed at the position of its first activity."""
    depth = len(path)
    placed: list[tuple[int, TraceNode | Activity]] = [(one.order, one) for one in found if one.path == path]
    below = sorted((one for one in found if one.path != path), key=attrgetter("path"))
    for index, group in groupby(below, lambda one: one.path[depth]):
        own = list(group)
        placed.append((min(one.order for one in own), fork_tree(own, (*path, index))))
    in_order = [part for _, part in sorted(placed, key=itemgetter(0))]
    return TraceNode(
        path,
        [
            (is_fork, list(run))
            for is_fork, run in groupby(in_order, lambda part: isinstance(part, TraceNode))
        ],
    )


def _describe_call(activity: Activity, traced: Traced, pending: PendingResult) -> None:
    activity.spans = traced.spans
    activity.thumbnails = [Image(data).url() for data in traced.thumbnails]
    activity.phases = {
        "queued": traced.queued_seconds,
        "reading": traced.reading_seconds,
        "writing": traced.writing_seconds,
    }
    details = pending.future.result() if pending.future.done() and not pending.future.exception() else None
    if not isinstance(details, Details):
        return
    activity.probabilities = sorted(details.probabilities.items(), key=itemgetter(1), reverse=True)[
        :OPTIONS_SHOWN
    ]
    activity.fields = _leaves(details)[:FIELDS_SHOWN]
    if details.total_probability is not None:
        activity.note = (
            f"{len(details.probabilities)} options hold {details.total_probability:.2%} of the probability"
        )
    elif details.finish_reason == "length":
        activity.note = "steered to an end by max_tokens" if details.steered else "cut off by max_tokens"


def _leaves(details: Details) -> list[tuple[str, str, FieldDetails]]:
    try:
        value = json.loads(details.text)
    except ValueError:  # It followed a regular expression or a grammar.
        value = details.text
    judged = {pointer: each for pointer, each in details.fields.items() if each.confidence is not None}
    parts = {pointer: resolve_pointer(value, pointer, None) for pointer in judged}
    return [
        (pointer, json.dumps(part, ensure_ascii=False), judged[pointer])
        for pointer, part in parts.items()
        if not (part and isinstance(part, dict | list))
    ]


def _describe_tool(activity: Activity, run: ToolRun) -> None:
    activity.name = f"{run.name}()"
    activity.phases = {"tool": run.seconds}
    activity.note = json.dumps(run.arguments, ensure_ascii=False) + ("" if run.error else f" → {run.result}")
    activity.error = run.error or ""
