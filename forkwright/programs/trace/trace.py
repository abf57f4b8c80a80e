"""`Trace`, and its rendering as an HTML page."""

from collections.abc import Mapping, Sequence
from functools import cache
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from forkwright.programs.session.client_session import TraceEntry
from forkwright.programs.trace.tree import activities, fork_tree
from forkwright.protocol.errors import InputError
from forkwright.protocol.events import Usage

if TYPE_CHECKING:
    from jinja2 import Template


class Trace:
    """A record of a program's run: its fork tree, the origin of each token, and a timeline.

    Get it from `Result.trace`. A notebook displays it inline.
    """

    def __init__(
        self, name: str, trace_entries: Sequence[TraceEntry], usage: Usage, error: Exception | None
    ) -> None:
        self._name = name
        self._activities = activities(trace_entries)
        self._usage = usage
        self._error = error

    def html(self) -> str:
        """Return a self-contained HTML page, with no scripts or external resources."""
        return _page({self._name: self})

    def save(self, path: str | Path) -> None:
        """Write the HTML page to `path`. Raises `InputError` if the file cannot be written."""
        write_page({self._name: self}, Path(path))

    def _repr_html_(self) -> str:
        # An iframe keeps the page's styles and the notebook's apart.
        style = "width: 100%; height: 640px; border: 0; resize: vertical"
        return f'<iframe sandbox title="Trace" style="{style}" srcdoc="{escape(self.html())}"></iframe>'


def write_page(traces: Mapping[str, Trace], path: Path) -> None:
    try:
        path.write_text(_page(traces), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}") from None


def _page(traces: Mapping[str, Trace]) -> str:
    sections = [
        {
            "title": title,
            "usage": trace._usage,
            "error": trace._error and f"{type(trace._error).__name__}: {trace._error}",
            "trunk": fork_tree(trace._activities),
            "activities": sorted(trace._activities, key=lambda activity: activity.start),
            "seconds": max((activity.end for activity in trace._activities), default=0.0),
        }
        for title, trace in traces.items()
    ]
    # Users' exceptions may hold lone surrogates, which UTF-8 cannot encode.
    return _template().render(sections=sections).encode(errors="replace").decode()


@cache
def _template() -> "Template":
    from jinja2 import Environment, PackageLoader

    loader = PackageLoader("forkwright.programs.trace", ".")
    return Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template(
        "page.html"
    )
