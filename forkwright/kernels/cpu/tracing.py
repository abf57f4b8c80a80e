"""A forward pass as plain data: its operations, with their packed weights.

Replaying it needs neither the decoder nor torch, and it does not depend on the sizes of steps or pools.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

from forkwright.kernels.cpu.backend import CpuKernels
from forkwright.kernels.cpu.loader import CpuLoader
from forkwright.kernels.cpu.recorder import Buffer
from forkwright.kernels.interface import Kernels


@dataclass(frozen=True)
class Result:
    """Stands for the rows that an operation returns."""

    index: int


class Operation(NamedTuple):
    method: str
    """Of `CpuKernels`."""
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def inputs(self) -> list[Result]:
        return [each for each in (*self.arguments, *self.keywords.values()) if isinstance(each, Result)]


class Tracer(CpuLoader):
    """Packs weights as `CpuKernels` does, but only lists the operations on them."""

    def __init__(self, quantize: str | None) -> None:
        super().__init__(quantize)
        self.operations: list[Operation] = []

    def __getattr__(self, method: str) -> Callable[..., Result]:
        if method not in vars(CpuKernels):
            raise AttributeError(method)
        return partial(self._list, method)

    def as_kernels(self) -> Kernels[Result, Any, Any]:
        return cast(Kernels[Result, Any, Any], self)

    def _list(self, method: str, *arguments: Any, **keywords: Any) -> Result:
        self.operations.append(Operation(method, arguments, keywords))
        return Result(len(self.operations) - 1)


def replay(operations: list[Operation], kernels: CpuKernels) -> Buffer:
    """Return the last result. Each other one is dropped after its last use, so that its buffer is reused."""
    last_uses = {each: index for index, operation in enumerate(operations) for each in operation.inputs()}
    live: dict[Result, Buffer] = {}

    def resolve(argument: Any) -> Any:
        return live[argument] if isinstance(argument, Result) else argument

    for index, (method, arguments, keywords) in enumerate(operations):
        live[Result(index)] = getattr(kernels, method)(
            *map(resolve, arguments), **{name: resolve(value) for name, value in keywords.items()}
        )
        live = {result: rows for result, rows in live.items() if last_uses.get(result, index + 1) > index}
    return live[Result(len(operations) - 1)]
