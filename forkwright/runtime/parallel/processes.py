"""Spawns the other ranks as child processes of rank 0."""

import os
import signal
import subprocess
import sys

from forkwright.protocol.errors import EngineError


class Processes:
    """The children run this package's `__main__`, so the user's script needs no `__main__` guard."""

    def __init__(self) -> None:
        self._children: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, size: int, port: int) -> None:
        # At its usual level, torch prints a C++ stack when rank 0's store goes away.
        environment = {"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
        for rank in range(1, size):
            arguments = map(str, (rank, size, port, os.getpid()))
            # A new session keeps a rank from getting the Ctrl-C that stops a cell or drains a server.
            self._children[rank] = subprocess.Popen(
                [sys.executable, "-P", "-m", "forkwright.runtime.parallel", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
            )

    def check(self) -> None:
        for rank, child in self._children.items():
            status = child.poll()
            if status is not None:
                cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                raise EngineError(f"Rank {rank} has died ({cause})")

    def close(self) -> None:
        """Kill the children outright, since they have no state to save."""
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.wait()
