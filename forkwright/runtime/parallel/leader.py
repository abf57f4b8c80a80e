"""Rank 0: a runner like any other, behind which the other ranks take each step too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from msgspec import structs

from forkwright.kernels.interface import LoraWeights
from forkwright.protocol.errors import CancelledError, EngineError, Error, Failure, InputError
from forkwright.protocol.step import LogitsRequest, SamplerOutput, StepPlan
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.loading import choose_device
from forkwright.runtime.options import RunnerOptions
from forkwright.runtime.parallel.heartbeat import HeartbeatMonitor, hosted_store
from forkwright.runtime.parallel.layout import ParallelLayout
from forkwright.runtime.parallel.messages import Setup
from forkwright.runtime.parallel.processes import Processes
from forkwright.runtime.parallel.rank import Rank
from forkwright.runtime.parallel.rank_info import RankInfo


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
        self._resources = ExitStack()
        self._processes = Processes()
        self._roster = self._assemble(layout.size)
        self.ending = self._roster.ending
        """Done, with the reason, once no more steps can be taken."""
        try:
            self._load(setup, memory_share)
            adapt(self)
        except BaseException as error:
            self._roster.end(Failure.of(error).error())
            self._resources.close()
            raise
        self.page_count = self._runner.page_count

    def forward(self, plan: StepPlan) -> None:
        with self._in_step():
            self._rank.send(_without_vocabulary(plan))
            self._runner.forward(plan)

    def sample(self, requests: Sequence[LogitsRequest]) -> list[SamplerOutput]:
        try:
            answers = self._runner.sample(requests)
        except Exception:
            self._roster.check()
            # A question was refused, perhaps before the step ran. The others are waiting to take it.
            with self._in_step():
                self._runner.sample([LogitsRequest()] * len(requests))
            raise
        self._roster.check()  # What a GPU computes after an abort is noise.
        return answers

    def add_adapter(self, updates: dict[str, LoraWeights]) -> None:
        with self._in_step():
            self._rank.send(updates)
            self._rank.add_adapter(updates)

    def close(self) -> None:
        with suppress(Error):
            self._rank.send(None)
        self._roster.end(CancelledError("The runtime is closed"))
        self._resources.close()

    def _assemble(self, size: int) -> HeartbeatMonitor:
        seat = RankInfo.launched(size)
        if seat is None:
            seat = RankInfo.local(0, size, self._resources.enter_context(hosted_store()))
        return self._resources.enter_context(closing(HeartbeatMonitor(seat, self._processes.check)))

    def _load(self, setup: Setup, memory_share: float) -> None:
        seat = self._roster.seat
        self._rank = self._resources.enter_context(closing(Rank(self._roster, setup)))
        self._resources.callback(self._processes.close)
        if not seat.is_launched:
            self._processes.start(seat.size, seat.store_port)
        self._roster.publish("setup", setup)
        self._runner = self._resources.enter_context(closing(self._rank.load(memory_share)))
        self._roster.gather("ready", True)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """A rank that drops out of a step leaves the others in the middle of it, and they cannot go on."""
        try:
            yield
        except Exception as error:
            self._roster.end(error if isinstance(error, EngineError) else EngineError(f"Rank 0: {error!r}"))
            raise


def _device_type(options: RunnerOptions) -> str:
    device = choose_device(options.device, options.kernels)
    if options.device not in (None, "cpu", "cuda"):
        raise InputError(
            f"device={options.device!r} cannot be used with several ranks: give 'cpu' or 'cuda', "
            "and choose GPUs with CUDA_VISIBLE_DEVICES"
        )
    return device.type


def _without_vocabulary(plan: StepPlan) -> StepPlan:
    """The other ranks have one blank token, and no logits."""
    chunks = [structs.replace(chunk, tokens=[0] * len(chunk.tokens)) for chunk in plan.chunks]
    return structs.replace(plan, chunks=chunks, logit_rows=[])
