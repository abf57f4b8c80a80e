"""One stream of new text with and without drafts: its speed, and how many draft tokens are accepted.

    python benchmarks/speculation.py MODEL DRAFT

No head is trained on these prompts.
"""

import sys
import time
from contextlib import ExitStack

import forkwright as fw

PROMPTS = [
    "Write a short story about a lighthouse keeper who finds a clock on the beach.",
    "Explain how a refrigerator keeps food cold.",
    "What should I think about before adopting an elderly dog?",
    "Write an email asking my landlord to repair the heating.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Why did the Roman Republic end?",
    "A train covers 210 km in 3 hours. How long does it take for 490 km? Show your steps.",
    "Compare renting and buying a bicycle for a student.",
]


@fw.program
def reply(s: fw.State, prompt: str) -> str:
    s += fw.user(prompt) + fw.assistant(fw.gen("reply", max_tokens=128))
    return s["reply"]


def compare(runtimes: dict[str, fw.Runtime], temperature: float) -> None:
    totals = {name: [0.0, 0, 0, 0] for name in runtimes}
    for prompt in PROMPTS:
        texts = set()
        for name, runtime in runtimes.items():
            steps, started = runtime.stats().steps, time.perf_counter()
            result = runtime.run(reply(prompt), temperature=temperature, seed=1)
            seconds, usage, steps = time.perf_counter() - started, result.usage, runtime.stats().steps - steps
            drafted = usage.computed_tokens - (usage.prompt_tokens - usage.cached_tokens) - (steps - 1)
            totals[name] = list(
                map(sum, zip(totals[name], (seconds, usage.generated_tokens, steps, drafted), strict=True))
            )
            texts.add(result.value)
        assert len(texts) == 1, "Drafts changed the text"
    print(f"temperature {temperature}")
    for name, (seconds, tokens, steps, drafted) in totals.items():
        rate = f", {(tokens - steps) / drafted:.0%} of draft tokens accepted" if drafted else ""
        print(
            f"  {name}: {tokens / seconds:.1f} tokens/s, {totals['none'][0] / seconds:.2f}×, "
            f"{tokens / steps:.2f} tokens a step{rate}"
        )


if __name__ == "__main__":
    model, draft = sys.argv[1:]
    with ExitStack() as stack:
        runtimes = {
            name: stack.enter_context(fw.Runtime(model, draft=name, kv_cache_tokens=4096))
            for name in ("none", "ngram", draft)
        }
        for temperature in (0, 0.7):
            compare(runtimes, temperature)
