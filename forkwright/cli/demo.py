"""`forkwright demo`."""

from pathlib import Path
from typing import Annotated

import typer

DEMO_MODEL = "ibm-granite/granite-4.0-350m"


def demo(
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = DEMO_MODEL,
    seed: Annotated[int, typer.Option(help="The same seed gives the same run.")] = 1,
    trace: Annotated[Path | None, typer.Option(help="Write an HTML page that shows the run.")] = None,
) -> None:
    """Run a fork/join program with typed output, and say what sharing saved."""
    from forkwright.cli.review import show_review

    result = show_review(model, seed)
    if trace:
        result.trace.save(trace)
