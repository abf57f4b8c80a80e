import random
from contextlib import ExitStack, closing
from functools import cache

import pytest

from forkwright.grammar import Compiler
from forkwright.grammar.engines.compile_worker import CompileWorkerPool
from forkwright.grammar.masks import allows, tokens_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.tokenizer_data import TokenizerData

PADDING = 40


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    return Vocabulary(TokenizerData.of(tokenizer), len(tokenizer) + PADDING, [2, 0])


@pytest.fixture(scope="session")
def compilers(vocabulary):
    """One compiler for each engine, and one compile worker pool for those that may import torch in it."""
    workers = CompileWorkerPool(vocabulary)

    def make(engine):
        compiler = stack.enter_context(closing(Compiler(vocabulary, engine)))
        if engine != "outlines":
            compiler._workers = workers
        return compiler

    with ExitStack() as stack:
        yield cache(make)


@pytest.fixture(scope="session")
def compiler(compilers):
    return compilers("auto")


@pytest.fixture(scope="session")
def generate(vocabulary):
    """Drives a guide as the engine does, and returns the text.

    The model takes the first allowed token that it `likes`, and else one keyed by seed and position.
    """

    def generate(guide, likes=(), seed=0, budget=96, fast_forward=True, vocabulary=vocabulary):
        tokens = []
        while not guide.finished and len(tokens) < budget:
            settled, before = guide.settled, guide.fork()
            if fast_forward and (forced := guide.fast_forward(budget - len(tokens))):
                tokens += forced
                assert not any(map(before.advance, forced))
            else:
                tokens.append(draw(guide.mask(), likes, random.Random(f"{seed} {len(tokens)}"), vocabulary))
                del tokens[len(tokens) - guide.advance(tokens[-1]) :]
            assert settled <= guide.settled <= len(tokens)
        return vocabulary.join(tokens).decode(errors="replace")

    return generate


def draw(mask, likes, rng, vocabulary):
    """Half of the draws are among the tokens that close something, or strings would never end."""
    delimiters = vocabulary.end_mask.copy()
    for delimiter in b'",]}':
        delimiters |= vocabulary.starting_with(bytes([delimiter]))
    liked = (token for text in likes for token in vocabulary.encode(text) if allows(mask, token))
    options = mask & delimiters if rng.random() < 0.5 and (mask & delimiters).any() else mask
    return next(liked, int(rng.choice(tokens_of(options))))
