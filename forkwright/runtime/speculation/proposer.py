"""What every source of draft tokens provides."""

from typing import Protocol

from forkwright.runtime.engine.step import Step
from forkwright.runtime.speculation.draft import DraftState


class Proposer(Protocol):
    """It may keep state for each generation in a `WeakKeyDictionary`, by its `DraftState`."""

    def observe(self, step: Step, drafts: list[DraftState]) -> None:
        """Look at the step that the model has just run, before the next one overwrites its results."""

    def extend(self, drafts: list[DraftState]) -> None:
        """Add tokens to each draft, for as long as `is_worthwhile` says so."""

    def close(self) -> None:
        """Release threads and memory."""
