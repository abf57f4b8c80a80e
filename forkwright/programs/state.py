"""`State`, a program's handle on its context."""

from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any, Self, TypeVar

from forkwright.programs import parts
from forkwright.programs.agents.agent import Agent, AgentLoop
from forkwright.programs.forks import Forks
from forkwright.programs.program import Call, checked
from forkwright.programs.session.branch import BranchHandle, settled
from forkwright.programs.session.client_session import PendingResult
from forkwright.protocol import operations as ops
from forkwright.protocol.errors import InputError, UnknownVariableError
from forkwright.protocol.events import Context, Details

T = TypeVar("T")


class State:
    """A context and its variables. Adding to it never waits; reading from it does."""

    def __init__(self, line: BranchHandle, variables: dict[str, PendingResult] | None = None) -> None:
        self._handle = line
        self._variables = variables or {}

    def __iadd__(self, part: parts.Part | str) -> Self:
        for piece in _flattened(part, self._handle.in_own_turn):
            self._add(piece)
        return self

    def __getitem__(self, name: str) -> Any:
        """Wait for the name's latest value."""
        reply = self._variable(name)
        with self._handle.reading(reply):
            return reply.value()

    def __contains__(self, name: str) -> bool:
        return name in self._variables

    async def get(self, name: str) -> Any:
        await settled(self._variable(name).future)
        return self[name]

    def details(self, name: str) -> Details:
        """Wait for how the name's latest value came about: its tokens, probabilities and finish reason."""
        self[name]
        details: Details = self._variable(name).future.result()
        return details

    async def adetails(self, name: str) -> Details:
        await settled(self._variable(name).future)
        return self.details(name)

    def text(self) -> str:
        """Wait for the context so far, as the model reads it."""
        return self._context(self._describe()).text

    async def atext(self) -> str:
        await settled((reply := self._describe()).future)
        return self._context(reply).text

    def messages(self) -> list[dict[str, Any]]:
        """Wait for the turns so far, as OpenAI-style messages."""
        return self._context(self._describe()).messages

    async def amessages(self) -> list[dict[str, Any]]:
        await settled((reply := self._describe()).future)
        return self._context(reply).messages

    def system(self) -> AbstractContextManager[None]:
        """Keep a system turn open for the length of a `with` block."""
        return self._handle.turn("system")

    def user(self) -> AbstractContextManager[None]:
        """Keep a user turn open for the length of a `with` block."""
        return self._handle.turn("user")

    def assistant(self) -> AbstractContextManager[None]:
        """Keep an assistant turn open for the length of a `with` block. Forks inherit it."""
        return self._handle.turn("assistant")

    def call(self, call: Call[T]) -> T:
        """Run a sub-program on this context, with variables of its own."""
        if checked(call)._is_async:
            self._handle.link.note_wait()
        return call._run(State(self._handle))

    async def acall(self, call: Call[T]) -> T:
        return await checked(call)._arun(State(self._handle))

    def fork(self, count: int) -> Forks:
        """Branches that start with this context and these variables, and share its KV pages."""
        if not isinstance(count, int | Integral) or not 0 <= count <= ops.MAX_FORK_WIDTH:
            raise InputError(f"A fork may have up to {ops.MAX_FORK_WIDTH} branches, not {count!r}")
        return Forks([State(line, dict(self._variables)) for line in self._handle.fork(count)])

    def adopt(self, branch: "State") -> None:
        """Continue from where a branch is, with its variables. Nothing is computed again."""
        if not isinstance(branch, State) or branch._handle.link is not self._handle.link:
            raise InputError(f"A state can adopt only a branch of its own program, not {branch!r:.60}")
        self._handle.adopt(branch._handle)
        self._variables |= branch._variables

    def close(self) -> None:
        """Cancel this branch and its forks, and free their pages. Finished values stay readable."""
        self._handle.close()

    def _add(self, part: parts.Part | str) -> None:
        line = self._handle
        match part:
            case str():
                line.send(ops.Append(line.number, str.__str__(part)))
            case parts.TurnPart():
                if part.tools:
                    line.send(ops.DeclareTools(line.number, part.tools))
                with line.turn(part.role):
                    self += parts.Parts(part.parts)
            case parts.GenPart():
                reply = line.new_reply(part.name, shape=part.shape)
                fields = (part.sampling, part.constraint, part.on_budget, part.reply)
                self._keep(line.ask(ops.Generate(line.number, reply.id, *fields), reply))
            case parts.SelectPart():
                reply = line.new_reply(part.name)
                self._keep(line.ask(ops.Select(line.number, reply.id, part.options, part.terminator), reply))
            case Agent():
                self._keep(AgentLoop(part, line).reply)

    def _keep(self, reply: PendingResult) -> None:
        self._handle.ledger.add(reply)
        if reply.name is not None:
            self._variables[reply.name] = reply

    def _variable(self, name: str) -> PendingResult:
        if name not in self._variables:
            known = ", ".join(map(repr, self._variables)) or "none"
            raise UnknownVariableError(f"No variable is named {name!r}; this state has {known}")
        return self._variables[name]

    def _describe(self) -> PendingResult:
        reply = self._handle.new_reply()
        return self._handle.ask(ops.Describe(self._handle.number, reply.id), reply)

    def _context(self, reply: PendingResult) -> Context:
        with self._handle.reading(reply):
            context: Context = reply.future.result()
        return context


def _flattened(part: object, in_turn: bool) -> list[parts.Part | str]:
    """The parts in order, checked before any is sent, so that a mistake leaves the context as it was."""
    if isinstance(part, parts.Parts):
        return [piece for inner in part.parts for piece in _flattened(inner, in_turn)]
    if isinstance(part, parts.TurnPart):
        if in_turn:
            raise InputError(f"A {part.role} turn cannot begin inside another turn")
        _flattened(parts.Parts(part.parts), in_turn=True)
    if isinstance(part, Call):
        raise InputError("A sub-program is run with s.call(...), not added with +=")
    if not isinstance(part, parts.Part | str):
        raise InputError(
            f"A state takes text, a role or a model call, not {type(part).__name__}: {part!r:.60}"
        )
    return [part]
