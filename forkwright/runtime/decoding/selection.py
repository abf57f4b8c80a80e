"""The jobs behind `select`. They score every option exactly, computing shared prefixes once."""

import math
from collections import defaultdict

import numpy as np

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.events import Details, Usage
from forkwright.protocol.operations import Select
from forkwright.protocol.step import LogitsRequest, SamplerOutput
from forkwright.radix import common_length
from forkwright.runtime.engine.sequence import Sequence, SequenceFactory


def answers_to(request: Select) -> list[tuple[int, str]]:
    """The texts to score, each with its option's index. A small model often answers with a description."""
    described = [
        (at, text) for at, text in enumerate(request.descriptions) if text and text not in request.options
    ]
    return [*enumerate(request.options), *described]


class ScoringJob:
    """One path through the trie. At each node that it owns, it scores all of that node's children."""

    may_run_ahead = False

    def __init__(self, sequence: Sequence, children: dict[int, list[int]]) -> None:
        self.sequence = sequence
        self.logprobs: dict[int, dict[int, float]] = {}
        self._children = children

    @property
    def finished(self) -> bool:
        return len(self.logprobs) == len(self._children)

    def wanted(self, start: int, stop: int) -> list[int]:
        return list(range(max(start, self.sequence.wanted_from), stop))

    def logits_request(self, position: int) -> LogitsRequest:
        return LogitsRequest(targets=self._children[position])

    def commit(self, outputs: dict[int, SamplerOutput]) -> None:
        for position, output in outputs.items():
            self.logprobs[position] = dict(zip(self._children[position], output.targets, strict=True))
            self.sequence.wanted_from = position + 1


class Selection:
    """`texts` are the ids of the prompt with each answer and the terminator, tokenized as a whole."""

    def __init__(
        self,
        prompt: list[int],
        texts: list[list[int]],
        vocabulary: Vocabulary,
        new_sequence: SequenceFactory,
    ) -> None:
        texts = [ids if ids[0] == prompt[0] else _unmerged(prompt, ids, vocabulary) for ids in texts]
        # An option may merge with the prompt's last token; all are then scored from before that token.
        self.start = max(min(common_length(prompt, ids[:-1]) for ids in texts), 1)
        self._tails = [tuple(ids[self.start :]) for ids in texts]
        self.prompt = prompt
        self._vocabulary = vocabulary
        self.jobs: list[ScoringJob] = []
        self._owners: dict[tuple[int, ...], ScoringJob] = {}
        children: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for tail in self._tails:
            for depth, token in enumerate(tail):
                children[tail[:depth]].add(token)
        for ids, tail in zip(texts, self._tails, strict=True):
            if nodes := [tail[:depth] for depth in range(len(tail)) if tail[:depth] not in self._owners]:
                scored = {self._position(node): sorted(children[node]) for node in nodes}
                self.jobs.append(ScoringJob(new_sequence(ids[:-1], min(scored)), scored))
                self._owners |= dict.fromkeys(nodes, self.jobs[-1])

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self.prompt),
            cached_tokens=min((job.sequence.cached_tokens or 0 for job in self.jobs), default=0),
            computed_tokens=sum(job.sequence.computed_tokens for job in self.jobs),
        )

    def details(self, request: Select) -> Details:
        vocabulary, options = self._vocabulary, request.options
        totals = [-math.inf] * len(options)
        for (index, _), tail in zip(answers_to(request), self._tails, strict=True):
            totals[index] = float(np.logaddexp(totals[index], sum(self._logprobs(tail))))
        best = totals.index(max(totals))
        weights = [math.exp(total - totals[best]) for total in totals]
        mass, tail = sum(weights), self._tails[best]
        # Count the tokens that overlap the option, leaving out those that hold only the terminator.
        # A tokenizer or a template may have put a space before it.
        before, option = len(vocabulary.join(self.prompt[self.start :])), options[best].encode()
        size = max(vocabulary.join(tail).find(option, before), before) + len(option)
        count = sum(len(vocabulary.join(tail[:depth])) < size for depth in range(len(tail)))
        return Details(
            text=options[best],
            finish_reason="stop",
            token_ids=list(tail[:count]),
            logprobs=self._logprobs(tail)[:count],
            confidence=1 / mass,
            probabilities={option: weight / mass for option, weight in zip(options, weights, strict=True)},
            total_probability=min(mass * math.exp(totals[best]), 1.0),
            usage=self.usage(),
        )

    def _logprobs(self, tail: tuple[int, ...]) -> list[float]:
        nodes = [tail[:depth] for depth in range(len(tail))]
        return [self._owners[node].logprobs[self._position(node)][tail[len(node)]] for node in nodes]

    def _position(self, node: tuple[int, ...]) -> int:
        return self.start + len(node) - 1


def _unmerged(prompt: list[int], ids: list[int], vocabulary: Vocabulary) -> list[int]:
    """A first token has no log-probability, so an option that would merge with it is tokenized apart."""
    rest = vocabulary.join(ids).removeprefix(vocabulary.join(prompt))
    return prompt + vocabulary.encode(rest.decode(errors="replace"))
