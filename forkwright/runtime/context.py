"""Everything that one runtime's sessions share."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

from forkwright.grammar import Compiler
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import ContextLengthError, Error, InputError
from forkwright.protocol.step import Runner
from forkwright.radix import pages_for
from forkwright.runtime.engine.engine import Engine
from forkwright.runtime.models import Checkpoint, RunnerOptions, default_step_tokens, load_runner
from forkwright.runtime.models.adapters import AdapterRegistry
from forkwright.runtime.options import RuntimeOptions
from forkwright.runtime.replies.markers import ReplyMarkers
from forkwright.runtime.replies.planning import ReplyPlanner
from forkwright.runtime.speculation.draft_model import DraftModel
from forkwright.runtime.speculation.speculator import Speculator
from forkwright.runtime.text.processor import TextProcessor

PREPARING_THREADS = 16
"""Enough that a few pathological grammars, each waiting out its deadline, leave room for the rest."""

STEP_OVERHEAD_SHARE = 0.025
"""A device's default step has so many rows that reading the weights is about this share of its time."""


class EngineContext:
    def __init__(self, model: str | Path, options: RuntimeOptions) -> None:
        checkpoint = Checkpoint.open(model)
        if (options.max_context or 0) > checkpoint.max_context:
            raise InputError(
                f"max_context={options.max_context} is past the model's {checkpoint.max_context}"
            )
        self.name = checkpoint.name
        self.options = options
        self.adapters = AdapterRegistry(checkpoint, options.adapters)
        self.text_processor = TextProcessor.load(checkpoint.name, checkpoint.vocabulary_size)
        self.compiler = Compiler(self.text_processor.vocabulary, options.grammar_engine)
        self.planner = ReplyPlanner(
            ReplyMarkers(self.text_processor.vocabulary, self.text_processor.encoder.call_format),
            self.compiler,
        )
        runner_options = _runner_options(options)
        self._speculator = _speculator(
            options.draft, checkpoint, self.text_processor.vocabulary, runner_options
        )
        self.breakdown: Future[Error] = Future()
        """Done, with the reason, if the runner can take no more steps."""
        runner = self._load(checkpoint, runner_options)
        self.engine = Engine(runner, runner_options.step_tokens, pages_for(options.host_cache_tokens or 0))
        if self._speculator:
            self.engine.speculate = self._speculator.prepare
        self.workers = ThreadPoolExecutor(PREPARING_THREADS, "forkwright-prepare")
        self.workers.submit(self.compiler.prepare)
        self._model_context = options.max_context or checkpoint.max_context
        self.max_context = min(self._model_context, self.engine.scheduler.capacity)
        self.max_characters = self.max_context * max(map(len, self.text_processor.vocabulary.token_bytes))
        """No text longer than this can fit, so it need not be tokenized to be refused."""

    def too_long(self, what: str) -> ContextLengthError:
        bound = (
            "the context holds"
            if self.max_context == self._model_context
            else "the KV pool (kv_cache_tokens) holds"
        )
        return ContextLengthError(f"The prompt is too long: {what}, but {bound} {self.max_context} tokens")

    def close(self) -> None:
        self.workers.shutdown(cancel_futures=True)
        self.compiler.close()
        if self._speculator:
            self._speculator.close()
        self.adapters.close()
        self.engine.runner.close()

    def _load(self, checkpoint: Checkpoint, options: RunnerOptions) -> Runner:
        ranks = self.options.tensor_parallel, self.options.pipeline_parallel
        if ranks == (1, 1):
            return load_runner(checkpoint, options, adapt=self.adapters.attach)
        from forkwright.runtime.parallel.layout import ParallelLayout
        from forkwright.runtime.parallel.leader import Leader

        leader = Leader(checkpoint, options, ParallelLayout(*ranks), adapt=self.adapters.attach)
        self.breakdown = leader.ending
        return leader


def _runner_options(options: RuntimeOptions) -> RunnerOptions:
    shared = {field.name: getattr(options, field.name) for field in fields(RunnerOptions)}
    shared["step_tokens"] = options.step_tokens or default_step_tokens(options.device, options.kernels)
    return RunnerOptions(**shared)


def _speculator(
    draft: str, checkpoint: Checkpoint, vocabulary: Vocabulary, options: RunnerOptions
) -> Speculator | None:
    if draft == "none":
        return None
    model = None if draft == "ngram" else DraftModel(draft, checkpoint, vocabulary, options)
    return Speculator(STEP_OVERHEAD_SHARE * default_step_tokens(options.device, options.kernels), model)
