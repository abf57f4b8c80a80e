"""Self-consistency: reason several times from one prompt, and take the most common answer.

python examples/voting.py [MODEL]
"""

import sys
from collections import Counter

import forkwright as fw


@fw.program
def vote(s: fw.State, question: str, voters: int = 7) -> Counter[int]:
    s += fw.user(f"{question} Work it out briefly.")
    forks = s.fork(voters)
    forks += fw.assistant(
        fw.gen("working", max_tokens=60, temperature=0.7),
        "\nThe answer is ",
        fw.gen("answer", schema={"type": "integer", "minimum": 0, "maximum": 999}, temperature=0),
    )
    return Counter(forks.join("answer"))


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    with fw.Runtime(model) as runtime:
        votes = runtime.run(vote("A box holds 6 eggs. How many eggs are in 4 boxes?"), seed=1).value
    for answer, count in votes.most_common():
        print(f"{answer}: {count} of {votes.total()} votes")


if __name__ == "__main__":
    main(*sys.argv[1:])
