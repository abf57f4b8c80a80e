"""The main loop of every rank but 0: load a shard, then run rank 0's commands until it shuts down."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing

import torch

from forkwright.protocol.errors import CancelledError, EngineError, Error, Failure
from forkwright.protocol.step import StepPlan
from forkwright.runtime.parallel.heartbeat import HeartbeatMonitor
from forkwright.runtime.parallel.messages import Setup
from forkwright.runtime.parallel.rank import Rank
from forkwright.runtime.parallel.rank_info import RankInfo

logger = logging.getLogger("forkwright")


def follow(info: RankInfo, on_ready: Callable[[], None] = lambda: None) -> None:
    """Returns when rank 0 closes, and raises if any rank fails."""
    torch.set_num_threads(1)
    with ExitStack() as stack:
        monitor = stack.enter_context(closing(HeartbeatMonitor(info)))
        try:
            _run_commands(monitor, stack, on_ready)
        except Exception as error:
            if not isinstance(error, Error):
                logger.exception("Rank %d failed", info.rank)
            failure = Failure.of(error)
            monitor.end(Failure(failure.kind, f"Rank {info.rank}: {failure.message}").error())
        except BaseException as error:
            monitor.end(EngineError(f"Rank {info.rank} was interrupted ({type(error).__name__})"))
            raise
        monitor.end(CancelledError("The runtime is closed"))
    if not isinstance(reason := monitor.ending.result(), CancelledError):
        raise reason


def _run_commands(monitor: HeartbeatMonitor, stack: ExitStack, on_ready: Callable[[], None]) -> None:
    rank = stack.enter_context(closing(Rank(monitor, monitor.read("setup", Setup))))
    runner = stack.enter_context(closing(rank.load()))
    monitor.gather("ready", True)
    on_ready()
    while (command := rank.receive()) is not None:
        if isinstance(command, StepPlan):
            runner.forward(rank.own_plan(command))
        else:
            rank.add_adapter(command)
