"""Heartbeats, start-up values and the reason for a shutdown, shared between ranks through a `TCPStore`."""

import os
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn, TypeVar

import msgspec
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from forkwright.protocol.errors import EngineError, Error, Failure
from forkwright.runtime.parallel.messages import decode, encode
from forkwright.runtime.parallel.rank_info import LOOPBACK, RankInfo

Value = TypeVar("Value")

HEARTBEAT_SECONDS = 0.25

MAX_MISSED_HEARTBEATS = 60
"""Counted in the watcher's own intervals, not in clock time, so suspending the machine fails no rank."""

MAX_MISSED_AT_STARTUP = 2400
"""The limit before a rank's first heartbeat, while it may still be importing or its host booting."""

_STORE_TIMEOUT = timedelta(seconds=HEARTBEAT_SECONDS * MAX_MISSED_HEARTBEATS)
NO_TIMEOUT = timedelta(days=3650)

_REASON_KEY = "ending"


@contextmanager
def hosted_store() -> Iterator[int]:
    """Run a store on loopback, and yield its port. With its own socket it would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    yield store.port


class HeartbeatMonitor:
    """Sends this rank's heartbeats, and marks a rank that misses too many as failed.

    Rank 0 watches all other ranks, and they watch rank 0. The first reason for stopping that any rank writes
    to the store stops them all.
    """

    def __init__(self, info: RankInfo, check_processes: Callable[[], None] = lambda: None) -> None:
        """`check_processes` is called at each heartbeat, and raises if a rank's process has exited."""
        self.info = info
        self.ending: Future[Error] = Future()
        """Done, with the reason, once the ranks have failed or shut down."""
        # Ctrl-Z pauses rank 0 but not the ranks it spawned, so those only check that their parent exists.
        self._watched = range(1, info.size) if info.rank == 0 else range(1 if info.is_launched else 0)
        self.store = self._connect()
        self._check_processes = check_processes
        self._thread = threading.Thread(target=self._run, name="forkwright-heartbeat", daemon=True)
        self._thread.start()

    def publish(self, name: str, value: object) -> None:
        self.store.set(name, encode(value))  # type: ignore[arg-type]

    def read(self, name: str, kind: type[Value]) -> Value:
        """Wait for another rank to publish `name`. There is no timeout, but this raises if a rank fails."""
        while not self.store.check([name]):
            self.check(wait_seconds=0.02)
        return decode(self.store.get(name), kind)

    def gather(self, name: str, value: Value, ranks: Sequence[int] = ()) -> list[Value]:
        """A barrier and all-gather over `ranks`, by default all: publish `value`, and return each rank's."""
        self.publish(f"{name}/{self.info.rank}", value)
        return [self.read(f"{name}/{rank}", type(value)) for rank in ranks or range(self.info.size)]

    def check(self, wait_seconds: float = 0) -> None:
        """Raise the reason if the ranks have stopped, or stop within `wait_seconds`."""
        if wait_seconds:
            wait([self.ending], wait_seconds)
        if self.ending.done():
            raise Failure.of(self.ending.result()).error()

    def raise_connection_error(self, cause: Exception) -> NoReturn:
        """Wait briefly for the failure that broke the connection, since it makes a clearer error."""
        self.check(wait_seconds=8 * HEARTBEAT_SECONDS)
        raise EngineError(f"Rank {self.info.rank} has lost contact with the others: {cause}") from cause

    def end(self, reason: Error) -> None:
        with suppress(InvalidStateError):
            self.ending.set_result(reason)

    def close(self) -> None:
        """Call after `end`. Waits for the heartbeat thread to write the reason to the store."""
        self._thread.join(_STORE_TIMEOUT.seconds)

    def _connect(self) -> Store:
        info = self.info
        # torchrun's agent hosts the store. Under a launcher that only sets its variables, rank 0 does.
        has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        try:
            store = TCPStore(
                info.store_host,
                info.store_port,
                is_master=info.is_launched and info.rank == 0 and not has_agent,
                timeout=timedelta(seconds=HEARTBEAT_SECONDS * MAX_MISSED_AT_STARTUP),
                wait_for_workers=False,
            )
        except RuntimeError as error:
            raise EngineError(
                f"Cannot meet the ranks at {info.store_host}:{info.store_port}: {error}"
            ) from None
        store.set_timeout(_STORE_TIMEOUT if self._watched else NO_TIMEOUT)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return PrefixStore(f"forkwright/{attempt}", store)

    def _run(self) -> None:
        try:
            self._exchange_heartbeats()
        except Error as error:
            self.end(error)
        except RuntimeError as error:
            self.end(EngineError(f"Rank {self.info.rank} has lost contact with rank 0's host: {error}"))
            return
        with suppress(RuntimeError):
            self.store.compare_set(
                _REASON_KEY, "", msgspec.json.encode(Failure.of(self.ending.result())).decode()
            )

    def _exchange_heartbeats(self) -> None:
        # For each watched rank and the value of its counter, how many times in a row that value was read.
        missed = Counter[tuple[int, int]]()
        while not self.ending.done():
            self.store.add(f"heartbeats/{self.info.rank}", 1)
            if self.store.check([_REASON_KEY]):
                raise msgspec.json.decode(self.store.get(_REASON_KEY), type=Failure).error()
            self._check_processes()
            counters = [(rank, self.store.add(f"heartbeats/{rank}", 0)) for rank in self._watched]
            missed = Counter({counter: missed[counter] + 1 for counter in counters})
            for (rank, count), times in missed.items():
                if times > (MAX_MISSED_HEARTBEATS if count else MAX_MISSED_AT_STARTUP):
                    raise EngineError(f"Rank {rank} has {'stopped answering' if count else 'never joined'}")
            wait([self.ending], HEARTBEAT_SECONDS)
