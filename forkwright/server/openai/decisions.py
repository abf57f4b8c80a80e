"""`/v1/decisions`. Each question is a fork of the input, and a `select` among its answers."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from forkwright.protocol import operations as ops
from forkwright.protocol.events import Details, Usage
from forkwright.server.core.parameters import CommonParameters, parse, read_body
from forkwright.server.core.session import AsyncSession
from forkwright.server.errors import bad_parameter
from forkwright.server.openai.responses.items import Parts, read_parts, turns_of
from forkwright.server.openai.responses.response import encode_usage
from forkwright.server.service import service_of
from forkwright.server.wire import Json, json_response

MAX_QUESTIONS = 400
MAX_CHOICES = 255

_OPEN_OPTIONS = 512
"""Each option that is being scored holds a copy of the prompt's ids, so further questions wait their turn."""


class Predicate(msgspec.Struct, tag="predicate"):
    instructions: Parts
    name: str | None = None

    def prompt(self) -> ops.Content:
        parts = ops.parts_of(read_parts(self.instructions))
        is_question = any(isinstance(part, str) and "?" in part for part in parts)
        return ops.content_of(["" if is_question else "Is this true? ", *parts, "\nAnswer yes or no."], "")

    def select(self) -> ops.Select:
        """Nothing is scored after the word, since a model may go on to explain it."""
        return ops.Select(0, 0, ("Yes", "yes", "No", "no"), terminator="")

    def answer(self, chances: Sequence[float]) -> Json:
        return {"type": "predicate", "probability": min(sum(chances[:2]), 1.0)}


class Choice(msgspec.Struct):
    value: Any
    description: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.value, str | bool):  # As a field's type, it would let 1 pass for true.
            raise ValueError("a value must be a string or a boolean")


class ChoiceQuestion(msgspec.Struct, tag="choice"):
    instructions: Parts
    choices: Annotated[list[Choice], Meta(min_length=2, max_length=MAX_CHOICES)]
    name: str | None = None

    def __post_init__(self) -> None:
        _check_unique([choice.value for choice in self.choices])

    def prompt(self) -> ops.Content:
        return read_parts(self.instructions)

    def select(self) -> ops.Select:
        values = [choice.value for choice in self.choices]
        return _select(values, [choice.description for choice in self.choices])

    def answer(self, chances: Sequence[float]) -> Json:
        pairs = list(zip(self.choices, chances, strict=True))
        return {
            "type": "choice",
            "choice": max(pairs, key=lambda pair: pair[1])[0].value,
            "confidence": max(chances),
            "probabilities": [{"value": choice.value, "probability": chance} for choice, chance in pairs],
        }


class Level(msgspec.Struct):
    label: str
    description: str | None = None


class ScoreQuestion(msgspec.Struct, tag="score"):
    instructions: Parts
    levels: Annotated[list[Level], Meta(min_length=2, max_length=MAX_CHOICES)]
    name: str | None = None

    def __post_init__(self) -> None:
        _check_unique([level.label for level in self.levels])

    def prompt(self) -> ops.Content:
        return read_parts(self.instructions)

    def select(self) -> ops.Select:
        return _select([level.label for level in self.levels], [level.description for level in self.levels])

    def answer(self, chances: Sequence[float]) -> Json:
        """Levels count from 0, and the score is their mean under the probabilities."""
        return {
            "type": "score",
            "score": sum(value * chance for value, chance in enumerate(chances)),
            "confidence": max(chances),
            "probabilities": [
                {"label": level.label, "value": value, "probability": chances[value]}
                for value, level in enumerate(self.levels)
            ],
        }


Question = Predicate | ChoiceQuestion | ScoreQuestion


class DecisionRequest(msgspec.Struct):
    input: str | Annotated[list[Json], Meta(min_length=1)]
    questions: Annotated[list[Question], Meta(min_length=1, max_length=MAX_QUESTIONS)]


async def decisions(request: Request) -> Response:
    service, body = service_of(request), await read_body(request, {"stream": (False,)})
    given, parameters = parse(body, DecisionRequest), parse(body, CommonParameters)
    edits = _shared_prompt(turns_of(given.input))
    with closing(AsyncSession(service.backend, parameters.session_options(service), edits)) as session:
        results = await _ask(session, given.questions)
    answers = [
        {"name": question.name} | question.answer(list(details.probabilities.values()))
        for question, details in zip(given.questions, results, strict=True)
    ]
    model = parameters.model or service.model
    return json_response({"model": model, "answers": answers, "usage": encode_usage(_usage(results))})


def _shared_prompt(turns: list[ops.AddMessage]) -> list[ops.Edit]:
    """It ends inside a user's turn, which each question completes."""
    if not turns:
        raise bad_parameter("input", "is empty")
    if turns[-1].role != "user":
        return [*turns, ops.BeginTurn(0, "user")]
    return [*turns[:-1], ops.BeginTurn(0, "user"), *ops.appends(0, turns[-1].content), ops.Append(0, "\n\n")]


async def _ask(session: AsyncSession, questions: list[Question]) -> list[Details]:
    results: dict[int, Details] = {}
    open_options: dict[int, int] = {}

    async def collect() -> None:
        state, results[state] = await session.outcome(Details)
        del open_options[state]
        session.send(ops.Close(state))

    states = range(1, len(questions) + 1)
    session.send(ops.Fork(0, tuple(states)))
    for state, question in zip(states, questions, strict=True):
        while sum(open_options.values()) >= _OPEN_OPTIONS:
            await collect()
        select = replace(question.select(), state=state, id=state)
        open_options[state] = len(select.options)
        session.send(*ops.appends(state, question.prompt()), ops.EndTurn(state), select)
    while open_options:
        await collect()
    return [results[state] for state in states]


def _usage(results: list[Details]) -> Usage:
    """Each token counts once, however many questions share it."""
    cached = min(details.usage.cached_tokens for details in results)
    return Usage(cached + sum(details.usage.computed_tokens for details in results), cached)


def _select(values: Sequence[str | bool], descriptions: Sequence[str | None]) -> ops.Select:
    labels = [value if isinstance(value, str) else json.dumps(value) for value in values]
    if len(set(map(str.strip, labels)) - {""}) < len(labels):  # As with true and "true".
        labels = [json.dumps(value, ensure_ascii=False) for value in values]
    return ops.Select(0, 0, tuple(labels), descriptions=tuple(each or "" for each in descriptions))


def _check_unique(values: Sequence[str | bool]) -> None:
    [(value, times)] = Counter(values).most_common(1)
    if times > 1:
        raise ValueError(f"{value!r:.60} is listed twice")
