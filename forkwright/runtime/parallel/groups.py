"""Collectives among some of the ranks. They use no default process group, so two runtimes can coexist."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.distributed_c10d import AllgatherOptions, PrefixStore, Store  # type: ignore[attr-defined]

from forkwright.runtime.parallel.heartbeat import BEAT_SECONDS, FOREVER, HeartbeatMonitor
from forkwright.runtime.parallel.rank_info import LOOPBACK

_CONNECTING = timedelta(seconds=20)
_GLANCE = timedelta(seconds=BEAT_SECONDS)


class GlooGroup:
    """The first member is the source of broadcasts. Nothing times out: the roster says when to give up."""

    def __init__(self, roster: HeartbeatMonitor, name: str, members: Sequence[int]) -> None:
        self._roster = roster
        self._size = len(members)
        # Connecting blocks the store, and with it the pulse, until every member has come.
        roster.gather(f"arrived/{name}", True, members)
        store = PrefixStore(name, roster.store)
        try:
            self._backends = [self._connect(store, members.index(roster.seat.rank))]
        except RuntimeError as error:
            roster.lose_contact(error)

    def broadcast(self, rows: Tensor) -> None:
        buffer, options = rows.contiguous(), distributed.BroadcastOptions()
        options.timeout = FOREVER
        self._perform(lambda backend: backend.broadcast([buffer], options))
        rows.copy_(buffer)

    def add_up(self, rows: Tensor) -> None:
        """In the order of the ranks. Gloo's own order would depend on a row's place in the step."""
        parts, options = list(rows.new_empty(self._size, *rows.shape)), AllgatherOptions()
        options.timeout = FOREVER
        self._perform(lambda backend: backend.allgather([parts], [rows.contiguous()], options))
        rows.copy_(sum(parts[1:], parts[0]))

    def close(self) -> None:
        """A back end's destructor waits for its operations, and one with a vanished host never ends."""
        disposal = threading.Thread(target=self._backends.clear, daemon=True)
        disposal.start()
        disposal.join(4 * BEAT_SECONDS)

    def _connect(self, store: Store, member: int) -> Any:
        gloo: Any = distributed.ProcessGroupGloo
        seat = self._roster.seat
        if seat.local_size < seat.size:
            return gloo(store, member, self._size, _CONNECTING)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], _CONNECTING
        return gloo(store, member, self._size, options)

    def _perform(self, start: Callable[[Any], Any]) -> None:
        self._roster.check()
        try:
            self._wait(start(self._backends[0]))
        except RuntimeError as error:
            self._roster.lose_contact(error)

    def _wait(self, work: Any) -> None:
        while not work.is_completed():
            self._roster.check()
            with suppress(RuntimeError):  # A timeout, or a failure that the last line raises again.
                work.wait(_GLANCE)
        work.wait()


class NcclGroup(GlooGroup):
    """Operations only join the device's stream. When the ranks end, an abort frees whoever waits for it."""

    def add_up(self, rows: Tensor) -> None:
        buffer = rows.contiguous()
        self._perform(lambda backend: backend.allreduce([buffer]))
        rows.copy_(buffer)

    def _connect(self, store: Store, member: int) -> Any:
        # By default NCCL's watchdog answers a lost rank by killing this process too.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        if self._roster.seat.local_size == self._roster.seat.size:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        nccl: Any = distributed.ProcessGroupNCCL
        backend = nccl(store, member, self._size, nccl.Options())
        self._roster.ending.add_done_callback(lambda _: backend.abort())
        # NCCL connects at its first operation, which must not be left to the middle of a step.
        backend.allreduce([torch.zeros(1, device=torch.device("cuda", self._roster.seat.local_rank))]).wait()
        return backend

    def _wait(self, work: Any) -> None:
        work.wait()


def join_group(
    roster: HeartbeatMonitor, name: str, members: Sequence[int], device: torch.device
) -> GlooGroup:
    return (NcclGroup if device.type == "cuda" else GlooGroup)(roster, name, members)
