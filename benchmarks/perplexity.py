"""What quantization costs in perplexity, on the language reference that ships with Python."""

import argparse
import math
import statistics
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from forkwright.protocol.step import PAGE_TOKENS, Chunk, LogitsRequest, Runner, StepPlan
from forkwright.runtime.models import Checkpoint, load_runner
from forkwright.runtime.options import RunnerOptions

STEP_TOKENS = 256
SETTINGS = {
    "default": {},
    "int8 weights": {"quantize": "int8"},
    "int4 weights": {"quantize": "int4"},
    "int8 KV cache": {"kv_cache_dtype": "int8"},
}


def logprobs(runner: Runner, tokens: list[int]) -> list[float]:
    """The log-probability of each token but the first."""
    pages, found = list(range(-(-len(tokens) // PAGE_TOKENS))), []
    for start in range(0, len(tokens) - 1, STEP_TOKENS):
        targets = tokens[start + 1 : start + 1 + STEP_TOKENS]
        chunk = Chunk(tokens[start : start + len(targets)], start, pages)
        runner.forward(StepPlan([chunk], list(range(len(targets))), []))
        found += [
            output.targets[0]
            for output in runner.sample([LogitsRequest(targets=[token]) for token in targets])
        ]
    return found


def passages(model: str, count: int, length: int) -> list[list[int]]:
    """The openings of the longest topics."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = sorted(set(topics.values()), key=len, reverse=True)[:count]
    return [tokenizer.encode(" ".join(text.split()), truncation=True, max_length=length) for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--length", type=int, default=1024, help="the tokens of each passage")
    arguments = parser.parse_args()
    checkpoint = Checkpoint.open(arguments.model)
    texts = passages(arguments.model, arguments.passages, arguments.length)
    print("setting        perplexity   change")
    baseline = None
    for name, setting in SETTINGS.items():
        options = RunnerOptions(
            device="cpu", kv_cache_tokens=arguments.length, step_tokens=STEP_TOKENS, **setting
        )
        runner = load_runner(checkpoint, options)
        perplexity = math.exp(-statistics.fmean(value for text in texts for value in logprobs(runner, text)))
        runner.close()
        baseline = baseline or perplexity
        print(f"{name:13}  {perplexity:10.3f}  {perplexity / baseline - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main()
