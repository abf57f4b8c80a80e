"""How often the SQLite example's agent is right, on twenty questions with known answers.

python -m benchmarks.agent_answers [MODEL]
"""

import sys
import tempfile

import jsonschema

import forkwright as fw
from examples.sqlite_agent import ask, open_shop

PRODUCTS = {
    "kettle": ("34.5", "17"),
    "toaster": ("28", "42"),
    "blender": ("61.25", "8"),
    "lamp": ("19.99", "53"),
    "radio": ("47", "26"),
}
CITIES = {"Ana": "Lisbon", "Wei": "Perth", "Omar": "Tromso", "Lena": "Krakow", "Tom": "Denver"}
STATUSES = {101: "shipped", 102: "cancelled", 103: "delivered", 104: "pending", 105: "returned"}
ANSWERS = {
    **{f"How much does the {name} cost?": price for name, (price, _) in PRODUCTS.items()},
    **{f"How many {name}s are in stock?": stock for name, (_, stock) in PRODUCTS.items()},
    **{f"Where does {name} live?": city for name, city in CITIES.items()},
    **{f"What is the status of order {number}?": status for number, status in STATUSES.items()},
}


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    calls = right = 0
    with tempfile.TemporaryDirectory() as folder, fw.Runtime(model) as runtime:
        tools = {tool.name: tool for tool in open_shop(folder)}
        results = runtime.map((ask(question, list(tools.values())) for question in ANSWERS), temperature=0)
        for (question, expected), result in zip(ANSWERS.items(), results, strict=True):
            runs = (
                [] if result.error else [run for step in result.details("answer").steps for run in step.calls]
            )
            for run in runs:
                jsonschema.validate(run.arguments, tools[run.name].parameters)
            is_right = any(expected in run.result for run in runs) and expected in result.value
            calls, right = calls + len(runs), right + is_right
            print("right" if is_right else "WRONG", question, len(runs), repr(result.error or result.value))
    print(f"{calls} calls, all valid; {right} of {len(ANSWERS)} answers are right and taken from a result")


if __name__ == "__main__":
    main(*sys.argv[1:])
