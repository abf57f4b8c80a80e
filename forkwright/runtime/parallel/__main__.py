"""The entry point of a rank that rank 0 spawns. Arguments: rank, world size, store port and parent PID."""

import os
import sys
import threading
import time

from forkwright.protocol.errors import Error
from forkwright.runtime.parallel.rank_info import RankInfo


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def main() -> None:
    rank, size, port, parent = map(int, sys.argv[1:])
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    # Imported after the watchdog starts, since importing torch takes seconds and the parent may exit.
    from forkwright.runtime.parallel.follower import follow

    try:
        follow(RankInfo.local(rank, size, port))
    except Error:
        sys.exit(1)  # The error has reached rank 0, which reports it to the user.


main()
