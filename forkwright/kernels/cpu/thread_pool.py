"""Threads that share out a kernel's units without ever taking the GIL.

Units are numbered on from one kernel to the next. The leader, who is the caller, publishes a kernel by
raising the count of units on offer. Each thread claims its own share of them, with a cursor that stays in its
cache, and then what is left of the others'. The leader moves on when all are done. Nobody waits for a thread,
only for work that was claimed, so a helper that is asleep or has lost its core holds nothing up.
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
"""About a tenth of a millisecond: longer than the gaps within a step, and soon over when a core is wanted."""

# A signal is a counter that threads can sleep on. These are its words.
_COUNT, _SLEEPERS, _MUTEX, _CONDITION, _SIGNAL_WORDS = 0, 1, 16, 32, 48

# These words of the offer describe its kernel. They share the count's cache line, and so arrive with it.
_KERNEL, _JOB, _FIRST_UNIT, _GRAIN, _STOPPING = range(2, 7)

_CURSOR_STRIDE = 16
"""Processors fetch cache lines in pairs."""


class PoolState(NamedTuple):
    """What the threads share."""

    offered: Pointer
    done: Pointer
    cursors: Pointer
    """For each thread's share, the end of its last claim."""
    threads: int


class ThreadPool:
    def __init__(self, threads: int, scratch_floats: int) -> None:
        arena = Arena()
        offered, done = (arena.zeros(_SIGNAL_WORDS, np.int64) for _ in range(2))
        cursors = arena.zeros(threads * _CURSOR_STRIDE, np.int64)
        library = ctypes.CDLL(None)
        for signal in (offered, done):
            library.pthread_mutex_init(ctypes.c_void_p(signal[_MUTEX:].ctypes.data), None)
            library.pthread_cond_init(ctypes.c_void_p(signal[_CONDITION:].ctypes.data), None)
        self.board = PoolState(Pointer(offered), Pointer(done), Pointer(cursors), threads)
        self.scratch, *others = (Pointer(arena.zeros(scratch_floats)) for _ in range(threads))
        serve = BoundKernel(_serve, self.board)
        self._helpers = [
            threading.Thread(target=serve, args=(member, 0, scratch), name="forkwright-kernels", daemon=True)
            for member, scratch in enumerate(others, start=1)
        ]
        self._dismiss = weakref.finalize(self, BoundKernel(_dismiss, self.board), 0, 0, self.scratch)
        for helper in self._helpers:
            helper.start()

    def close(self) -> None:
        self._dismiss()
        for helper in self._helpers:
            helper.join()


@compiled
def share_out(board: PoolState, kernel: int, job: int, units: int, grain: int, scratch: Pointer) -> None:
    """Run all of a kernel's units, in claims that are multiples of `grain`."""
    if units <= grain or board.threads == 1:
        _call(kernel, job, 0, units, scratch)
        return
    offer = board.offered
    first = offer[_COUNT]
    offer[_KERNEL], offer[_JOB], offer[_FIRST_UNIT], offer[_GRAIN] = kernel, job, first, grain
    _raise(offer, units)
    _work(board, 0, first + units, scratch)
    _wait(board.done, first + units)


def _serve(job: Pointer, member: int, _last: int, scratch: Pointer) -> None:
    board, end = job[0], 0
    while True:
        _wait(board.offered, end + 1)
        end = _read(board.offered + _COUNT)
        if _read(board.offered + _STOPPING):
            return
        _work(board, member, end, scratch)


def _dismiss(job: Pointer, _first: int, _last: int, _scratch: Pointer) -> None:
    _add(job[0].offered + _STOPPING, 1)
    _raise(job[0].offered, 1)


@compiled
def _work(board: PoolState, member: int, end: int, scratch: Pointer) -> None:
    """A latecomer may read a later offer than the one that ends at `end`. It then finds no units to claim."""
    offer, finished = board.offered, 0
    first, grain = _read(offer + _FIRST_UNIT), _read(offer + _GRAIN)
    for turn in range(board.threads if first < end else 0):
        owner = (member + turn) % board.threads
        low = first + (end - first) * owner // board.threads
        high = first + (end - first) * (owner + 1) // board.threads
        cursor = board.cursors + owner * _CURSOR_STRIDE
        seen = _read(cursor)
        while max(seen, low) < high:
            # Claims shrink as the work runs out: large blocks at first, and an even finish.
            start = max(seen, low)
            stop = min(high, start + -(-(high - start) // (2 * grain)) * grain)
            if _exchange(cursor, seen, stop):
                # The offer cannot change now, until these units are done.
                _call(offer[_KERNEL], offer[_JOB], start - first, stop - first, scratch)
                finished += stop - start
            seen = _read(cursor)
    if finished:
        _raise(board.done, finished)


@compiled
def _wait(signal: Pointer, target: int) -> None:
    """Sleeping, unlike yielding, leaves the core idle, so the system moves a displaced teammate onto it."""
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
def _raise(signal: Pointer, amount: int) -> None:
    _add(signal + _COUNT, amount)
    if _read(signal + _SLEEPERS):
        # A sleeper holds the mutex from its last look at the count until it sleeps.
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
def _exchange(builder: Builder, word: Value, expected: Value, replacement: Value) -> Value:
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


@primitive(types.void, types.int64, types.int64, types.int64, types.int64, FLOATS)
def _call(builder: Builder, kernel: Value, job: Value, first: Value, last: Value, scratch: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64, I64, I64, scratch.type])
    builder.call(builder.inttoptr(kernel, kind.as_pointer()), [job, first, last, scratch])
