"""The runner on rank 0. It broadcasts each step to the other ranks, and computes its own shard."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from forkwright.kernels.layer_weights import LoraWeights
from forkwright.protocol.errors import CancelledError, EngineError, Error, Failure, InputError
from forkwright.protocol.step import LogitsRequest, Overlap, PendingOutputs, SamplerOutput, StepPlan
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.devices import choose_device
from forkwright.runtime.options import RunnerOptions
from forkwright.runtime.parallel.heartbeat import HeartbeatMonitor, hosted_store
from forkwright.runtime.parallel.layout import ParallelLayout
from forkwright.runtime.parallel.messages import Setup
from forkwright.runtime.parallel.processes import Processes
from forkwright.runtime.parallel.rank import Rank
from forkwright.runtime.parallel.rank_info import RankInfo


@dataclass(eq=False)
class _QueuedStep:
    plan: StepPlan
    requests: Sequence[LogitsRequest] | None = None
    outputs: Sequence[SamplerOutput] | Error = ()


class Leader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        options: RunnerOptions,
        layout: ParallelLayout,
        adapt: Callable[["Leader"], None] = lambda leader: None,
        memory_share: float = 1.0,
    ) -> None:
        layout.check(checkpoint.architecture)
        setup = Setup.of(checkpoint, replace(options, device=_device_type(options)), layout)
        self._is_pipeline = layout.pipeline > 1
        self._queued: deque[_QueuedStep] = deque()
        self._latest: _QueuedStep
        self._resources = ExitStack()
        self._processes = Processes()
        self._monitor = self._start_monitor(layout.size)
        self.ending = self._monitor.ending
        """Done, with the reason, once no more steps can be taken."""
        try:
            self._load(setup, memory_share)
            adapt(self)
        except BaseException as error:
            self._monitor.end(Failure.of(error).error())
            self._resources.close()
            raise
        self.cache_layout = self._runner.cache_layout
        self.overlap = Overlap(layout.pipeline) if self._is_pipeline else self._runner.overlap

    def forward(self, plan: StepPlan) -> None:
        """In a pipeline, rank 0 runs the last stage only once its outputs are read, or its turn has come.

        Until then the engine can send further steps, to keep the earlier stages busy.
        """
        with self._stop_all_on_error():
            self._rank.send(plan)
            self._queued.append(step := _QueuedStep(plan))
            self._latest = step
            self._run_down_to(self.overlap.depth if self._is_pipeline else 0)

    def sample(self, requests: Sequence[LogitsRequest]) -> Sequence[SamplerOutput]:
        step = self._latest
        if step in self._queued:
            step.requests = requests
        else:
            step.outputs = self._sample(requests)
        return PendingOutputs(partial(self._wait, step))

    def add_adapter(self, loras: dict[str, LoraWeights]) -> None:
        with self._stop_all_on_error():
            self._run_down_to(0)
            self._rank.send(loras)
            self._rank.add_adapter(loras)

    def close(self) -> None:
        with suppress(Error):
            self._run_down_to(0)
            self._rank.send(None)
        self._monitor.end(CancelledError("The runtime is closed"))
        self._resources.close()

    def _run_down_to(self, queued: int) -> None:
        while len(self._queued) > queued:
            self._run_oldest()

    def _run_oldest(self) -> None:
        step = self._queued.popleft()
        with self._stop_all_on_error():
            self._runner.forward(step.plan)
        if step.requests is not None:
            try:
                step.outputs = self._sample(step.requests)
            except Error as error:
                step.outputs = error

    def _sample(self, requests: Sequence[LogitsRequest]) -> Sequence[SamplerOutput]:
        try:
            return self._runner.sample(requests)
        except Exception:
            self._monitor.check()
            # A refused request may leave a deferred step unrun, with the other ranks waiting in it. Run it.
            with self._stop_all_on_error():
                self._runner.sample([LogitsRequest()] * len(requests))
            raise

    def _wait(self, step: _QueuedStep) -> list[SamplerOutput]:
        while step in self._queued:
            self._run_oldest()
        if self._queued and self._runner.overlap.depth > 1:
            self._run_oldest()  # A GPU then works on it while the engine commits this step and builds masks.
        if isinstance(step.outputs, Error):
            raise step.outputs
        outputs = list(step.outputs)
        self._monitor.check()  # After an NCCL abort, the outputs are garbage.
        return outputs

    def _start_monitor(self, size: int) -> HeartbeatMonitor:
        info = RankInfo.launched(size)
        if info is None:
            info = RankInfo.local(0, size, self._resources.enter_context(hosted_store()))
        return self._resources.enter_context(closing(HeartbeatMonitor(info, self._processes.check)))

    def _load(self, setup: Setup, memory_share: float) -> None:
        info = self._monitor.info
        self._rank = self._resources.enter_context(closing(Rank(self._monitor, setup)))
        self._resources.callback(self._processes.close)
        if not info.is_launched:
            self._processes.start(info.size, info.store_port)
        self._monitor.publish("setup", setup)
        self._runner = self._resources.enter_context(closing(self._rank.load(memory_share)))
        self._monitor.gather("ready", True)

    @contextmanager
    def _stop_all_on_error(self) -> Iterator[None]:
        """If rank 0 fails during a step, the others are stuck in a collective and cannot recover."""
        try:
            yield
        except Exception as error:
            self._monitor.end(error if isinstance(error, EngineError) else EngineError(f"Rank 0: {error!r}"))
            raise


def _device_type(options: RunnerOptions) -> str:
    device = choose_device(options)
    if options.device not in (None, "cpu", "cuda"):
        raise InputError(
            f"device={options.device!r} cannot be used with several ranks: give 'cpu' or 'cuda', "
            "and choose GPUs with CUDA_VISIBLE_DEVICES"
        )
    return device.type
