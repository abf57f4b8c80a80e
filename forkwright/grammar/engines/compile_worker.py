"""Risky compilations are tried first in another process, where a crash or a hang harms nobody."""

import contextlib
import faulthandler
import os
import pickle
import random
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator

from forkwright.grammar.engines import load_engine
from forkwright.grammar.engines.base import FinalRefusal, GrammarEngine, GrammarSource, Matcher
from forkwright.grammar.masks import tokens_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import EngineError, Error

COMPILE_SECONDS = 1.5
_START_SECONDS = 120
_PROCESSES = 2
_TRIAL_TOKENS = 8

# jsonschema, which the process never uses, would spend over a second importing its parser of IRIs.
_PROGRAM = f"import sys; sys.modules['rfc3987_syntax'] = None; from {__name__} import serve; serve()"


class CompileWorkerPool:
    """Starts processes as they are needed, and keeps them for next time."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._slots = threading.Semaphore(_PROCESSES)
        self._lock = threading.Lock()
        self._idle: list[_CompileWorker] = []

    def run(self, engine: str, source: GrammarSource) -> None:
        """Returns if the engine compiles the source in time; raises its refusal if not."""
        with self._process() as process:
            refusal = process.compile(engine, source)
        if refusal is not None:
            raise refusal

    def prepare(self, engine: str) -> None:
        with self._process() as process:
            process.load(engine)

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for process in idle:
            process.stop()

    @contextlib.contextmanager
    def _process(self) -> Iterator["_CompileWorker"]:
        with self._slots:
            with self._lock:
                process = self._idle.pop() if self._idle else None
            if process is None or not process.is_alive():
                process = _CompileWorker(self._vocabulary)
            yield process
            with self._lock:
                self._idle.append(process)


class _CompileWorker:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
        )
        self.stop = weakref.finalize(self, _stop, self._process)
        self._vocabulary = vocabulary
        self._engines: set[str] = set()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def load(self, engine: str) -> None:
        if engine not in self._engines:
            self._ask(engine, self._vocabulary, EngineError(f"the process that tries {engine} did not start"))
            self._engines.add(engine)

    def compile(self, engine: str, source: GrammarSource) -> Error | None:
        self.load(engine)
        failure = f"the constraint is too complex: {engine} crashed, or took over {COMPILE_SECONDS} s"
        return self._ask(engine, source, FinalRefusal(failure))

    def _ask(self, engine: str, request: Vocabulary | GrammarSource, failure: Error) -> Error | None:
        assert self._process.stdin
        assert self._process.stdout
        try:
            pickle.dump((engine, request), self._process.stdin)
            self._process.stdin.flush()
            refusal: Error | None = pickle.load(self._process.stdout)
        except (EOFError, OSError):
            self.stop()
            raise failure from None
        return refusal


def _stop(process: "subprocess.Popen[bytes]") -> None:
    # Leaving the block closes the pipes and waits; closing fails if a request was still unsent.
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def _stroll(matcher: Matcher, vocabulary: Vocabulary) -> None:
    """Engines build lazily, so much of what is pathological shows only once some tokens are taken."""
    rng = random.Random(0)
    for _ in range(_TRIAL_TOKENS):
        if not len(options := tokens_of(matcher.mask() & ~vocabulary.end_mask)):
            return
        matcher.advance([int(options[rng.randrange(len(options))])])


def serve() -> None:
    """The other process. Its watchdog is a native thread, which ends it whatever holds the GIL."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What an engine prints must not be taken for a reply.
    engines: dict[str, tuple[GrammarEngine, Vocabulary]] = {}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, request = pickle.load(sys.stdin.buffer)
        compiling = isinstance(request, GrammarSource)
        faulthandler.dump_traceback_later(COMPILE_SECONDS if compiling else _START_SECONDS, exit=True)
        refusal = None
        try:
            if compiling:
                engine, vocabulary = engines[name]
                _stroll(engine.compile(request), vocabulary)
            else:
                engines[name] = load_engine(name, request), request
        except Error as error:
            refusal = error
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(refusal, replies)
