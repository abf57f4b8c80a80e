"""An LLM judge: one branch for each criterion, and scores as expectations over the grades.

python examples/judge.py [MODEL]
"""

import sys

import forkwright as fw

CRITERIA = ["accuracy", "clarity", "politeness"]
GRADES = {"poor": 1, "fair": 2, "good": 3, "excellent": 4}


@fw.program
def judge(s: fw.State, question: str, answer: str) -> dict[str, float]:
    s += fw.user(f"Question: {question}\nAnswer: {answer}")
    forks = s.fork(len(CRITERIA))
    for branch, criterion in zip(forks, CRITERIA, strict=True):
        branch += fw.user(f"Comment on the answer's {criterion} in one sentence.")
        with branch.assistant():
            branch += fw.gen("reason", max_tokens=24, stop="\n")
            branch += f"\nOverall, its {criterion} is " + fw.select("grade", GRADES, terminator="")
    chances = [branch.details("grade").probabilities for branch in forks]
    scores = [sum(GRADES[grade] * chance for grade, chance in grades.items()) for grades in chances]
    return {criterion: round(score, 2) for criterion, score in zip(CRITERIA, scores, strict=True)}


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    with fw.Runtime(model) as runtime:
        call = judge("Why is the sky blue?", "Air scatters blue light more than red light.")
        print(runtime.run(call, temperature=0).value)


if __name__ == "__main__":
    main(*sys.argv[1:])
