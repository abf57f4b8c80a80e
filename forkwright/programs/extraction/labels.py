"""Classification: the retriever makes a shortlist, and the model weighs in where the retriever is unsure."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from forkwright.programs import parts
from forkwright.programs.extraction.nearest import unit_vectors, within
from forkwright.programs.extraction.outline import description
from forkwright.programs.extraction.reading import Reading
from forkwright.programs.extraction.retriever import Floats, Retriever, log_softmax
from forkwright.programs.extraction.task import Task, as_json, ask
from forkwright.programs.schemas.navigation import (
    Keywords,
    allows_null,
    applied,
    child,
    choices,
    listed,
    properties,
)
from forkwright.programs.state import State
from forkwright.protocol.events import FieldDetails

_SHORTLIST = 4
_FEW_LABELS = 12
"""Without examples, the model scores this many labels by itself."""
_SURE = 0.6
"""The model seldom changes a label to which the retriever, calibrated on many examples, gives this much."""
_MANY_EXAMPLES = 100
_CALIBRATION_EXAMPLES = 24
_WEIGHTS = np.linspace(0, 2, 21)
_LISTED_CHARACTERS = 4000


class Label(NamedTuple):
    name: str
    description: str
    value: Any


def labels_of(task: Task) -> list[Label]:
    """The labels, if the schema is a choice, or an object with one field that is."""
    fields = properties(task.options)
    if len(fields) != 1 or allows_null(task.options):
        return [label for label in _choices(task.options) if not task.fault(label.value, "")]
    ((key, schema),) = fields.items()
    labels = [label._replace(value={key: label.value}) for label in _choices(applied([schema], task.schema))]
    is_required = task.fault({}, "") is not None
    return [label for label in labels if is_required and not task.fault(label.value, "")]


def _choices(options: list[Keywords]) -> list[Label]:
    described = [
        (value, description([one]) if "const" in one else "") for one in options for value in choices([one])
    ]
    kinds = {kind for one in options if not choices([one]) for kind in map(str, listed(one, "type"))}
    described += [(True, ""), (False, "")] * ("boolean" in kinds) + [(None, "")] * allows_null(options)
    labels = {name: Label(name, text, value) for value, text in described for name in [_name(value)]}
    return list(labels.values()) if kinds <= {"boolean", "null"} and len(labels) > 1 else []


def _name(value: Any) -> str:
    return "none of these" if value is None else value if isinstance(value, str) else as_json(value)


class Classifier:
    def __init__(self, s: State, task: Task, labels: list[Label]) -> None:
        self._task, self._labels = task, labels
        indices = {as_json(label.value): index for index, label in enumerate(self._labels)}
        values = [label.value for label in self._labels]
        self._answers = [indices.get(as_json(one.value)) or values.index(one.value) for one in task.examples]
        self._example_tokens = s.tokens_left() // 4
        self.system = self._system()
        self._retriever: Retriever | None = None
        self._model_weight = 1.0
        if task.examples or len(self._labels) > _FEW_LABELS:
            names = [f"{label.name.replace('_', ' ')} {label.description}".strip() for label in self._labels]
            vectors = unit_vectors(s, names + [example.text for example in task.examples])
            self._retriever = Retriever(vectors[: len(names)], vectors[len(names) :], self._answers)
            self._model_weight = self._calibrate(s, self._retriever)

    def read(self, s: State, text: str) -> Reading:
        prior, nearest = log_softmax(np.zeros(len(self._labels))), list[int]()
        if self._retriever:
            (vector,) = unit_vectors(s, [text])
            prior, nearest = self._retriever.logprobs(vector), self._retriever.nearest(vector)
        if self._model_weight and self._is_unsure(prior):
            prior = _blend(prior, self._scores(self._ask(s, text, prior, nearest)), self._model_weight)
        probabilities = np.exp(prior).tolist()
        best, confidence = self._labels[int(prior.argmax())], max(probabilities)
        pointers = [child("", key) for key in properties(self._task.options)] or [""]
        names = (label.name for label in self._labels)
        fields = dict.fromkeys(pointers, FieldDetails(confidence))
        return Reading(best.value, confidence, fields, dict(zip(names, probabilities, strict=True)))

    def _system(self) -> str:
        lines = [f"- {label.name}: {label.description}".rstrip(": ") for label in self._labels]
        is_listed = len("".join(lines)) <= min(_LISTED_CHARACTERS, 3 * self._example_tokens)
        about = description([*self._task.options, *properties(self._task.options).values()])
        request = (
            "\n".join(["Reply with one of these labels:", *lines]) if is_listed else "Reply with its label."
        )
        return "\n".join(filter(None, [self._task.instruction or "Classify the text.", about, request]))

    def _is_unsure(self, prior: Floats) -> bool:
        return len(self._answers) < _MANY_EXAMPLES or bool(prior.max() < np.log(_SURE))

    def _ask(self, s: State, text: str, prior: Floats, nearest: Sequence[int]) -> State:
        """Queue the scoring of a shortlist, with the nearest example of each of its labels."""
        count = _SHORTLIST if self._answers else _FEW_LABELS
        shortlist = sorted(np.argsort(-prior, kind="stable")[:count])
        each = max(_SHORTLIST // len(shortlist), 1)
        chosen = [
            at for label in shortlist for at in [at for at in nearest if self._answers[at] == label][:each]
        ]
        shown = sorted(within(self._task, chosen, self._example_tokens))
        replies = [(self._task.examples[at].text, self._labels[self._answers[at]].name) for at in shown]
        branch = ask(s, self.system, replies, text)
        branch += parts.select("label", [self._labels[index].name for index in shortlist])
        return branch

    def _scores(self, branch: State) -> dict[int, float]:
        found = branch.details("label").probabilities
        branch.close()
        return {
            at: np.log(found[one.name] + 1e-12) for at, one in enumerate(self._labels) if one.name in found
        }

    def _calibrate(self, s: State, retriever: Retriever) -> float:
        """The model's weight that best explains a sample of examples, each left out in turn."""
        unsure = [at for at, prior in enumerate(retriever.held_out) if self._is_unsure(prior)]
        sample = unsure[:: max(-(-len(unsure) // _CALIBRATION_EXAMPLES), 1)]
        others = {
            at: [one for one in retriever.nearest(retriever.vector_of(at)) if one != at] for at in sample
        }
        branches = {
            at: self._ask(s, self._task.examples[at].text, retriever.held_out[at], others[at])
            for at in sample
        }
        scores = {at: self._scores(branch) for at, branch in branches.items()}

        def fit(weight: float) -> float:
            logprobs = (
                _blend(retriever.held_out[at], scores[at], weight)[self._answers[at]] for at in sample
            )
            return float(sum(logprobs) - 2 * (weight - 0.5) ** 2)

        return float(max(_WEIGHTS, key=fit))


def _blend(prior: Floats, scores: dict[int, float], weight: float) -> Floats:
    """The model shares out the probability that the shortlist has. The other labels keep theirs."""
    shortlist, blended = list(scores), prior.copy()
    shares = log_softmax(prior[shortlist] + weight * np.array(list(scores.values())))
    blended[shortlist] = shares + np.logaddexp.reduce(prior[shortlist])
    return blended
