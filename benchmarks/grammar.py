"""Measures compile times, mask times and random walks over a file of schemas.

usage: python benchmarks/grammar.py {times,walks} SCHEMAS.jsonl.gz [--every N] [--start N]

Each line of the file is {"name", "schema", "tests": [{"data", "valid"}]}, as in MaskBench.
A compile time includes the wait for the compile worker, where one is used.
"""

import argparse
import gzip
import json
import random
import time
from collections import Counter
from collections.abc import Iterator

import jsonschema
import numpy as np
from transformers import AutoTokenizer

from forkwright.grammar import Compiler, Grammar, GrammarError
from forkwright.grammar.guide import Guide
from forkwright.grammar.masks import allows, tokens_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.tokenizer_data import TokenizerData
from forkwright.protocol.errors import ConstraintError


def compiled(compiler: Compiler, cases: list[dict], seconds: list[float]) -> Iterator[tuple[dict, Grammar]]:
    for case in cases:
        start = time.perf_counter()
        try:
            grammar = compiler.json_schema(case["schema"])
        except GrammarError:
            continue
        seconds.append(time.perf_counter() - start)
        yield case, grammar


def times(compiler: Compiler, vocabulary: Vocabulary, cases: list[dict]) -> None:
    """Replays each schema's first valid instance, for as long as its own tokens are allowed."""
    seconds: dict[str, list[float]] = {"compile": [], "mask": [], "advance": [], "fork": []}

    def timed(name, call, *arguments):
        start = time.perf_counter()
        result = call(*arguments)
        seconds[name].append(time.perf_counter() - start)
        return result

    compiler.prepare()
    for case, grammar in compiled(compiler, cases, seconds["compile"]):
        for test in [test for test in case["tests"] if test["valid"]][:1]:
            guide = grammar.guide()
            for token in vocabulary.encode(json.dumps(test["data"], ensure_ascii=False)):
                timed("fork", guide.fork)
                if not allows(timed("mask", guide.mask), token) or timed("advance", guide.advance, token):
                    break
    for name, samples in seconds.items():
        median, high = np.percentile(samples, [50, 99]) * 1e6
        print(f"{name:8} median {median:8.0f} µs   p99 {high:8.0f} µs   of {len(samples)}")


def walk(guide: Guide, vocabulary: Vocabulary, rng: random.Random, budget: int) -> bytes | None:
    """Half of the draws are among the tokens that hold JSON's delimiters, or strings would never close."""
    delimiters = vocabulary.end_mask.copy()
    for delimiter in b'",]}':
        delimiters |= vocabulary.starting_with(bytes([delimiter]))
    tokens: list[int] = []
    while not guide.finished and len(tokens) < budget:
        mask = guide.mask()
        options = tokens_of(mask & delimiters if rng.random() < 0.5 and (mask & delimiters).any() else mask)
        tokens.append(int(rng.choice(options)))
        del tokens[len(tokens) - guide.advance(tokens[-1]) :]
    return vocabulary.join(tokens) if guide.finished else None


def is_valid(schema: dict | bool, text: bytes) -> bool:
    """jsonschema's own verdict on the schema as it was given."""
    validator = jsonschema.validators.validator_for(schema)
    return validator(schema, format_checker=validator.FORMAT_CHECKER).is_valid(json.loads(text))


def outcome(case: dict, guide: Guide, vocabulary: Vocabulary, budget: int) -> str:
    try:
        text = walk(guide, vocabulary, random.Random(case["name"]), budget)
    except ConstraintError:
        return "error"
    if text is None:
        return "unfinished"
    try:
        return "valid" if is_valid(case["schema"], text) else "INVALID"
    except Exception:  # jsonschema cannot read some real schemas, as when `re` lacks a pattern's syntax.
        return "unjudged"


def walks(compiler: Compiler, vocabulary: Vocabulary, cases: list[dict], budget: int) -> None:
    tallies: dict[str, Counter[str]] = {"free": Counter(), "closing": Counter()}
    for case, grammar in compiled(compiler, cases, []):
        for mode, close_within in (("free", None), ("closing", budget)):
            result = outcome(case, grammar.guide(close_within=close_within), vocabulary, budget)
            tallies[mode][result] += 1
            if result == "INVALID" or (close_within and result != "valid"):
                print(f"{case['name']}: {mode}: {result}", flush=True)
    for mode, tally in tallies.items():
        print(f"{mode:8} {tally['valid'] / len(cases):.1%} valid of {len(cases)}: {dict(tally)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["times", "walks"])
    parser.add_argument("schemas")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--every", type=int, default=1, help="take every Nth schema")
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--budget", type=int, default=256, help="tokens in a walk")
    args = parser.parse_args()

    with gzip.open(args.schemas, "rt") as lines:
        cases = [json.loads(line) for line in lines][args.start :: args.every]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    vocabulary = Vocabulary(TokenizerData.of(tokenizer), len(tokenizer), [tokenizer.eos_token_id])
    if args.job == "times":
        times(Compiler(vocabulary), vocabulary, cases)
    else:
        walks(Compiler(vocabulary), vocabulary, cases, args.budget)


if __name__ == "__main__":
    main()
