"""Under torchrun every rank runs the user's command, and all but rank 0 turn off here."""

import signal
import sys
import threading

from forkwright.runtime.parallel.rank_info import RankInfo

_GRACE_SECONDS = 20


def divert_followers(size: int) -> None:
    """Returns on rank 0 alone. Any other rank works for it from here on, and exits when it closes."""
    seat = RankInfo.launched(size) if size > 1 else None
    if seat and seat.rank:
        from forkwright.runtime.parallel.follower import follow

        follow(seat, _linger_on_signals)
        sys.exit()


def _linger_on_signals() -> None:
    """torchrun signals all ranks at once, but rank 0 needs the others to finish the requests that it has."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: signal.alarm(_GRACE_SECONDS))
