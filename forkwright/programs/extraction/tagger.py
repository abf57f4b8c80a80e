"""Proposes records by tagging a text's words, with a conditional random field trained on the examples.

A small model knows what a name is, but not where this task's fields begin and end. The tagger learns that
from a few dozen examples. It applies to flat records whose values stand in their texts.
"""

import heapq
import math
import re
import threading
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pycrfsuite

from forkwright.programs.extraction.task import Example
from forkwright.protocol.spans import locate

Record = dict[str, str]

_WORD = re.compile(r"[^\W\d_]+|\d+|\S")
_OUTSIDE = "O"
_TRAINING = {
    "c1": 0.0,
    "c2": 0.02,
    "max_iterations": 100,
    "feature.possible_transitions": True,
    "feature.possible_states": True,
}
_FEWEST_EXAMPLES, _MOST_EXAMPLES = 16, 1000
_LONGEST_TEXT = 2000
_FOLDS = 4
_LEAST_PROPOSED = 0.35
_PROPOSALS = 12
_LEAST_SHARE = 0.003
"""Of the best proposal's probability."""
_BEAM = 48
_LEAST_MARGINAL = 1e-3


def trusted_tagger(examples: Sequence[Example]) -> "Tagger | None":
    """A tagger, if the examples suit one, and if it often proposes the right record for held-out ones."""
    usable = [example for example in examples if _is_taggable(*example)][:_MOST_EXAMPLES]
    if len(usable) < max(_FEWEST_EXAMPLES, 0.9 * min(len(examples), _MOST_EXAMPLES)):
        return None
    proposed = 0
    for fold in range(_FOLDS):
        tagger = Tagger([example for at, example in enumerate(usable) if at % _FOLDS != fold])
        for text, value in usable[fold::_FOLDS]:
            filled = {name: each for name, each in value.items() if each}
            proposed += any(record == filled for record, _ in tagger.records(text))
    return Tagger(usable) if proposed >= _LEAST_PROPOSED * len(usable) else None


def _is_taggable(text: str, value: Any) -> bool:
    fields = value.values() if isinstance(value, dict) and len(text) <= _LONGEST_TEXT else [0]
    return all(each is None or (isinstance(each, str) and each in text) for each in fields)


class Tagger:
    """Thread-safe."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._fields = sorted({name for _, value in examples for name in value})
        self._longest = max(len(text) for text, _ in examples)
        trainer = pycrfsuite.Trainer(params=_TRAINING, verbose=False)
        for text, value in examples:
            trainer.append(_features(text), self._tags(text, value))
        with TemporaryDirectory() as folder:
            trainer.train(path := f"{folder}/model")
            self._model = Path(path).read_bytes()  # The library does not keep a reference to it.
        self._tagger = pycrfsuite.Tagger()
        self._tagger.open_inmemory(self._model)
        self._lock = threading.Lock()

    def suits(self, text: str) -> bool:
        """A text that is far longer than the examples is unlike them."""
        return bool(text.strip()) and len(text) <= 3 * self._longest

    def records(self, text: str) -> list[tuple[Record, float]]:
        """The best records with their probabilities, in order. Their keys are in the text's order."""
        words = list(_WORD.finditer(text))
        with self._lock:
            self._tagger.set(_features(text))
            found = [
                (self._record(text, words, tags), self._tagger.probability(tags))
                for tags in self._search(len(words))
            ]
        best = heapq.nlargest(_PROPOSALS, found, key=lambda pair: pair[1])
        return [
            (record, max(chance, 1e-30)) for record, chance in best if chance >= _LEAST_SHARE * best[0][1]
        ]

    def _search(self, length: int) -> list[list[str]]:
        """A beam search over each word's marginals, for taggings in which no field comes twice."""
        beam: list[tuple[float, list[str]]] = [(0.0, [])]
        for at in range(length):
            marginals = {tag: self._tagger.marginal(tag, at) for tag in self._tagger.labels()}
            likely = {
                tag: math.log(p + 1e-12)
                for tag, p in marginals.items()
                if p > _LEAST_MARGINAL or tag == _OUTSIDE
            }
            grown = (
                (score + logprob, [*tags, tag])
                for score, tags in beam
                for tag, logprob in likely.items()
                if _may_follow(tags, tag)
            )
            beam = heapq.nlargest(_BEAM, grown)
        return [tags for _, tags in beam]

    def _tags(self, text: str, value: dict[str, Any]) -> list[str]:
        """`B3` begins the field with index 3, and `I3` continues it."""
        longest_first = sorted((name for name in value if value[name]), key=lambda name: -len(value[name]))
        words = list(_WORD.finditer(text))
        tags = [_OUTSIDE] * len(words)
        for name, (start, end) in locate({name: value[name] for name in longest_first}, text).items():
            inside = [at for at, word in enumerate(words) if word.start() < end and word.end() > start]
            for at in inside:
                tags[at] = f"{'B' if at == inside[0] else 'I'}{self._fields.index(name)}"
        return tags

    def _record(self, text: str, words: list[re.Match[str]], tags: list[str]) -> Record:
        runs = groupby(zip(tags, words, strict=True), lambda pair: pair[0][1:])
        spans = {index: [word for _, word in run] for index, run in runs if index}
        return {
            self._fields[int(index)]: text[run[0].start() : run[-1].end()] for index, run in spans.items()
        }


def _may_follow(tags: list[str], tag: str) -> bool:
    if tag.startswith("I"):
        return bool(tags) and tags[-1][1:] == tag[1:]
    return tag == _OUTSIDE or tag not in tags


def _features(text: str) -> list[list[str]]:
    words = ["<s>", "<s>", *_WORD.findall(text), "</s>", "</s>"]
    return [list(_features_of(words[at - 2 : at + 3])) for at in range(2, len(words) - 2)]


def _features_of(window: list[str]) -> Iterator[str]:
    """Of the middle word of five."""
    words, shapes = [word.lower() for word in window], [_shape(word) for word in window]
    yield from (f"word{at}={word}" for at, word in enumerate(words))
    yield from (f"shape{at}={shapes[at]}" for at in (1, 2, 3))
    yield from (f"words{at}={words[at : at + 2]}" for at in (0, 1, 2))
    yield from (f"shapes{at}={shapes[at : at + 2]}" for at in (1, 2))
    yield from (
        f"prefix={words[2][:3]}",
        f"prefix={words[2][:5]}",
        f"suffix={words[2][-2:]}",
        f"suffix={words[2][-3:]}",
    )
    yield from ("bias", f"after={words[1]},{shapes[2]}")


def _shape(word: str) -> str:
    if word.isdigit() or word.isupper():
        return ("0" if word.isdigit() else "A") * min(len(word), 4)
    return "Aa" if word.istitle() else "a" if word.isalpha() else word
