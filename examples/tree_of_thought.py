"""Tree-of-thought search: propose steps, let the model rate each, and continue from the best.

python examples/tree_of_thought.py [MODEL]
"""

import sys

import forkwright as fw


@fw.program
def plan(s: fw.State, goal: str, depth: int = 3, width: int = 3) -> list[str]:
    s += fw.user(f"Give short numbered steps to {goal}.")
    steps = []
    with s.assistant():
        for number in range(1, depth + 1):
            proposals = s.fork(width)
            proposals += f"{number}." + fw.gen("step", max_tokens=20, stop="\n", temperature=0.8) + "\n"
            # Each rating runs on its own fork, so it stays out of the proposal's context.
            raters = [proposal.fork(1)[0] for proposal in proposals]
            for rater in raters:
                rater += fw.user("Is the last step useful?") + fw.select(
                    "useful", ["Yes", "No"], terminator=""
                )
            ratings = [rater.details("useful").probabilities["Yes"] for rater in raters]
            s.adopt(proposals[ratings.index(max(ratings))])
            proposals.close()
            steps.append(s["step"].strip())
    return steps


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    with fw.Runtime(model) as runtime:
        result = runtime.run(plan("mend a bicycle's flat tyre"), seed=1)
    print(*result.value, result.usage, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
