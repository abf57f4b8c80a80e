"""A runtime whose model says what a test tells it to, as far as the masks let it.

Everything else is real: the tokenizer, the template, the grammars and the engine. Small real models cannot
be relied on to reason, or to call the tool that a test needs called.
"""

import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import uvicorn

from forkwright.grammar.masks import allows, first_token
from forkwright.programs.client import Client
from forkwright.protocol.step import PAGE_TOKENS, CacheLayout, Overlap, Pools, SamplerOutput
from forkwright.runtime.backend import LocalBackend
from forkwright.runtime.context import EngineContext
from forkwright.runtime.options import RuntimeOptions
from forkwright.server.app import create_app
from forkwright.server.running import listen, url_of
from forkwright.server.service import Service
from tests.polling import eventually


@dataclass
class Puppet:
    tokenizer: object
    turn_opening: str
    """What the template writes just before the model's own words."""
    lines: list = field(default_factory=list)
    """What to say in each assistant turn of a conversation. The last is repeated."""
    cache_layout: CacheLayout = None
    overlap: Overlap = field(default_factory=Overlap)
    _outputs: list = field(default_factory=list)
    _slots: dict = field(default_factory=dict)

    def forward(self, plan):
        for source, target in plan.page_copies:
            self._slots[target] = list(self._slots[source])
        rows = []
        for chunk in plan.chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                page = self._slots.setdefault(chunk.pages[position // PAGE_TOKENS], [0] * PAGE_TOKENS)
                page[position % PAGE_TOKENS] = token if token >= 0 else max(self._outputs[~token].token, 0)
                rows.append((chunk.pages, position))
        self._rows = [rows[row] for row in plan.logit_rows]

    def sample(self, requests):
        self._outputs = [
            SamplerOutput(
                self._choose(*row, request.sampling.mask) if request.sampling else -1,
                targets=[0.0] * len(request.targets),
            )
            for row, request in zip(self._rows, requests, strict=True)
        ]
        return self._outputs

    def close(self):
        pass

    def _choose(self, pages, position, mask):
        context = [token for page in pages for token in self._slots.get(page, ())][: position + 1]
        _, *turns = self.tokenizer.decode(context).split(self.turn_opening)
        line, said = self.lines[min(len(turns), len(self.lines)) - 1], turns[-1]
        # Whatever the grammar has made it say, it goes on from the longest end of that which is in its line.
        tail = next(said[start:] for start in range(len(said) + 1) if said[start:] in line)
        rest = line[len(said) :] if line.startswith(said) else line[line.rindex(tail) + len(tail) :]
        wishes = [
            self.tokenizer.encode(rest[:end], add_special_tokens=False)[0]
            for end in range(min(len(rest), 16), 0, -1)
        ]
        for token in [*wishes, self.tokenizer.eos_token_id]:
            if mask is None or allows(mask, token):
                return token
        return first_token(mask)


def puppet_runtime(tokenizer, folder, turn_opening, states=0, overlap=None, **options):
    """The runtime has a `say` method, which sets the puppet's lines. With `states`, it is a hybrid model."""
    tokenizer.save_pretrained(folder)
    pages = Pools(options.get("kv_cache_tokens", 65536) // PAGE_TOKENS, 0, states)
    puppet = Puppet(tokenizer, turn_opening, cache_layout=CacheLayout(pages), overlap=overlap or Overlap())
    checkpoint = SimpleNamespace(name=os.fspath(folder), max_context=8192, vocabulary_size=len(tokenizer))
    checkpoint.summary = SimpleNamespace(image_span=None)
    context = EngineContext(checkpoint, RuntimeOptions(**options), runner_factory=lambda *_: puppet)
    runtime = Client(LocalBackend(context))
    runtime.say = lambda *lines: setattr(puppet, "lines", lines)
    return runtime


@contextmanager
def serving_in_process(runtime, **fields):
    """Yields the URL of a server on this runtime's engine."""
    backend = runtime._backend
    vocabulary = backend.context.vocabulary
    service = Service(backend=backend, model="puppet", vocabulary=vocabulary, max_context=8192, **fields)
    server = uvicorn.Server(uvicorn.Config(create_app(service), ws="none", log_config=None))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        eventually(lambda: server.started)
        yield url_of(listener)
        server.should_exit = True
        thread.join()
