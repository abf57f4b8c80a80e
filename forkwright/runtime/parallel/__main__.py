"""A rank that rank 0 has started, given its number, the count of ranks, the store's port and its parent."""

import os
import sys
import threading
import time

from forkwright.protocol.errors import Error
from forkwright.runtime.parallel.rank_info import RankInfo


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def main() -> None:
    rank, size, port, parent = map(int, sys.argv[1:])
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    # The imports take seconds, in which the parent may die too.
    from forkwright.runtime.parallel.follower import follow

    try:
        follow(RankInfo.local(rank, size, port))
    except Error:
        sys.exit(1)  # Rank 0 has been told, and it is for rank 0 to tell the user.


main()
