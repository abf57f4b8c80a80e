"""Keeps compiled kernels in the start cache, as object files.

Numba's own cache never shrinks, and reading it first loads all of Numba's typing rules, which takes longer
than linking every kernel of a model.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numba
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from forkwright.hub.disk_cache import DiskCache
from forkwright.kernels.cpu import host

_VERSION = 1


class _ObjectFile(NamedTuple):
    symbol: str
    code: bytes


def cached_address(key: object, compile_function: Callable[[], Any]) -> int:
    """The address of the `numba.cfunc` that `compile_function` returns. `key` identifies its source."""
    cache = DiskCache.from_environment()
    if numba.config.CACHE_DIR:
        cache = replace(cache, folder=Path(numba.config.CACHE_DIR))
    with global_compiler_lock:
        processor = cpu_target.target_context.codegen().magic_tuple(), sorted(host.FEATURES)
        name = cache.name("kernel", [_VERSION, numba.__version__, llvmlite.__version__, processor, key])
        file = cache.load(name, _ObjectFile)
        if file is None:
            _announce_once()
            file = _object_file(compile_function())
            cache.store(name, file)
        return _link(file)


def _object_file(function: Any) -> _ObjectFile:
    _name, _kind, (code, _bitcode) = function._library.serialize_using_object_code()
    return _ObjectFile(function.native_name, code)


def _link(file: _ObjectFile) -> int:
    rtsys.initialize(cpu_target.target_context)  # Compiled code may call Numba's runtime.
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(file.code))
    engine.finalize_object()
    address: int = engine.get_function_address(file.symbol)
    engine.detach()  # The code is never freed: threads may be running it even as the interpreter exits.
    return address


@functools.cache
def _announce_once() -> None:
    print("Compiling kernels for this processor.", file=sys.stderr, flush=True)
