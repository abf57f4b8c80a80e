"""What the ranks know of each other through torch's store: their news, their pulses, and why they ended."""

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

BEAT_SECONDS = 0.25

SILENT_BEATS = 60
"""Silence is counted in the watcher's own beats, so a suspended machine wakes with its ranks alive."""

JOINING_BEATS = 2400
"""Before its first beat, a rank may still be importing, or its host starting."""

_STORE_TIMEOUT = timedelta(seconds=BEAT_SECONDS * SILENT_BEATS)
FOREVER = timedelta(days=3650)

_ENDING = "ending"


@contextmanager
def hosted_store() -> Iterator[int]:
    """Yields its port. Left to open its own socket, the store would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    yield store.port


class HeartbeatMonitor:
    """Rank 0 watches the others, and they watch it. The first reason to end is the reason for all."""

    def __init__(self, seat: RankInfo, inspect: Callable[[], None] = lambda: None) -> None:
        """`inspect` is called at each beat, and raises if it knows of a death."""
        self.seat = seat
        self.ending: Future[Error] = Future()
        # Ctrl-Z pauses rank 0 but not its children, so they only watch that their parent exists.
        self._watched = range(1, seat.size) if seat.rank == 0 else range(1 if seat.is_launched else 0)
        self.store = self._connect()
        self._inspect = inspect
        self._pulse = threading.Thread(target=self._live, name="forkwright-pulse", daemon=True)
        self._pulse.start()

    def publish(self, name: str, value: object) -> None:
        self.store.set(name, encode(value))  # type: ignore[arg-type]

    def read(self, name: str, kind: type[Value]) -> Value:
        """Waits for as long as the ranks live."""
        while not self.store.check([name]):
            self.check(patience=0.02)
        return decode(self.store.get(name), kind)

    def gather(self, name: str, value: Value, ranks: Sequence[int] = ()) -> list[Value]:
        """The value of each of `ranks`, by default all, once each has come this far."""
        self.publish(f"{name}/{self.seat.rank}", value)
        return [self.read(f"{name}/{rank}", type(value)) for rank in ranks or range(self.seat.size)]

    def check(self, patience: float = 0) -> None:
        if patience:
            wait([self.ending], patience)
        if self.ending.done():
            raise Failure.of(self.ending.result()).error()

    def lose_contact(self, cause: Exception) -> NoReturn:
        """A broken connection is only a symptom. In a moment the pulse usually has the cause."""
        self.check(patience=8 * BEAT_SECONDS)
        raise EngineError(f"Rank {self.seat.rank} has lost contact with the others: {cause}") from cause

    def end(self, reason: Error) -> None:
        with suppress(InvalidStateError):
            self.ending.set_result(reason)

    def close(self) -> None:
        """After `end`. The pulse's last act is to tell the others."""
        self._pulse.join(_STORE_TIMEOUT.seconds)

    def _connect(self) -> Store:
        seat = self.seat
        # torchrun's agent keeps the store. Launchers that only set its variables leave that to rank 0.
        has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        try:
            store = TCPStore(
                seat.store_host,
                seat.store_port,
                is_master=seat.is_launched and seat.rank == 0 and not has_agent,
                timeout=timedelta(seconds=BEAT_SECONDS * JOINING_BEATS),
                wait_for_workers=False,
            )
        except RuntimeError as error:
            raise EngineError(
                f"Cannot meet the ranks at {seat.store_host}:{seat.store_port}: {error}"
            ) from None
        store.set_timeout(_STORE_TIMEOUT if self._watched else FOREVER)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return PrefixStore(f"forkwright/{attempt}", store)

    def _live(self) -> None:
        try:
            self._beat()
        except Error as error:
            self.end(error)
        except RuntimeError as error:
            self.end(EngineError(f"Rank {self.seat.rank} has lost contact with rank 0's host: {error}"))
            return
        with suppress(RuntimeError):
            self.store.compare_set(
                _ENDING, "", msgspec.json.encode(Failure.of(self.ending.result())).decode()
            )

    def _beat(self) -> None:
        silences = Counter[tuple[int, int]]()
        while not self.ending.done():
            self.store.add(f"beats/{self.seat.rank}", 1)
            if self.store.check([_ENDING]):
                raise msgspec.json.decode(self.store.get(_ENDING), type=Failure).error()
            self._inspect()
            beats = [(rank, self.store.add(f"beats/{rank}", 0)) for rank in self._watched]
            silences = Counter({beat: silences[beat] + 1 for beat in beats})
            for (rank, count), silence in silences.items():
                if silence > (SILENT_BEATS if count else JOINING_BEATS):
                    raise EngineError(f"Rank {rank} has {'stopped answering' if count else 'never joined'}")
            wait([self.ending], BEAT_SECONDS)
