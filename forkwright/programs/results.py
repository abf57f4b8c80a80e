"""What running a program gives back."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from forkwright.programs.state import State
from forkwright.programs.trace import Trace
from forkwright.protocol.events import Details, Usage

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, kw_only=True)
class Event:
    """One item of a stream.

    A "text" event has a new piece of a variable's `text`, and under a schema the partial `value` so far.
    A "value" event has the finished `value`. A "reasoning" event has a new piece of reasoning, and a "tool"
    event a `ToolRun`. The last event is the `Result` itself.
    """

    kind: Literal["text", "value", "reasoning", "tool", "result"]
    branch: tuple[int, ...] = ()
    """The path through the fork tree: `()` is the trunk, `(2,)` its third branch."""
    name: str | None = None
    text: str = ""
    value: Any = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(Event, Generic[T_co]):
    """A program's return value, its variables and what it cost."""

    kind: Literal["result"] = "result"
    value: T_co
    usage: Usage
    error: Exception | None = None
    """Set, and `value` None, for an item of `map` that failed."""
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
        """The trunk's variables that have a value."""
        replies = self._state._variables if self._state else {}
        return {name: reply.value() for name, reply in replies.items() if reply.has_value()}

    @property
    def trace(self) -> Trace:
        """The run as a page: `.save(path)` writes it, and a notebook shows it."""
        journal = self._state._handle.link.journal if self._state else []
        return Trace(self._program, journal, self.usage, self.error)

    def details(self, name: str) -> Details:
        return self._finished_state.details(name)

    @property
    def _finished_state(self) -> State:
        if self._state is None:
            assert self.error
            raise self.error
        return self._state
