"""Loads a model, and builds everything that a runtime's sessions share."""

import os
import sys
import tempfile
import threading
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from forkwright.grammar import Compiler
from forkwright.hub.disk_cache import DiskCache
from forkwright.protocol.errors import Error, InputError
from forkwright.runtime.engine.engine import Engine
from forkwright.runtime.images.reader import ImageReader
from forkwright.runtime.models import Checkpoint, step_tokens
from forkwright.runtime.models.adapters import AdapterRegistry
from forkwright.runtime.options import RuntimeOptions
from forkwright.runtime.runners import RunnerFactory, start_runner
from forkwright.runtime.sessions.embedder import Embedder
from forkwright.runtime.sessions.limits import ContextLimit
from forkwright.runtime.sessions.preparation import RequestPreparer
from forkwright.runtime.sessions.saving import TranscriptSaver
from forkwright.runtime.speculation.loading import load_speculator
from forkwright.runtime.text.processor import TextProcessor

PREPARING_THREADS = 16
"""Enough that a few pathological grammars, each waiting out its deadline, leave room for the rest."""


class EngineContext:
    """Whatever can be refused (options, adapters, the draft model) is checked before the weights load."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: RuntimeOptions,
        runner_factory: RunnerFactory = start_runner,
        opens_adapter_folders: bool = False,
    ) -> None:
        model_context = _model_context(checkpoint, options)
        self.checkpoint = checkpoint
        self.options = options
        self.cache_folder = _cache_folder(options)
        self.adapters = AdapterRegistry(checkpoint, options.adapters or {}, opens_adapter_folders)
        self.images = ImageReader(checkpoint, options, self.cache_folder)
        text_processor = TextProcessor.load(checkpoint.name, checkpoint.vocabulary_size, self.images)
        self.vocabulary = text_processor.vocabulary
        self._compiler = Compiler(self.vocabulary, options.grammar_engine)
        self._speculator, checkpoint = load_speculator(checkpoint, options, self.vocabulary)
        self.embedder = Embedder(str(options.embedding_model or "none"))
        self.saver = TranscriptSaver(checkpoint.name, self.vocabulary)
        self.runner_failure: Future[Error] = Future()
        """Done, with the reason, once the runner can take no more steps."""
        span = checkpoint.summary.image_span or 0
        with_span = replace(options, step_tokens=step_tokens(options) + span) if span else options
        self.engine = Engine(
            runner_factory(checkpoint, with_span, self.adapters, self._stop),
            step_tokens(options),
            self._speculator,
            span,
        )
        self.engine.on_device_lost = self._stop
        self.limit = ContextLimit.of(model_context, self.engine.scheduler.capacity, self.vocabulary)
        self.workers = ThreadPoolExecutor(PREPARING_THREADS, "forkwright-prepare")
        _delay_forks_until(self.workers.submit(self._compiler.prepare))
        self.preparer = RequestPreparer(text_processor, self._compiler, self.limit, options.fast_forward)

    def close(self) -> None:
        self.workers.shutdown(cancel_futures=True)
        self.images.close()
        self._compiler.close()
        if self._speculator:
            self._speculator.close()
        self.adapters.close()
        self.engine.runner.close()

    def _stop(self, reason: Error) -> None:
        with suppress(InvalidStateError):  # Only the first reason counts.
            self.runner_failure.set_result(reason)


def _delay_forks_until(warm_up: Future[None]) -> None:
    """The warm-up holds process-wide locks, such as an import's, which a forked process could never take."""
    if sys.platform != "win32":
        done = threading.Event()
        warm_up.add_done_callback(lambda _: done.set())
        os.register_at_fork(before=done.wait)


def _model_context(checkpoint: Checkpoint, options: RuntimeOptions) -> int:
    if (options.max_context or 0) > checkpoint.max_context:
        raise InputError(f"max_context={options.max_context} is past the model's {checkpoint.max_context}")
    return options.max_context or checkpoint.max_context


def _cache_folder(options: RuntimeOptions) -> DiskCache | None:
    """The pages get a folder of their own, so that it is private whatever the one around it allows."""
    if options.cache_dir is None:
        return None
    try:
        folder = Path(options.cache_dir).expanduser().absolute() / "kv"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # It fails if the folder is another user's.
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot use {str(options.cache_dir)!r} as cache_dir: {error}") from None
    return DiskCache(folder, int(options.cache_dir_gb * 1e9), "cache_dir_gb")
