"""Chooses the examples to show with a text."""

import numpy as np
from numpy.typing import NDArray

from forkwright.programs.extraction.task import Example, Task, as_json
from forkwright.programs.state import State

MOST_SHOWN = 8
_LEAST_CHARACTERS_PER_TOKEN = 2


def unit_vectors(s: State, texts: list[str]) -> NDArray[np.float32]:
    vectors = s.embed(texts, truncate=True)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.float32)


def nearest_examples(s: State, task: Task, text: str, tokens: int) -> list[Example]:
    """The nearest that fit in about `tokens` tokens. Their order is the same for every text."""
    order = list(range(len(task.examples)))
    if len(within(task, order, tokens)) < len(order):
        vectors, centrality = task.learned(s, _index)
        nearest = np.argsort(-(vectors @ unit_vectors(s, [text])[0]), kind="stable").tolist()
        # The examples that are chosen most often come first, so that texts share the start of their prompts.
        order = sorted(within(task, nearest, tokens), key=lambda index: -centrality[index])
    return [task.examples[index] for index in order]


def within(task: Task, order: list[int], tokens: int) -> list[int]:
    chosen, room = [], tokens * _LEAST_CHARACTERS_PER_TOKEN
    for index in order[:MOST_SHOWN]:
        text, value = task.examples[index]
        if (size := len(text.encode()) + len(as_json(value).encode()) + 32) <= room:
            chosen.append(index)
            room -= size
    return chosen


def _index(s: State, task: Task) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    vectors = unit_vectors(s, [example.text for example in task.examples])
    return vectors, vectors @ vectors.mean(0)
