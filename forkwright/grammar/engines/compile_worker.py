"""Compile workers: subprocesses that try a compilation first, so a crash or a hang spares the runtime."""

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

import psutil

from forkwright.grammar.engines import load_engine
from forkwright.grammar.engines.base import FatalCompileError, GrammarEngine, GrammarSource, Matcher
from forkwright.grammar.masks import tokens_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import EngineError, Error

COMPILE_SECONDS = 1.5
COMPILE_MEBIBYTES = 256
_START_SECONDS = 120
_MAX_WORKERS = 2
_WALK_TOKENS = 8

# The worker never validates, so block jsonschema's optional IRI parser, which takes seconds to import.
_PROGRAM = f"import sys; sys.modules['rfc3987_syntax'] = None; from {__name__} import serve; serve()"


class CompileWorkerPool:
    """Starts compile workers on demand, and reuses the idle ones."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._slots = threading.Semaphore(_MAX_WORKERS)
        self._lock = threading.Lock()
        self._idle: list[_CompileWorker] = []

    def run(self, engine: str, source: GrammarSource) -> None:
        """Compile `source` in a worker and discard the result. Raises if it fails, crashes or times out."""
        with self._worker() as worker:
            compile_error = worker.compile(engine, source)
        if compile_error is not None:
            raise compile_error

    def prepare(self, engine: str) -> None:
        with self._worker() as worker:
            worker.load(engine)

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for worker in idle:
            worker.stop()

    @contextlib.contextmanager
    def _worker(self) -> Iterator["_CompileWorker"]:
        with self._slots:
            with self._lock:
                worker = self._idle.pop() if self._idle else None
            if worker is None or not worker.is_alive():
                worker = _CompileWorker(self._vocabulary)
            yield worker
            with self._lock:
                self._idle.append(worker)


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
            self._call(
                engine, self._vocabulary, EngineError(f"the process that tries {engine} did not start")
            )
            self._engines.add(engine)

    def compile(self, engine: str, source: GrammarSource) -> Error | None:
        self.load(engine)
        failure = (
            f"the constraint is too complex: {engine} crashed, "
            f"or took over {COMPILE_SECONDS} s or {COMPILE_MEBIBYTES} MiB"
        )
        return self._call(engine, source, FatalCompileError(failure))

    def _call(self, engine: str, request: Vocabulary | GrammarSource, failure: Error) -> Error | None:
        """Send a request and return the error that the worker reports, if any.

        Raises `failure` if it dies.
        """
        assert self._process.stdin
        assert self._process.stdout
        try:
            pickle.dump((engine, request), self._process.stdin)
            self._process.stdin.flush()
            compile_error: Error | None = pickle.load(self._process.stdout)
        except (EOFError, OSError):
            self.stop()
            raise failure from None
        return compile_error


def _stop(process: "subprocess.Popen[bytes]") -> None:
    # Leaving the block closes the pipes and waits; closing fails if a request was still unsent.
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def _random_walk(matcher: Matcher, vocabulary: Vocabulary) -> None:
    """Advance by a few random tokens. Engines build lazily, so many blow-ups appear only while matching."""
    rng = random.Random(0)
    for _ in range(_WALK_TOKENS):
        if not len(options := tokens_of(matcher.mask() & ~vocabulary.end_mask)):
            return
        matcher.advance([int(options[rng.randrange(len(options))])])


@contextlib.contextmanager
def _memory_limit() -> Iterator[None]:
    """Make allocations fail once this process has grown by `COMPILE_MEBIBYTES`. Only Linux can enforce it."""
    if sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    limit = process.memory_info().data + COMPILE_MEBIBYTES * 2**20
    process.rlimit(psutil.RLIMIT_DATA, (limit if soft == psutil.RLIM_INFINITY else min(limit, soft), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))


def serve() -> None:
    """The worker's main loop. Timeouts use faulthandler's native thread, which needs no GIL to exit."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Keep what an engine prints out of the reply pipe.
    engines: dict[str, tuple[GrammarEngine, Vocabulary]] = {}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, request = pickle.load(sys.stdin.buffer)
        compiling = isinstance(request, GrammarSource)
        faulthandler.dump_traceback_later(COMPILE_SECONDS if compiling else _START_SECONDS, exit=True)
        compile_error = None
        try:
            if compiling:
                engine, vocabulary = engines[name]
                with _memory_limit():
                    _random_walk(engine.compile(request), vocabulary)
            else:
                engines[name] = load_engine(name, request), request
        except Error as error:
            compile_error = error
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(compile_error, replies)
