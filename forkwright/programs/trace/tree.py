"""From a program's journal to what its trace shows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter, itemgetter

from forkwright.programs.session.client_session import PendingResult, TraceEntry
from forkwright.protocol.errors import Failure
from forkwright.protocol.events import Details, Span, ToolRun, Traced

OPTIONS_SHOWN = 12


@dataclass
class Activity:
    """A model call or a tool call."""

    path: tuple[int, ...]
    order: int
    """The place in the program of the part that it serves."""
    name: str
    end: float
    phases: dict[str, float] = field(default_factory=dict)
    """Seconds, in order."""
    spans: Sequence[Span] = ()
    probabilities: Sequence[tuple[str, float]] = ()
    note: str = ""
    error: str = ""

    @property
    def start(self) -> float:
        return max(self.end - sum(self.phases.values()), 0.0)


@dataclass
class TraceNode:
    path: tuple[int, ...]
    parts: list[tuple[bool, list["TraceNode | Activity"]]]
    """Runs of branches and runs of its own activities, after whether they are branches."""


def activities(journal: Sequence[TraceEntry]) -> list[Activity]:
    found: dict[object, Activity] = {}
    for entry in journal:
        at, reply, news = entry
        part = reply.owner or reply
        key = id(entry) if isinstance(news, ToolRun) else reply
        activity = found.setdefault(key, Activity(part.path, part.id, part.name or "unnamed", at))
        match news:
            case Traced():
                _describe_call(activity, news, reply)
            case ToolRun():
                _describe_tool(activity, news)
            case Failure():
                activity.error = f"{news.kind}: {news.message}"
    return list(found.values())


def fork_tree(found: Sequence[Activity], path: tuple[int, ...] = ()) -> TraceNode:
    """Each branch stands where the program first gave it work."""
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


def _describe_call(activity: Activity, traced: Traced, reply: PendingResult) -> None:
    activity.spans = traced.spans
    activity.phases = {
        "queued": traced.queued_seconds,
        "reading": traced.reading_seconds,
        "writing": traced.writing_seconds,
    }
    details = reply.future.result() if reply.future.done() and not reply.future.exception() else None
    if not isinstance(details, Details):
        return
    activity.probabilities = sorted(details.probabilities.items(), key=itemgetter(1), reverse=True)[
        :OPTIONS_SHOWN
    ]
    if details.total_probability is not None:
        activity.note = (
            f"{len(details.probabilities)} options hold {details.total_probability:.2%} of the probability"
        )
    elif details.finish_reason == "length":
        activity.note = "steered to an end by max_tokens" if details.steered else "cut off by max_tokens"


def _describe_tool(activity: Activity, run: ToolRun) -> None:
    activity.name = f"{run.name}()"
    activity.phases = {"tool": run.seconds}
    activity.note = json.dumps(run.arguments, ensure_ascii=False) + ("" if run.error else f" → {run.result}")
    activity.error = run.error or ""
