"""Scores known texts through the real engine, in a way that uses every part of the cache."""

from forkwright.protocol.step import LogitsRequest
from forkwright.runtime.engine.engine import Engine
from forkwright.runtime.engine.sequence import Sequence

PROMPT, FORK, LENGTH = 43, 53, 85
POOL_PAGES = 7
"""Too few for three texts that part at `FORK`."""


class Scoring:
    """Decodes as if the model wrote `text`. Each draft has a right token, and then a wrong one."""

    def __init__(self, text, prompt, drafts=False):
        self.sequence = Sequence(text[:prompt], prompt - 1)
        self.text, self.drafts = text, drafts
        self.logprobs, self.rejected, self.finished = {}, 0, False

    def wanted(self, start, stop):
        return list(range(max(start, self.sequence.wanted_from), stop))

    def logits_request(self, position):
        return LogitsRequest(targets=range(101))

    def commit(self, outputs):
        tokens = self.sequence.tokens
        self.rejected += len(outputs) > 2
        for position in list(outputs)[:2]:
            self.logprobs[position] = list(outputs[position].targets)
            tokens += self.text[position + 1 : position + 2]
        self.finished = tokens == self.text
        self.sequence.wanted_from = len(tokens) - 1
        ahead = self.text[len(tokens) :]
        self.sequence.draft = [ahead[0], (ahead[1] + 1) % 101] if self.drafts and ahead[1:] else []


def score_in_a_crowd(runner, texts):
    """Runs the trunk in chunks and then its forks together. Returns each text's rows after the fork."""
    layout = runner.cache_layout
    runner.cache_layout = layout._replace(pages=layout.pages._replace(full=POOL_PAGES))
    engine = Engine(runner, step_tokens=PROMPT // 2)
    trunk = Scoring(texts[0][: FORK + 1], PROMPT, drafts=True)
    forks = [Scoring(text, FORK + 1, drafts=True) for text in texts]
    for jobs in ([trunk], forks):
        engine.run_briefly(jobs, max_steps=500)
    assert all(job.finished and job.rejected for job in [trunk, *forks])
    assert all(job.sequence.cached_tokens == FORK for job in forks)
    assert engine.stats().page_copies
    assert engine.stats().preemptions
    return [[job.logprobs[position] for position in range(FORK, LENGTH - 1)] for job in forks]
