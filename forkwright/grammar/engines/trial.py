"""Risky compilations are tried first in another process, where a crash or a hang harms nobody."""

import contextlib
import faulthandler
import os
import pickle
import subprocess
import sys
import threading
import weakref

from forkwright.grammar.engines import load_engine
from forkwright.grammar.engines.base import Engine, Source
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import EngineError, Error, GrammarError

COMPILE_SECONDS = 1.5
_START_SECONDS = 120
_PROCESSES = 2

# jsonschema, which the process never uses, would spend over a second importing its parser of IRIs.
_PROGRAM = f"import sys; sys.modules['rfc3987_syntax'] = None; from {__name__} import serve; serve()"


class TrialFailed(GrammarError):
    """The compilation crashed or ran out of time, so no other is worth the wait."""


class Trials:
    """Starts processes as they are needed, and keeps one for next time."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._slots = threading.Semaphore(_PROCESSES)
        self._lock = threading.Lock()
        self._idle: _Process | None = None

    def run(self, engine: str, source: Source) -> None:
        """Returns if the engine compiles the source in time; raises `GrammarError` if not."""
        with self._slots:
            with self._lock:
                process, self._idle = self._idle, None
            if process is None or not process.is_alive():
                process = _Process(self._vocabulary)
            refusal = process.compile(engine, source)
            with self._lock:
                self._idle = process
        if refusal is not None:
            raise GrammarError(refusal)

    def close(self) -> None:
        with self._lock:
            process, self._idle = self._idle, None
        if process:
            process.stop()


class _Process:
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

    def compile(self, engine: str, source: Source) -> str | None:
        if engine not in self._engines:
            self._ask(engine, self._vocabulary, EngineError(f"the process that tries {engine} did not start"))
            self._engines.add(engine)
        failure = f"the constraint is too complex: {engine} crashed, or took over {COMPILE_SECONDS} s"
        return self._ask(engine, source, TrialFailed(failure))

    def _ask(self, engine: str, request: Vocabulary | Source, failure: Error) -> str | None:
        assert self._process.stdin
        assert self._process.stdout
        try:
            pickle.dump((engine, request), self._process.stdin)
            self._process.stdin.flush()
            refusal: str | None = pickle.load(self._process.stdout)
        except (EOFError, OSError):
            self.stop()
            raise failure from None
        return refusal


def _stop(process: "subprocess.Popen[bytes]") -> None:
    # Leaving the block closes the pipes and waits; closing fails if a request was still unsent.
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def serve() -> None:
    """The other process. Its watchdog is a native thread, which ends it whatever holds the GIL."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What an engine prints must not be taken for a reply.
    engines: dict[str, Engine] = {}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, request = pickle.load(sys.stdin.buffer)
        compiling = isinstance(request, Source)
        faulthandler.dump_traceback_later(COMPILE_SECONDS if compiling else _START_SECONDS, exit=True)
        refusal = None
        try:
            if compiling:
                engines[name].compile(request).mask()
            else:
                engines[name] = load_engine(name, request)
        except Error as error:
            refusal = str(error)
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(refusal, replies)
