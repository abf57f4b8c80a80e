"""Extract a typed record from each of several notes.

python examples/extraction.py [MODEL]
forkwright run examples/extraction.py:extract --model MODEL --input notes.csv --output out.jsonl
"""

import sys

from pydantic import BaseModel, Field

import forkwright as fw

NOTES = [
    "This is Ines Costa. Please send 2 desk lamps to Leeds, as fast as you can.",
    "Raj Patel here: I would like 12 wool blankets delivered to Bergen. No hurry.",
]


class Order(BaseModel):
    customer: str = Field(max_length=30)
    product: str = Field(max_length=30)
    quantity: int = Field(ge=1, le=99)
    city: str = Field(max_length=30)


@fw.program
def extract(s: fw.State, text: str) -> Order:
    s += fw.system("Extract the customer's order as JSON.")
    s += fw.user(text)
    s += fw.assistant(fw.gen("order", schema=Order, temperature=0))
    return s["order"]


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    with fw.Runtime(model) as runtime:
        for result in runtime.map(extract(note) for note in NOTES):
            print(result.error or result.value)


if __name__ == "__main__":
    main(*sys.argv[1:])
