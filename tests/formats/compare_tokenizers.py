"""Compare tokenizers built from GGUF files with the test vectors in llama.cpp's source.

usage: python -m tests.formats.compare_tokenizers LLAMA_CPP/models
"""

import sys
from pathlib import Path

from forkwright.hub.tokenizer import load_tokenizer
from forkwright.protocol.errors import ModelError

SEPARATOR = "\n__ggml_vocab_test__\n"


def main(folder):
    for inputs in sorted(Path(folder).glob("*.gguf.inp")):
        try:
            tokenizer, _ = load_tokenizer(str(inputs.with_suffix("")))
        except ModelError:
            print(f"{inputs.stem}: refused")
            continue
        texts = inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        answers = inputs.with_suffix(".out").read_text().splitlines()
        wrong = [
            text[:12]
            for text, answer in zip(texts, answers, strict=True)
            if tokenizer.backend.encode(text, add_special_tokens=False).ids != list(map(int, answer.split()))
        ]
        print(f"{inputs.stem}: {len(texts) - len(wrong)} of {len(texts)} agree", *map(repr, wrong))


if __name__ == "__main__":
    main(*sys.argv[1:])
