"""Under torchrun every rank runs the user's command, and all but rank 0 turn off here."""

import sys

from forkwright.runtime.parallel.seat import Seat


def divert_followers(size: int) -> None:
    """Returns on rank 0 alone. Any other rank works for it from here on, and exits when it closes."""
    seat = Seat.launched(size)
    if seat and seat.rank:
        from forkwright.runtime.parallel.follower import follow

        follow(seat)
        sys.exit()
