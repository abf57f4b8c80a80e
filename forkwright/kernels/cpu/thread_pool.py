"""A work-stealing thread pool that runs a kernel's work items without the GIL.

Work items are numbered consecutively across kernels. The calling thread publishes a kernel by raising the
count of published items. Each thread claims items from its own range, through a cursor that stays in its
cache, and then steals from the other ranges. The caller continues when all items are done. It waits only for
claimed items, never for a thread, so a worker that is asleep or descheduled delays nothing.
"""

import ctypes
import threading
import weakref
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from forkwright.kernels.cpu import emit, host
from forkwright.kernels.cpu.compiler import FLOATS, BoundKernel, compiled, primitive
from forkwright.kernels.cpu.emit import I32, I64, Builder, Value
from forkwright.kernels.cpu.memory import Arena, Pointer, PointerType

_WORDS = PointerType(types.int64)

_SPINS = 4096
"""Spins before sleeping, about 0.1 ms: longer than the gaps within a step, yet quick to free the core."""

# A signal is a counter that threads can sleep on. These are the offsets of its fields, in words.
_COUNT, _SLEEPERS, _MUTEX, _CONDITION, _SIGNAL_WORDS = 0, 1, 16, 32, 48

# The published kernel's fields. They share the count's cache line, so one fetch brings them all.
_KERNEL, _JOB, _FIRST_ITEM, _GRAIN, _STOPPING = range(2, 7)

_CURSOR_STRIDE = 16
"""Words between cursors. Two cache lines avoid false sharing, since processors fetch lines in pairs."""


class PoolState(NamedTuple):
    """The memory that a pool's threads share."""

    published: Pointer
    """A signal that counts published work items. It also describes the current kernel."""
    done: Pointer
    """A signal that counts finished work items."""
    cursors: Pointer
    """For each thread's range of work items, the end of the last claim."""
    threads: int


class ThreadPool:
    def __init__(self, threads: int, scratch_floats: int) -> None:
        arena = Arena()
        published, done = (arena.zeros(_SIGNAL_WORDS, np.int64) for _ in range(2))
        cursors = arena.zeros(threads * _CURSOR_STRIDE, np.int64)
        library = ctypes.CDLL(None)
        for signal in (published, done):
            library.pthread_mutex_init(ctypes.c_void_p(signal[_MUTEX:].ctypes.data), None)
            library.pthread_cond_init(ctypes.c_void_p(signal[_CONDITION:].ctypes.data), None)
        self.state = PoolState(Pointer(published), Pointer(done), Pointer(cursors), threads)
        self.scratch, *worker_scratch = (Pointer(arena.zeros(scratch_floats)) for _ in range(threads))
        loop = BoundKernel(_worker_loop, self.state)
        self._workers = [
            threading.Thread(target=loop, args=(thread, 0, scratch), name="forkwright-kernels", daemon=True)
            for thread, scratch in enumerate(worker_scratch, start=1)
        ]
        self._stop = weakref.finalize(self, BoundKernel(_stop, self.state), 0, 0, self.scratch)
        for worker in self._workers:
            worker.start()

    def close(self) -> None:
        self._stop()
        for worker in self._workers:
            worker.join()


@compiled
def parallel_for(state: PoolState, kernel: int, job: int, items: int, grain: int, scratch: Pointer) -> None:
    """Run all of a kernel's work items on the pool, in claims that are multiples of `grain`."""
    if items <= grain or state.threads == 1:
        call_kernel(kernel, job, 0, items, scratch)
        return
    current = state.published
    first = current[_COUNT]
    current[_KERNEL], current[_JOB], current[_FIRST_ITEM], current[_GRAIN] = kernel, job, first, grain
    _increment(current, items)
    _run_items(state, 0, first + items, scratch)
    _wait(state.done, first + items)


def _worker_loop(job: Pointer, thread: int, _last: int, scratch: Pointer) -> None:
    state, end = job[0], 0
    while True:
        _wait(state.published, end + 1)
        end = _read(state.published + _COUNT)
        if _read(state.published + _STOPPING):
            return
        _run_items(state, thread, end, scratch)


def _stop(job: Pointer, _first: int, _last: int, _scratch: Pointer) -> None:
    _add(job[0].published + _STOPPING, 1)
    _increment(job[0].published, 1)


