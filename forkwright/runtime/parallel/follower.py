"""The life of every rank but the first: compute the plans that arrive, until dismissed."""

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


def follow(seat: RankInfo, on_ready: Callable[[], None] = lambda: None) -> None:
    """Returns when rank 0 closes, and raises if any rank fails."""
    torch.set_num_threads(1)
    with ExitStack() as stack:
        roster = stack.enter_context(closing(HeartbeatMonitor(seat)))
        try:
            _work(roster, stack, on_ready)
        except Exception as error:
            if not isinstance(error, Error):
                logger.exception("Rank %d failed", seat.rank)
            failure = Failure.of(error)
            roster.end(Failure(failure.kind, f"Rank {seat.rank}: {failure.message}").error())
        except BaseException as error:
            roster.end(EngineError(f"Rank {seat.rank} was interrupted ({type(error).__name__})"))
            raise
        roster.end(CancelledError("The runtime is closed"))
    if not isinstance(reason := roster.ending.result(), CancelledError):
        raise reason


def _work(roster: HeartbeatMonitor, stack: ExitStack, on_ready: Callable[[], None]) -> None:
    rank = stack.enter_context(closing(Rank(roster, roster.read("setup", Setup))))
    runner = stack.enter_context(closing(rank.load()))
    roster.gather("ready", True)
    on_ready()
    while (order := rank.receive()) is not None:
        if isinstance(order, StepPlan):
            runner.forward(order)
        else:
            rank.add_adapter(order)
