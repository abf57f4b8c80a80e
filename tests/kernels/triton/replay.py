"""A fake of CUDA graphs that reproduces their two hazards.

A replay runs none of the captured Python, only its tensor operations, on the same tensors. And a capture may
not copy a value back to the host.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from triton.runtime.interpreter import InterpretedFunction

aten = torch.ops.aten
SIZED_BY_VALUES = {aten.bincount, aten.nonzero, aten.masked_select, aten._unique2, aten.repeat_interleave}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not torch.ops.aten.lift_fresh.default, "a copy from the host"
        result = function(*arguments, **options or {})
        assert not isinstance(result, int | float), "a wait for the device"
        assert function.overloadpacket not in SIZED_BY_VALUES, "a wait for the device"

        def again():
            tree_map(torch.Tensor.copy_, result, function(*arguments, **options or {}))

        if not function.is_view:
            self.operations.append(again)
        return result

    def replay(self):
        for operation in self.operations:
            operation()


def install(monkeypatch):
    run, stream = InterpretedFunction.run, SimpleNamespace(wait_stream=lambda other: None)

    @contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        def record(kernel, *arguments, **options):
            graph.operations.append(partial(run, kernel, *arguments, **options))

        with monkeypatch.context() as patch, graph:
            patch.setattr(InterpretedFunction, "run", record)
            patch.setattr(torch.Tensor, "tolist", lambda tensor: pytest.fail("a wait for the device"))
            yield

    stand_ins = {
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": object,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "synchronize": lambda: None,
        "set_sync_debug_mode": lambda mode: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
