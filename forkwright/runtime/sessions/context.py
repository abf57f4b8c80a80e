"""What the branches of one session share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from forkwright.protocol.backend import Listener
from forkwright.protocol.events import Usage
from forkwright.protocol.operations import Generate, SessionOptions
from forkwright.protocol.transcript import Transcript
from forkwright.radix import Namespace
from forkwright.runtime.engine.engine import Engine
from forkwright.runtime.engine.sequence import Sequence
from forkwright.runtime.images.reader import ImageReader
from forkwright.runtime.sessions.embedder import Embedder
from forkwright.runtime.sessions.preparation import PreparedGeneration, RequestPreparer
from forkwright.runtime.sessions.saving import TranscriptSaver
from forkwright.runtime.sessions.workers import SessionWorkers, Work

Prefetch = Callable[[Sequence], Awaitable[None]]
"""May put a sequence's prefix in the cache before it is queued, from a disk or a prefill replica."""


class _CallKey(NamedTuple):
    request: Generate
    transcript: Transcript

    def matches(self, other: "_CallKey") -> bool:
        # `==` ignores the order of keys, and takes 1 for true.
        pairs = zip(self._json_parts(), other._json_parts(), strict=True)
        return self == other and all(ours is theirs or repr(ours) == repr(theirs) for ours, theirs in pairs)

    def _json_parts(self) -> tuple[object, ...]:
        return self.request.constraint, self.transcript.tools, self.transcript.template_arguments


@dataclass(kw_only=True)
class SessionContext:
    engine: Engine
    preparer: RequestPreparer
    embedder: Embedder
    images: ImageReader
    saver: TranscriptSaver
    workers: SessionWorkers
    prefetchers: list[Prefetch]
    options: SessionOptions
    namespace: Namespace
    adapter: int
    seed: int
    listener: Listener
    usage: Usage = field(default_factory=Usage)
    _latest: tuple[_CallKey, Work[PreparedGeneration]] | None = None

    def prepare(self, request: Generate, transcript: Transcript) -> Work[PreparedGeneration]:
        """Forks that make the same call, such as a request's `n` choices, tokenize and compile it once."""
        key = _CallKey(replace(request, state=0, id=0), transcript)
        if not (self._latest and self._latest[0].matches(key)):
            prepare = partial(self.preparer.generation, request, self.options.defaults, transcript)
            self._latest = key, self.workers.start(prepare, self.preparer.is_quick(transcript, request))
        return self._latest[1]
