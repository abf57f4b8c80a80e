"""How many replicas to run, and on which Ray cluster."""

from dataclasses import dataclass
from importlib.util import find_spec

from forkwright.protocol.errors import InputError
from forkwright.runtime.options import RuntimeOptions


@dataclass(frozen=True)
class ReplicaConfig:
    options: RuntimeOptions
    replicas: int
    prefill_replicas: int
    ray_address: str | None

    def __post_init__(self) -> None:
        if not find_spec("ray"):
            raise InputError("Replicas need Forkwright's `ray` extra")
        if ":" in (self.options.device or ""):
            raise InputError("Ray gives each replica its GPUs: choose them with CUDA_VISIBLE_DEVICES")
        if self.prefill_replicas and not self.options.prefix_cache:
            raise InputError("--prefill-replicas needs the prefix cache, which is where their pages go")
        if self.prefill_replicas and self.options.ranks > 1:
            raise InputError("--prefill-replicas cannot be used with tensor or pipeline parallelism")

    @property
    def size(self) -> int:
        return self.replicas + self.prefill_replicas
