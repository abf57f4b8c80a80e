"""How often `fw.extract` is right on labelled tasks, and how well its confidence tells.

usage: python benchmarks/extraction.py MODEL TASKS.jsonl.gz [--cases N] [--select]

Each line is a task with `examples` and `cases`, which are `{"text", "answer"}`, and `fields` or `labels`.
"""

import argparse
import gzip
import json
import time

import numpy as np

import forkwright as fw


def schema_of(task):
    if "labels" in task:
        return {"enum": task["labels"]}
    quote = {"anyOf": [{"type": "string", "format": "quote"}, {"type": "null"}]}
    return {"type": "object", "properties": dict.fromkeys(task["fields"], quote)}


def filled(value):
    fields = value.items() if isinstance(value, dict) else [("", value)]
    return {(name, each.strip().casefold()) for name, each in fields if each}


def auroc(confidences, right):
    pairs = confidences[right][:, None] - confidences[~right]
    return ((pairs > 0) + (pairs == 0) / 2).mean()


def calibration_error(confidences, right):
    """Over ten bins of equal width."""
    bins = np.minimum(confidences * 10, 9).astype(int)
    return np.abs(np.bincount(bins, confidences - right)).sum() / len(right)


def report(name, answers, cases, confidences, seconds):
    pairs = [(filled(got), filled(case["answer"])) for got, case in zip(answers, cases, strict=True)]
    f1 = 2 * sum(len(got & want) for got, want in pairs) / sum(len(got) + len(want) for got, want in pairs)
    right, confidences = np.array([got == want for got, want in pairs]), np.array(confidences)
    error = calibration_error(confidences, right)
    quality = f"AUROC {auroc(confidences, right):.3f}, calibration error {error:.3f}"
    print(f"{name}: F1 {f1:.3f}, rows right {right.mean():.1%}, {quality}, {seconds:.1f} s", flush=True)


@fw.program
def select_among_all(s, labels, text):
    s += fw.system("Reply with one of these labels:\n" + "\n".join(labels)) + fw.user(text)
    s += fw.select("value", labels)
    return s["value"]


def measure(name, runtime, calls, cases):
    began = time.perf_counter()
    results = list(runtime.map(calls))
    confidences = [result.details("value").confidence for result in results]
    report(name, [result.value for result in results], cases, confidences, time.perf_counter() - began)


def extractions(tasks):
    for task in tasks:
        read = fw.extract(
            schema_of(task), examples=[(one["text"], one["answer"]) for one in task["examples"]]
        )
        yield from (read(case["text"]) for case in task["cases"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tasks")
    parser.add_argument("--cases", type=int, help="of each task")
    parser.add_argument("--quantize")
    parser.add_argument("--select", action="store_true", help="also time `select` over all labels")
    arguments = parser.parse_args()
    with gzip.open(arguments.tasks) as lines:
        tasks = [task | {"cases": task["cases"][: arguments.cases]} for task in map(json.loads, lines)]
    cases = [case for task in tasks for case in task["cases"]]
    with fw.Runtime(arguments.model, quantize=arguments.quantize) as runtime:
        measure("extract", runtime, extractions(tasks), cases)
        if arguments.select:
            calls = (
                select_among_all(task["labels"], case["text"]) for task in tasks for case in task["cases"]
            )
            measure("select", runtime, calls, cases)


if __name__ == "__main__":
    main()
