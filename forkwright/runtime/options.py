"""How a runtime is set up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from forkwright.protocol.errors import InputError


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """`None` leaves the choice to the runtime, which looks at the model and the machine."""

    device: str | None = None
    kv_cache_tokens: int | None = None
    kv_cache_dtype: str | None = None
    host_cache_tokens: int | None = None
    dtype: str | None = None
    max_context: int | None = None
    step_tokens: int | None = None
    prefix_cache: bool = True
    fast_forward: bool = True
    draft: str = "ngram"
    grammar_engine: str = "auto"
    quantize: str | None = None
    kernels: str | None = None
    threads: int | None = None
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    adapters: Mapping[str, str | Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, least in (
            ("kv_cache_tokens", 32),
            ("host_cache_tokens", 0),
            ("max_context", 2),
            ("step_tokens", 1),
        ):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < least):
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
        for name in ("tensor_parallel", "pipeline_parallel"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
        if not isinstance(self.adapters, Mapping) or not all(
            name and isinstance(name, str) and source and isinstance(source, str | Path)
            for name, source in self.adapters.items()
        ):
            raise InputError(f"adapters must map names to folders or hub names, not {self.adapters!r:.200}")
        if self.adapters and self.tensor_parallel * self.pipeline_parallel > 1:
            raise InputError("adapters cannot be used with tensor_parallel or pipeline_parallel")

    def divert_followers(self) -> None:
        """Under torchrun, the ranks after the first start work here, and never return."""
        if (ranks := self.tensor_parallel * self.pipeline_parallel) > 1:
            from forkwright.runtime.parallel.launch import divert_followers

            divert_followers(ranks)
