"""Compare Forkwright with the makers' recorded answers, for each checkpoint in a folder.

usage: python -m tests.formats.compare FOLDER
"""

import json
import sys
import time
from contextlib import closing
from pathlib import Path

import torch

from tests.runtime.models.support import load, logprobs


def compare(path, **options):
    """Our log-probabilities and theirs."""
    expected = json.loads(Path(f"{path}.json").read_text())
    with closing(load(path, 1024, device="cpu", threads=1, **options)) as runner:
        return logprobs(runner, expected["tokens"]), torch.tensor(expected["logprobs"])


def main(folder):
    print(f"{'':40} perplexity    theirs  mean gap  worst gap  seconds")
    for answers in sorted(Path(folder).glob("*.json")):
        start = time.perf_counter()
        ours, theirs = compare(answers.with_suffix(""), activations="int16")
        gaps, seconds = (ours - theirs).abs(), time.perf_counter() - start
        figures = (-ours.mean()).exp(), (-theirs.mean()).exp(), gaps.mean(), gaps.max(), seconds
        print(f"{answers.stem:40}", *(f"{figure:9.4f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
