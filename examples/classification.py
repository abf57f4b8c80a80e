"""Classify with exact probabilities, and abstain when the model is unsure.

python examples/classification.py [MODEL]
"""

import sys

import forkwright as fw

LABELS = ["positive", "negative"]
REVIEWS = ["A delight from start to finish.", "It broke on the second day.", "It is a kettle."]


@fw.program
def classify(s: fw.State, review: str) -> tuple[str, float]:
    s += fw.user(f"Review: {review}\nWhat is its sentiment?")
    s += fw.assistant("The sentiment of the review is ", fw.select("label", LABELS, terminator=""))
    details = s.details("label")
    confidence = details.probabilities[s["label"]]
    # Probabilities sum to 1 even when the model gives every label a low probability.
    is_sure = confidence > 0.8 and details.total_probability > 0.2
    return s["label"] if is_sure else "unsure", confidence


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    with fw.Runtime(model) as runtime:
        for review, result in zip(REVIEWS, runtime.map(map(classify, REVIEWS)), strict=True):
            label, confidence = result.value
            print(f"{label:9} {confidence:4.0%}  {review}")


if __name__ == "__main__":
    main(*sys.argv[1:])
