"""Reads a record from a text that fits the context."""

import math
from typing import Any

import numpy as np

from forkwright.programs import parts
from forkwright.programs.extraction.nearest import nearest_examples
from forkwright.programs.extraction.outline import outline
from forkwright.programs.extraction.reading import Reading
from forkwright.programs.extraction.retriever import log_softmax
from forkwright.programs.extraction.spellings import check_spellings
from forkwright.programs.extraction.tagger import Record, Tagger, trusted_tagger
from forkwright.programs.extraction.task import Example, Task, as_json, ask, generate
from forkwright.programs.schemas.navigation import allows_null, child, leaves, properties
from forkwright.programs.schemas.quote import QUOTE_SCHEMA
from forkwright.programs.state import State
from forkwright.protocol.events import FieldDetails
from forkwright.protocol.spans import locate

DEFAULT_INSTRUCTION = "Extract the facts from the text."

_TAGGER_WEIGHT, _MODEL_WEIGHT = 0.7, 0.3
"""Of their log-probabilities of a record."""
_FIELD_BONUS = 1.0
"""Both favour records that leave fields out."""
_UNPROPOSED = 0.3
"""The tagger's probability of a record that only the model proposes, as a share of its last proposal's."""


class RecordReader:
    def __init__(self, s: State, task: Task) -> None:
        self._task = task
        self._example_tokens = s.tokens_left() // 4
        self._tagger = trusted_tagger(task.examples)
        self.system = f"{task.instruction or DEFAULT_INSTRUCTION}\n{outline(task.schema)}"

    def read(self, s: State, text: str) -> Reading:
        shown = nearest_examples(s, self._task, text, self._example_tokens)
        tagged = self._tagger and self._tagger.suits(text) and self._choose(s, self._tagger, shown, text)
        return tagged or self._generate(s, shown, text)

    def _generate(self, s: State, shown: list[Example], text: str) -> Reading:
        question = ask(s, self.system, [(each.text, as_json(each.value)) for each in shown], text)
        (answer,) = question.fork(1)
        answer += generate(s, self._task.schema)
        details = answer.details("value")
        reading = Reading(answer["value"], details.confidence or 0.0, dict(details.fields))
        check_spellings(question, self._task, reading, text)
        question.close()
        return self._or_no_record(reading, text)

    def _or_no_record(self, reading: Reading, text: str) -> Reading:
        """A small model seldom answers null. It makes up values that the text does not have."""
        if not (allows_null(self._task.options) and isinstance(reading.value, dict)):
            return reading
        found = [
            _stands_in(leaf, text) and not reading.fields[pointer].overruled
            for pointer, leaf, options in leaves(reading.value, [self._task.schema], self._task.schema)
            if type(leaf) in (str, int, float)
            and not any(one.keys() & {"enum", "const", "pattern"} for one in options)
        ]
        missing = 1 - (sum(found) + 0.5) / (len(found) + 1)
        return Reading(None, missing, {"": FieldDetails(missing)}) if missing > 0.5 else reading

    def _choose(self, s: State, tagger: Tagger, shown: list[Example], text: str) -> Reading | None:
        """The model writes a record, and then scores it beside the tagger's."""
        question = ask(s, self.system, [(each.text, as_json(_in_text_order(*each))) for each in shown], text)
        written, scored = question.fork(2)
        written += generate(
            s, {"type": "object", "properties": dict.fromkeys(properties(self._task.options), QUOTE_SCHEMA)}
        )
        proposed = {as_json(record): (record, chance) for record, chance in tagger.records(text)}
        own = _in_text_order(text, written["value"])
        proposed.setdefault(as_json(own), (own, _UNPROPOSED * min(chance for _, chance in proposed.values())))
        valid = {
            key: pair
            for key, pair in proposed.items()
            if not self._task.fault(self._task.completed(pair[0]), text)
        }
        if valid:
            scored += parts.select("record", valid)
        chances = scored.details("record").probabilities if valid else {}
        question.close()
        scores = [_score(record, prior, chances[key]) for key, (record, prior) in valid.items()]
        coverage = sum(prior for _, prior in valid.values())
        return self._vote([record for record, _ in valid.values()], scores, coverage, text) if valid else None

    def _vote(self, records: list[Record], scores: list[float], coverage: float, text: str) -> Reading:
        """A field's confidence is that of all the records which agree on it."""
        shares = np.exp(log_softmax(np.array(scores))) * min(coverage, 1) ** 0.5
        value = self._task.completed(records[int(shares.argmax())])
        spans = locate(self._task.quotes(value), text)
        fields = {}
        for name in properties(self._task.options):
            agreeing = float(
                sum(shares[at] for at, record in enumerate(records) if record.get(name) == value.get(name))
            )
            fields[child("", name)] = FieldDetails(agreeing, span=spans.get(child("", name)))
        return Reading(value, float(shares.max()), fields)


def _score(record: Record, by_tagger: float, by_model: float) -> float:
    logprob = _TAGGER_WEIGHT * math.log(by_tagger) + _MODEL_WEIGHT * math.log(by_model + 1e-30)
    return logprob + _FIELD_BONUS * len(record)


def _in_text_order(text: str, value: Any) -> Any:
    """The filled fields in the order of the text, in which a model finds them most easily."""
    if not isinstance(value, dict):
        return value
    spans = locate({name: each for name, each in value.items() if isinstance(each, str)}, text)
    return {name: value[name] for name in sorted(spans, key=spans.__getitem__)}


def _stands_in(leaf: str | float, text: str) -> bool:
    """Whether its longest word or run of digits does, so that a date or a sum may be spelled another way."""
    words = "".join(each if each.isalnum() else " " for each in str(leaf).casefold()).split()
    return bool(words) and max(words, key=len) in text.casefold().replace(",", "")
