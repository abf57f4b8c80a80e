"""The demo's program, and its live display."""

import time
from collections import defaultdict

from pydantic import BaseModel, Field
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

import forkwright as fw

ASPECTS = ["clarity", "evidence", "style"]
ESSAY = (
    "Cities should plant more trees along their streets. On a summer afternoon a shaded pavement can be ten "
    "degrees cooler than a bare one, and people who can walk in comfort drive less. Trees also soak up rain "
    "that would otherwise flood the drains. Critics point to the cost of pruning and to roots that lift the "
    "paving, but both can be managed by choosing the right species. Our town planted two hundred limes on "
    "Harbour Road nine years ago, and its shops now have more customers than those of any other street. Few "
    "things that a council can buy grow more valuable every year. A tree does."
)


class Verdict(BaseModel):
    score: int = Field(ge=1, le=5)
    reason: str = Field(pattern=r'^[A-Z][^."\\]{9,299}\.$')  # One sentence.


@fw.program
def review(s: fw.State, essay: str) -> Verdict:
    s += fw.user(f"Essay:\n{essay}")
    forks = s.fork(len(ASPECTS))
    for branch, aspect in zip(forks, ASPECTS, strict=True):
        branch += fw.user(f"Judge the essay's {aspect} in one sentence.")
        branch += fw.assistant(
            f"The essay's {aspect} is", fw.gen("note", max_tokens=60, stop=[".", ",", "\n"])
        )
    notes = [f"Its {aspect} is{note}." for aspect, note in zip(ASPECTS, forks.join("note"), strict=True)]
    s += fw.user("\n".join(notes) + "\nAs JSON, give the essay a score from 1 to 5 and a short reason.")
    s += fw.assistant(fw.gen("verdict", schema=Verdict))
    verdict: Verdict = s["verdict"]
    return verdict


def show_review(model: str, seed: int) -> fw.Result[Verdict]:
    console = Console(highlight=False, markup=False)
    with fw.Runtime(model) as runtime:
        console.print(f"\n{ESSAY}\n", style="dim")
        console.print("Three branches judge this essay in one batch; the trunk joins them into a Verdict.\n")
        started = time.perf_counter()
        result = _stream_review(runtime, seed, console)
    usage = result.usage
    console.print(f"\n{result.value!r}\n", style="bold")
    console.print(
        f"Sharing saved {usage.cached_tokens} of {usage.prompt_tokens} prompt tokens, and the schema "
        f"dictated {usage.forced_tokens} of {usage.generated_tokens} generated tokens. "
        f"That took {time.perf_counter() - started:.1f} s."
    )
    return result


def _stream_review(runtime: fw.Runtime, seed: int, console: Console) -> fw.Result[Verdict]:
    texts: dict[str, str] = defaultdict(str, dict.fromkeys(ASPECTS, ""))
    with Live(console=console) as live:
        for event in runtime.stream(review(ESSAY), seed=seed, temperature=0.3):
            if event.kind == "text":
                texts[ASPECTS[event.branch[0]] if event.branch else "verdict"] += event.text
                live.update(_table(texts))
    assert isinstance(event, fw.Result)
    return event


def _table(texts: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    for label, text in texts.items():
        table.add_row(Text(label, style="cyan"), Text(text.strip()))
    return table
