"""Starts the runner that an engine steps: a model in this process, or the leader of several ranks."""

from collections.abc import Callable

from forkwright.protocol.errors import Error
from forkwright.protocol.step import PagedRunner
from forkwright.runtime.models import Checkpoint, load_runner
from forkwright.runtime.models.adapters import AdapterRegistry
from forkwright.runtime.options import RuntimeOptions

RunnerFactory = Callable[[Checkpoint, RuntimeOptions, AdapterRegistry, Callable[[Error], None]], PagedRunner]
"""The last argument is called, with the reason, if the runner can take no more steps."""


def start_runner(
    checkpoint: Checkpoint,
    options: RuntimeOptions,
    adapters: AdapterRegistry,
    on_failure: Callable[[Error], None],
    *,
    memory_share: float = 1.0,
) -> PagedRunner:
    if options.ranks == 1:
        return load_runner(checkpoint, options, adapt=adapters.attach, memory_share=memory_share)
    from forkwright.runtime.parallel.layout import ParallelLayout
    from forkwright.runtime.parallel.leader import Leader

    layout = ParallelLayout(options.tensor_parallel, options.pipeline_parallel, options.sequence_parallel)
    leader = Leader(checkpoint, options.for_runner(), layout, adapters.attach, memory_share)
    leader.ending.add_done_callback(lambda ending: on_failure(ending.result()))
    return leader
