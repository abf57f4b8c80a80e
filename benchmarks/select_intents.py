"""`select` beside greedy masked decoding, on BANKING77 (PolyAI; Casanueva et al., 2020; CC BY 4.0).

python benchmarks/select_intents.py banking77.csv [MODEL [ROWS]]
"""

import csv
import random
import re
import sys
import time

import forkwright as fw
from forkwright.programs.parts import Part


@fw.program
def classify(s: fw.State, message: str, intents: list[str], choice: Part) -> str:
    s += fw.system(f"Name the intent of the customer's message. The intents are: {', '.join(intents)}.")
    s += fw.user(message)
    s += fw.assistant("Intent: ", choice)
    return s["intent"]


def main(path: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", count: str = "200") -> None:
    with open(path, newline="", encoding="utf-8") as file:
        _, *rows = ((message, intent.replace("_", " ").lower()) for message, intent in csv.reader(file))
    intents = sorted({intent for _, intent in rows})
    sample = random.Random(0).sample(rows, int(count))
    choices = {
        "greedy under a mask": fw.gen("intent", regex="|".join(map(re.escape, intents)), temperature=0),
        "select": fw.select("intent", intents),
    }
    with fw.Runtime(model) as runtime:
        for method, choice in choices.items():
            started = time.perf_counter()
            calls = (classify(message, intents, choice) for message, _ in sample)
            results = runtime.map(calls, cache_salt=method, logprobs=False)
            right = sum(result.value == intent for result, (_, intent) in zip(results, sample, strict=True))
            print(f"{method}: {right} of {count} right, {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
