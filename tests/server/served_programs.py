"""The programs that the tests' server offers by name."""

from __future__ import annotations

import enum
import sys
from typing import Annotated

from pydantic import BaseModel, Field

import forkwright as fw


class Tone(enum.Enum):
    WARM = "warm"
    COLD = "cold"


class Verdict(BaseModel):
    score: int = Field(ge=1, le=5)
    tone: Tone
    reason: str = Field(max_length=24)


@fw.program
def review(s: fw.State, essay: str) -> Verdict:
    """Judge an essay in three ways, and then as a whole."""
    s += fw.user(f"Essay:\n{essay}")
    aspects = ["clarity", "evidence", "style"]
    forks = s.fork(len(aspects))
    for branch, aspect in zip(forks, aspects, strict=True):
        branch += fw.user(f"Judge its {aspect}.")
        branch += fw.assistant(fw.gen("note", max_tokens=4))
    notes = forks.join("note")
    s += fw.user("Give a verdict from these notes:\n" + "\n".join(notes))
    s += fw.assistant(fw.gen("verdict", schema=Verdict))
    return s["verdict"]


@fw.program
async def story(s: fw.State, tokens: Annotated[int, Field(ge=1)] = 4) -> str:
    s += "Once upon a time\n" + fw.gen("story", max_tokens=tokens, ignore_eos=True)
    return await s.get("story")


@fw.program
def digits(s: fw.State, pattern: str = "[0-9]{40}"):
    s += "Digits:\n" + fw.gen("digits", regex=pattern, max_tokens=4)


@fw.program
def faulty(s: fw.State, fault: str):
    if fault == "surrogate":
        raise ValueError("half of \ud83d")
    return {"exit": sys.exit, "divide": lambda: 1 / 0, "object": object}[fault]()
