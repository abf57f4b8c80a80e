"""The events and the result of a program's run."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from forkwright.programs.state import State
from forkwright.programs.trace import Trace
from forkwright.protocol.events import Details, Usage

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, kw_only=True)
class Event:
    """One item of a program's stream. The last is the `Result` itself."""

    kind: Literal["text", "value", "reasoning", "tool", "result"]
    """What the event carries.

    "text" is a new piece of a variable's text, "value" its finished value, "reasoning" a new piece of
    reasoning, "tool" a finished tool call, and "result" the `Result`.
    """
    branch: tuple[int, ...] = ()
    """The path through the fork tree: `()` is the trunk, `(2,)` its third branch."""
    name: str | None = None
    """The name of the variable, if it has one."""
    text: str = ""
    """The new text of a "text" or "reasoning" event."""
    value: Any = None
    """The finished value, or the `ToolRun` of a "tool" event.

    A "text" event under a schema has the partial value so far, which is not validated.
    """


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(Event, Generic[T_co]):
    """A program's return value, variables and token usage.

    `result[name]` reads a variable of the trunk, and `name in result` tests for one.
    """

    kind: Literal["result"] = "result"
    """Always "result"."""
    value: T_co
    """What the program returned."""
    usage: Usage
    """Token counts, summed over the program's model calls on all branches."""
    error: Exception | None = None
    """The exception, for an item of `map` that failed. `value` is then None."""
    _state: State | None = field(default=None, compare=False)
    _program: str = "program"

    def __getitem__(self, name: str) -> Any:
        return self._finished_state[name]

    def __contains__(self, name: str) -> bool:
        return self._state is not None and name in self._state

    def __repr__(self) -> str:
        outcome = f"error={self.error!r}" if self.error else f"value={self.value!r}"
        return f"Result({outcome}, usage={self.usage!r})"

    @property
    def variables(self) -> dict[str, Any]:
        """The trunk's variables by name, without those that failed."""
        results = self._state._variables if self._state else {}
        return {name: pending.value() for name, pending in results.items() if pending.has_value()}

    @property
    def trace(self) -> Trace:
        """The run's `Trace`: `.save(path)` writes it as HTML, and a notebook displays it."""
        trace_entries = self._state._handle.session.trace_entries if self._state else []
        return Trace(self._program, trace_entries, self.usage, self.error)

    def details(self, name: str) -> Details:
        """Return the `Details` of one of the trunk's variables."""
        return self._finished_state.details(name)

    @property
    def _finished_state(self) -> State:
        if self._state is None:
            assert self.error
            raise self.error
        return self._state
