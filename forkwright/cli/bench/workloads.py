"""Workloads as data, so that every target runs the same ones in its own best way."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
"""For free text. Ignoring EOS makes every target generate the same number of tokens."""


@dataclass(frozen=True)
class BenchRequest:
    """One model call: a chat turn with a greedy JSON reply if it has a schema, or else a text completion."""

    text: str
    max_tokens: int
    schema: dict[str, Any] | None = None


@dataclass(frozen=True)
class Script:
    """One program. A stage with several requests is a fork, whose outputs are appended to the trunk."""

    stages: list[list[BenchRequest]]
    system: str | None = None


Workload = Callable[[random.Random], list[Script]]


def solo(rng: random.Random) -> list[Script]:
    """One stream: 200 words in, 128 tokens out."""
    return [Script([[BenchRequest(_prose(rng, 200), 128)]])]


def shared(rng: random.Random) -> list[Script]:
    """32 requests that share about 1,000 tokens, with 32 tokens out."""
    prefix = _prose(rng, 900)
    return [Script([[BenchRequest(f"{prefix}\n{_prose(rng, 12)}", 32)]]) for _ in range(32)]


def batch(rng: random.Random) -> list[Script]:
    """32 unrelated requests: 60 words in, 48 tokens out."""
    return [Script([[BenchRequest(_prose(rng, 60), 48)]]) for _ in range(32)]


def tree(rng: random.Random) -> list[Script]:
    """3 programs that read 500 words, fork eight ways, join and conclude."""
    views = [BenchRequest(f"\nView {number}:", 32) for number in range(8)]
    return [
        Script([[BenchRequest(f"{_prose(rng, 500)}\nPlan:", 16)], views, [BenchRequest("\nIn sum:", 24)]])
        for _ in range(3)
    ]


def extract(rng: random.Random) -> list[Script]:
    """16 passages under one instruction, each to a JSON record."""
    system = f"{_prose(rng, 200)}\nDescribe the passage as JSON."
    return [Script([[BenchRequest(_prose(rng, 50), 200, _DESCRIPTION)]], system) for _ in range(16)]


def agent(rng: random.Random) -> list[Script]:
    """8 conversations under one long system prompt, of four JSON answers each."""
    system = f"{_prose(rng, 500)}\nLook things up, as JSON."
    return [
        Script([[BenchRequest(_prose(rng, 30), 100, _LOOKUP)] for _ in range(4)], system) for _ in range(8)
    ]


WORKLOADS: dict[str, Workload] = {work.__name__: work for work in (solo, shared, batch, tree, extract, agent)}


def _object_schema(**fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


_DESCRIPTION = _object_schema(
    main_subject={"type": "string", "maxLength": 30},
    intended_reader={"enum": ["beginner", "practitioner", "specialist"]},
    contains_example={"type": "boolean"},
    difficulty_rating={"type": "integer", "minimum": 1, "maximum": 10},
)
_LOOKUP = _object_schema(
    source={"enum": ["glossary", "reference_manual"]},
    query={"type": "string", "maxLength": 20},
    result_count={"type": "integer", "minimum": 1, "maximum": 9},
)


def _prose(rng: random.Random, length: int) -> str:
    """`length` words of English, after a random number that keeps them from hitting a prefix cache."""
    words = _words()
    start = rng.randrange(len(words) - length)
    return " ".join([str(rng.randrange(10**5)), *words[start : start + length]])


@cache
def _words() -> list[str]:
    """Real English that every Python has: the language reference."""
    from pydoc_data.topics import topics

    return [word for text in topics.values() for word in text.split() if word.strip(".,").isalpha()]
