"""Process groups and their collectives. They avoid torch's default group, so two runtimes can coexist."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.distributed_c10d import AllgatherOptions, PrefixStore, Store  # type: ignore[attr-defined]

from forkwright.runtime.parallel.heartbeat import HEARTBEAT_SECONDS, NO_TIMEOUT, HeartbeatMonitor
from forkwright.runtime.parallel.rank_info import LOOPBACK

_CONNECT_TIMEOUT = timedelta(seconds=20)
_POLL_INTERVAL = timedelta(seconds=HEARTBEAT_SECONDS)


class GlooGroup:
    """Broadcasts come from `ranks[0]`. Collectives have no timeout, but raise once any rank has failed."""

    def __init__(self, monitor: HeartbeatMonitor, name: str, ranks: Sequence[int]) -> None:
        self._monitor = monitor
        self.size = len(ranks)
        self.rank = ranks.index(monitor.info.rank)
        self._sending: list[tuple[Any, Tensor]] = []
        # Connecting blocks the store, and so the heartbeats, until all ranks join. Wait for them first.
        monitor.gather(f"arrived/{name}", True, ranks)
        store = PrefixStore(name, monitor.store)
        try:
            self._backends = [self._connect(store, self.rank)]
        except RuntimeError as error:
            monitor.raise_connection_error(error)

    def broadcast(self, rows: Tensor) -> None:
        buffer, options = rows.contiguous(), distributed.BroadcastOptions()
        options.timeout = NO_TIMEOUT
        self._run(lambda backend: backend.broadcast([buffer], options))
        rows.copy_(buffer)

    def all_reduce(self, rows: Tensor) -> None:
        """Sum in rank order, for batch invariance. Gloo's own order depends on a row's place in the step."""
        first, *others = self.all_gather(rows)
        rows.copy_(sum(others, first))

    def all_gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, stacked."""
        gathered, options = rows.new_empty(self.size, *rows.shape), AllgatherOptions()
        options.timeout = NO_TIMEOUT
        self._run(lambda backend: backend.allgather([list(gathered)], [rows.contiguous()], options))
        return gathered

    def send(self, message: Tensor) -> None:
        """A broadcast from this rank that does not wait for receivers that are busy with earlier steps."""
        options = distributed.BroadcastOptions()
        options.timeout = NO_TIMEOUT
        self._monitor.check()
        self._sending = [each for each in self._sending if not each[0].is_completed()]
        self._sending.append((self._backends[0].broadcast([message], options), message))

    def flush(self) -> None:
        while self._sending:
            self._run(lambda _: self._sending.pop(0)[0])

    def close(self) -> None:
        """Destroy the group on a thread: the destructor waits for collectives, forever if a host is lost."""
        destructor = threading.Thread(target=self._backends.clear, daemon=True)
        destructor.start()
        destructor.join(4 * HEARTBEAT_SECONDS)

    def _connect(self, store: Store, group_rank: int) -> Any:
        gloo: Any = distributed.ProcessGroupGloo
        info = self._monitor.info
        if info.local_size < info.size:
            return gloo(store, group_rank, self.size, _CONNECT_TIMEOUT)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], _CONNECT_TIMEOUT
        return gloo(store, group_rank, self.size, options)

    def _run(self, start: Callable[[Any], Any]) -> None:
        self._monitor.check()
        try:
            self._wait(start(self._backends[0]))
        except RuntimeError as error:
            self._monitor.raise_connection_error(error)

    def _wait(self, work: Any) -> None:
        while not work.is_completed():
            self._monitor.check()
            with suppress(RuntimeError):  # A timeout, or a failure that `wait` raises again below.
                work.wait(_POLL_INTERVAL)
        work.wait()


class NcclGroup(GlooGroup):
    """Collectives are only queued on the CUDA stream. Shutdown aborts them, to unblock whatever waits."""

    _abort: threading.Thread | None = None

    def close(self) -> None:
        """Call it after the runner has dropped its graphs."""
        if self._abort:
            self._abort.join(4 * HEARTBEAT_SECONDS)
        super().close()

    def all_reduce(self, rows: Tensor) -> None:
        buffer = rows.contiguous()
        self._run(lambda backend: backend.allreduce([buffer]))
        rows.copy_(buffer)

    def _connect(self, store: Store, group_rank: int) -> Any:
        # By default NCCL's watchdog kills this process when it loses another rank.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        if self._monitor.info.local_size == self._monitor.info.size:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        nccl: Any = distributed.ProcessGroupNCCL
        backend = nccl(store, group_rank, self.size, nccl.Options())
        self._monitor.ending.add_done_callback(lambda _: self._start_abort(backend))
        # NCCL connects lazily. Make it connect now, and not in the middle of a step.
        backend.allreduce([torch.zeros(1, device=torch.device("cuda", self._monitor.info.local_rank))]).wait()
        return backend

    def _start_abort(self, backend: Any) -> None:
        """An abort frees the waiting ranks at once, but returns only when no graph holds a collective."""
        self._abort = threading.Thread(target=backend.abort, daemon=True)
        self._abort.start()

    def _wait(self, work: Any) -> None:
        work.wait()


def join_group(monitor: HeartbeatMonitor, name: str, ranks: Sequence[int], device: torch.device) -> GlooGroup:
    return (NcclGroup if device.type == "cuda" else GlooGroup)(monitor, name, ranks)