@compiled
def _run_items(state: PoolState, thread: int, end: int, scratch: Pointer) -> None:
    """Claim and run work items up to `end`.

    A late worker may read the fields of a newer kernel. It then finds no items to claim.
    """
    current, finished = state.published, 0
    first, grain = _read(current + _FIRST_ITEM), _read(current + _GRAIN)
    for offset in range(state.threads if first < end else 0):
        owner = (thread + offset) % state.threads
        low = first + (end - first) * owner // state.threads
        high = first + (end - first) * (owner + 1) // state.threads
        cursor = state.cursors + owner * _CURSOR_STRIDE
        seen = _read(cursor)
        while max(seen, low) < high:
            # Claims shrink as the work runs out, so that the threads finish at about the same time.
            start = max(seen, low)
            stop = min(high, start + -(-(high - start) // (2 * grain)) * grain)
            if _compare_exchange(cursor, seen, stop):
                # The kernel's fields cannot change until these items are done.
                call_kernel(current[_KERNEL], current[_JOB], start - first, stop - first, scratch)
                finished += stop - start
            seen = _read(cursor)
    if finished:
        _increment(state.done, finished)


@compiled
def _wait(signal: Pointer, target: int) -> None:
    """Spin, then sleep, until the count reaches `target`.

    Sleeping, unlike yielding, leaves the core idle, so the OS can move a descheduled worker onto it.
    """
    for _ in range(_SPINS):
        if _read(signal + _COUNT) >= target:
            return
        _pause()
    _lock(signal + _MUTEX)
    _add(signal + _SLEEPERS, 1)
    while _read(signal + _COUNT) < target:
        _sleep(signal + _CONDITION, signal + _MUTEX)
    _add(signal + _SLEEPERS, -1)
    _unlock(signal + _MUTEX)


@compiled
def _increment(signal: Pointer, amount: int) -> None:
    _add(signal + _COUNT, amount)
    if _read(signal + _SLEEPERS):
        # A waiter holds the mutex from its last check of the count until it sleeps, so no wakeup is lost.
        _lock(signal + _MUTEX)
        _unlock(signal + _MUTEX)
        _wake_all(signal + _CONDITION)


@primitive(types.int64, _WORDS)
def _read(builder: Builder, word: Value) -> Value:
    return builder.load_atomic(word, "seq_cst", 8)


@primitive(types.void, _WORDS, types.int64)
def _add(builder: Builder, word: Value, amount: Value) -> None:
    builder.atomic_rmw("add", word, amount, "seq_cst")


@primitive(types.boolean, _WORDS, types.int64, types.int64)
def _compare_exchange(builder: Builder, word: Value, expected: Value, replacement: Value) -> Value:
    return builder.extract_value(builder.cmpxchg(word, expected, replacement, "seq_cst", "seq_cst"), 1)


@primitive(types.void)
def _pause(builder: Builder) -> None:
    if host.IS_X86:
        emit.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    else:
        emit.call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@primitive(types.void, _WORDS)
def _lock(builder: Builder, mutex: Value) -> None:
    emit.call(builder, "pthread_mutex_lock", I32, mutex)


@primitive(types.void, _WORDS)
def _unlock(builder: Builder, mutex: Value) -> None:
    emit.call(builder, "pthread_mutex_unlock", I32, mutex)


@primitive(types.void, _WORDS, _WORDS)
def _sleep(builder: Builder, condition: Value, mutex: Value) -> None:
    emit.call(builder, "pthread_cond_wait", I32, condition, mutex)


@primitive(types.void, _WORDS)
def _wake_all(builder: Builder, condition: Value) -> None:
    emit.call(builder, "pthread_cond_broadcast", I32, condition)


@primitive(types.void, types.int64, None, types.int64, types.int64, FLOATS)
def call_kernel(
    builder: Builder, kernel: Value, job: Value, first: Value, last: Value, scratch: Value
) -> None:
    """Call the kernel at an address, on this thread. `job` is its arguments, or their address."""
    if job.type != I64:
        job = builder.ptrtoint(emit.variable(builder, job), I64)
    kind = ir.FunctionType(ir.VoidType(), [I64, I64, I64, scratch.type])
    builder.call(builder.inttoptr(kernel, kind.as_pointer()), [job, first, last, scratch])
