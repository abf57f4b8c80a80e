"""Compiles Python kernels to machine code with Numba."""

import ctypes
import functools
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import intrinsic

from forkwright.hub.disk_cache import source_digest
from forkwright.kernels.cpu.machine_code import cached_address
from forkwright.kernels.cpu.memory import Pointer, PointerType, Records

Function = TypeVar("Function", bound=Callable[..., Any])

Kernel = Callable[[Pointer, int, int, Pointer], None]
"""`kernel(job, first, last, scratch)` runs work items `first` to `last`. `job[0]` holds its arguments."""

FLOATS = PointerType(types.float32)

# Without fastmath, LLVM keeps every sum in the order written: results do not depend on how loops are split.
_OPTIONS = {"error_model": "numpy", "fastmath": False}
_C_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def compiled(function: Function) -> Function:
    """Compile a function that is called only from kernels."""
    inner = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(**inner, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Like `compiled`, but inlined before optimization. For a large function with one caller."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


def primitive(
    result: Any, *parameters: Any, typed: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *values)` into an intrinsic, which emits LLVM IR where a kernel calls it.

    A parameter declared as None takes any type. If `typed`, `emit` gets their types as the keyword `kinds`.
    """

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, *values, **({"kinds": signature.args} if typed else {}))
            return context.get_dummy_value() if result is types.void else value

        def resolve(_context: Any, *given: Any) -> Any:
            kinds = [kind if own is None else own for own, kind in zip(parameters, given, strict=True)]
            return result(*kinds), generate

        names = emit.__code__.co_varnames[: emit.__code__.co_argcount]
        vars(resolve)["__signature__"] = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        )
        resolve.__name__ = emit.__name__
        return cast(Callable[..., Any], intrinsic(resolve))

    return decorate


class BoundKernel:
    """A compiled kernel together with its arguments, for whose types it was compiled."""

    def __init__(self, kernel: Kernel, job: tuple[Any, ...]) -> None:
        records = Records(job)
        self.job = Pointer(records)
        self.address = _address(kernel, records.type)

    def __call__(self, first: int, last: int, scratch: Pointer) -> None:
        """Run on this thread, without the GIL."""
        _C_FUNCTION(self.address)(self.job.address, first, last, scratch.address)


@functools.cache
def _address(kernel: Kernel, job_type: Any) -> int:
    signature = types.void(PointerType(job_type), types.int64, types.int64, FLOATS)

    def compile_kernel() -> Any:
        with _interrupt_deferred():
            return numba.cfunc(signature, **_OPTIONS)(kernel)

    key = [source_digest("kernels", "protocol"), kernel.__module__, kernel.__name__, str(job_type)]
    return cached_address(key, compile_kernel)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Defer SIGINT to the end of the block. A `KeyboardInterrupt` in a callback from LLVM would be lost."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or (handler := signal.getsignal(signal.SIGINT)) is None:
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)
