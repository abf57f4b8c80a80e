"""Loads a checkpoint into the back end that the options choose."""

from collections.abc import Callable

from forkwright.protocol.step import PagedRunner
from forkwright.runtime.models.adaptable import Adaptable
from forkwright.runtime.models.checkpoint import Checkpoint
from forkwright.runtime.models.devices import choose_back_end
from forkwright.runtime.models.packed import load_packed
from forkwright.runtime.options import RunnerOptions


def load_runner(
    checkpoint: Checkpoint,
    options: RunnerOptions,
    adapt: Callable[[Adaptable], None] = lambda matrices: None,
    memory_share: float = 1.0,
) -> PagedRunner:
    """Load the weights, call `adapt` to load any adapters, and size the KV pool from the memory left.

    `memory_share` scales a CPU's default pool, for a process that shares its machine with other replicas.
    """
    if checkpoint.summary.is_tuned and choose_back_end(options) == "cpu":
        return load_packed(checkpoint, options, adapt, memory_share)
    from forkwright.runtime.models.torch_loading import load_with_torch

    return load_with_torch(checkpoint, options, adapt, memory_share)
