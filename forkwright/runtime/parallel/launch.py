"""Under torchrun every rank runs the user's command. This sends all but rank 0 into the follower loop."""

import signal
import sys
import threading

from forkwright.runtime.parallel.rank_info import RankInfo

_GRACE_SECONDS = 20


def divert_followers(size: int) -> None:
    """Return only on rank 0. Any other rank runs rank 0's commands, and exits when the runtime closes."""
    info = RankInfo.launched(size) if size > 1 else None
    if info and info.rank:
        from forkwright.runtime.parallel.follower import follow

        follow(info, _delay_exit_on_signals)
        sys.exit()


def _delay_exit_on_signals() -> None:
    """torchrun signals all ranks at once, but rank 0 needs the others while it drains its requests."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: signal.alarm(_GRACE_SECONDS))
