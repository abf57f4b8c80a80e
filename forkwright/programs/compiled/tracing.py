"""A `State` that records the program's operations as steps instead of running them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any, Literal, NoReturn, Self, TypeVar

import msgspec

from forkwright.programs import parts
from forkwright.programs.compiled import annotations
from forkwright.programs.compiled.placeholders import Placeholders
from forkwright.programs.compiled.symbols import Symbol, Symbols
from forkwright.programs.images import ImagePart
from forkwright.programs.schemas.data import to_data
from forkwright.programs.schemas.value_types import ValueType
from forkwright.programs.state import Call, Forks, State, checked
from forkwright.protocol import compiled
from forkwright.protocol import operations as ops
from forkwright.protocol.errors import InputError, UnknownVariableError

T = TypeVar("T")
Item = TypeVar("Item")


class ProgramRecorder:
    def __init__(self, placeholders: Placeholders) -> None:
        self.symbols = Symbols(placeholders)
        self.steps: list[compiled.Step] = []
        self.bodies: set[Callable[..., Any]] = set()
        self.states = count(1)
        self.values = count()
        self.in_turn: set[int] = set()
        """The contexts that have a turn open."""

    @contextmanager
    def lane(self) -> Iterator[list[compiled.Step]]:
        """Collect the steps of one concurrent sub-program in a separate list."""
        outer, self.steps = self.steps, []
        try:
            yield self.steps
        finally:
            self.steps = outer

    def check_type(self, label: str, annotation: Any) -> None:
        if annotations.runs_code(annotation):
            self.symbols.refuse(f"The type of {label} runs Python of its own, such as a validator")


class TracedState(State):
    def __init__(self, recorder: ProgramRecorder, number: int, context: int, types: dict[str, Any]) -> None:
        self._recorder = recorder
        self._number = number
        self._context_number = context
        self._types = types

    def __iadd__(self, part: parts.Part | str) -> Self:
        match part:
            case str():
                self._record(compiled.AppendStep, self._recorder.symbols.placeholders.read(part))
            case parts.Parts():
                for inner in part.parts:
                    self.__iadd__(inner)
            case parts.TurnPart() if part.role != "tool" and not part.tools:
                with self._turn(part.role):
                    self.__iadd__(parts.Parts(part.parts))
            case parts.GenPart():
                self._generate(part)
            case parts.SelectPart():
                self._select(part)
            case parts.MessagesPart() | ImagePart():
                self._recorder.symbols.refuse("A compiled program cannot use fw.messages or fw.image")
            case parts.Part():
                self._recorder.symbols.refuse("Tools and agents run Python, so they cannot be compiled")
            case _:
                raise InputError(f"A state takes text, a role or a model call, not {part!r:.60}")
        return self

    def __getitem__(self, name: str) -> Any:
        if name not in self._types:
            raise UnknownVariableError(f"No variable is named {name!r}")
        self._record(compiled.ReadStep, name, number := next(self._recorder.values))
        return self._recorder.symbols.make(f"s[{name!r}]", compiled.Reference(number), self._types[name])

    def __contains__(self, name: str) -> bool:
        return name in self._types

    async def get(self, name: str) -> Any:
        return self[name]

    def _inspect(self, *name: object, **named: object) -> NoReturn:
        self._recorder.symbols.refuse(
            "A compiled program cannot use s.details, s.text, s.messages, s.tokens_left, s.embed, s.set "
            "or s.save"
        )

    details = adetails = text = atext = messages = amessages = tokens_left = embed = set = _inspect
    save = asave = _inspect

    def system(self) -> AbstractContextManager[None]:
        return self._turn("system")

    def user(self) -> AbstractContextManager[None]:
        return self._turn("user")

    def assistant(self) -> AbstractContextManager[None]:
        return self._turn("assistant")

    def call(self, call: Call[T]) -> T:
        self._recorder.bodies.add(checked(call)._body)
        self._record(compiled.EnterStep, inner := next(self._recorder.states))
        return call._run(TracedState(self._recorder, inner, self._context_number, {}))

    async def acall(self, call: Call[T]) -> T:
        return self.call(call)

    def fork(self, count: int) -> Forks:
        if isinstance(count, Symbol):
            count._info_.refuse("fork by")
        if not isinstance(count, int) or not 0 <= count <= ops.MAX_FORK_WIDTH:
            raise InputError(f"A fork may have up to {ops.MAX_FORK_WIDTH} branches, not {count!r}")
        self._record(compiled.ForkStep, numbers := tuple(next(self._recorder.states) for _ in range(count)))
        branches: list[State] = [TracedState(self._recorder, n, n, dict(self._types)) for n in numbers]
        return TracedForks(self._recorder, branches)

    def adopt(self, branch: State) -> None:
        if not isinstance(branch, TracedState):
            raise InputError(f"A state can adopt only a branch of its own program, not {branch!r:.60}")
        self._record(compiled.AdoptStep, branch._number)
        self._types |= branch._types

    def close(self) -> None:
        self._record(compiled.CloseStep)

    def _record(self, step: Callable[..., compiled.Step], *fields: object, **named: object) -> None:
        self._recorder.steps.append(step(self._number, *fields, **named))

    def _declare(self, name: str | None, annotation: Any) -> None:
        if name is not None:
            self._types[name] = annotation

    @contextmanager
    def _turn(self, role: Literal["system", "user", "assistant"]) -> Iterator[None]:
        if self._context_number in self._recorder.in_turn:
            raise InputError(f"A {role} turn cannot begin inside another turn")
        self._recorder.in_turn.add(self._context_number)
        self._record(compiled.BeginStep, role)
        try:
            yield
        finally:
            self._recorder.in_turn.remove(self._context_number)
            self._record(compiled.EndStep)

    def _select(self, select: parts.SelectPart) -> None:
        symbols, annotation = (
            self._recorder.symbols,
            select.value_type.annotation if select.value_type else str,
        )
        if select.value_type and any(to_data(select.value_type.decode(one)) != one for one in select.options):
            symbols.refuse("A compiled select takes only an Enum or a Literal whose values are strings")
        if not all(isinstance(symbols.placeholders.read(one), str) for one in select.descriptions):
            symbols.refuse("The descriptions of a compiled select must be fixed text")
        options = tuple(map(symbols.placeholders.read, select.options))
        self._record(compiled.SelectStep, options, select.name, select.terminator, select.descriptions)
        self._declare(select.name, annotation)

    def _generate(self, gen: parts.GenPart) -> None:
        fields: dict[str, Any] = {"on_budget": gen.on_budget}
        if gen.source is not None:
            fields["source"] = self._recorder.symbols.placeholders.read(gen.source)
        if gen.reply:
            fields["reasoning_tokens"] = gen.reply.reasoning_tokens
        match gen.constraint:
            case ops.Regex(pattern=pattern):
                fields["regex"] = pattern
            case ops.Ebnf(text=text):
                fields["grammar"] = text
        annotation = _annotation(gen.value_type)
        if gen.value_type and annotation is annotations.Json:
            fields["schema"] = gen.value_type.schema
        elif gen.value_type:
            self._recorder.check_type(f"s[{gen.name!r}]", annotation)
            fields |= {"schema": annotations.schema_with_defaults(gen.value_type), "typed": True}
        self._record(compiled.GenStep, gen.name, msgspec.to_builtins(gen.sampling), **fields)
        self._declare(gen.name, annotation)


def _annotation(value_type: ValueType | None) -> Any:
    if value_type is None:
        return str
    return annotations.Json if value_type.annotation is Any else value_type.annotation


class TracedForks(Forks):
    def __init__(self, recorder: ProgramRecorder, branches: list[State]) -> None:
        super().__init__(branches)
        self._recorder = recorder

    def __getitem__(self, index: Any) -> Any:
        chosen = self._branches[index]
        return TracedForks(self._recorder, chosen) if isinstance(index, slice) else chosen

    def join(self, name: str, *, return_errors: bool = False) -> list[Any]:
        self._check_errors(return_errors)
        return super().join(name)

    async def ajoin(self, name: str, *, return_errors: bool = False) -> list[Any]:
        return self.join(name, return_errors=return_errors)

    def map(
        self, program: Callable[[Item], Call[T]], items: Iterable[Item], *, return_errors: bool = False
    ) -> list[T]:
        self._check_errors(return_errors)
        values, lanes = [], []
        for branch, call in self._pair_calls(program, items):
            with self._recorder.lane() as steps:
                values.append(branch.call(call))
            lanes.append(tuple(steps))
        self._recorder.steps.append(compiled.TogetherStep(tuple(lanes)))
        return values

    async def amap(
        self, program: Callable[[Item], Call[T]], items: Iterable[Item], *, return_errors: bool = False
    ) -> list[T]:
        return self.map(program, items, return_errors=return_errors)

    def _choose(self, test: object) -> NoReturn:
        self._recorder.symbols.refuse("A compiled program cannot use forks.first, whose test is Python")

    first = afirst = _choose

    def _check_errors(self, return_errors: bool) -> None:
        if return_errors:
            self._recorder.symbols.refuse(
                "A compiled program ends at its first failure, so it has no return_errors"
            )
