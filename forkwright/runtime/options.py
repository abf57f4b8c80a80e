"""A runtime's options, each declared once. `Runtime`, the commands' flags and the manual's table follow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from forkwright.protocol.errors import InputError

T = TypeVar("T")

DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Option(NamedTuple):
    type: Any
    default: Any
    help: str
    minimum: int | None = None
    """For an option that is a whole number."""
    choices: tuple[str, ...] = ()

    def check(self, name: str, value: object) -> None:
        if value is None and self.default is None:
            return
        if self.minimum is not None and (type(value) is not int or value < self.minimum):
            raise InputError(f"{name} must be a whole number of at least {self.minimum}, not {value!r}")
        if self.choices and value not in self.choices:
            raise InputError(f"{name} must be one of {self.choices} or None, not {value!r}")


def _option(help: str, *, default: T, minimum: int | None = None, choices: tuple[str, ...] = ()) -> T:
    return field(default=default, metadata={"help": help, "minimum": minimum, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    """The options that decide how a model is loaded and run. Every rank gets a copy."""

    device: str | None = _option("A torch device. By default, the best one present.", default=None)
    kv_cache_tokens: int | None = _option(
        "The size of the KV pool. By default, half the free memory on a CPU and 90% of it on a GPU.",
        default=None,
        minimum=32,
    )
    kv_cache_dtype: str | None = _option(
        "int8, or on a GPU fp8, halves the KV pool's memory.", default=None, choices=("int8", "fp8")
    )
    host_cache_tokens: int | None = _option(
        "The size of a second pool, in host memory, for pages evicted from the first.",
        default=None,
        minimum=0,
    )
    dtype: str | None = _option(
        "bfloat16, float16 or float32, for a GPU. By default it follows from the checkpoint.",
        default=None,
        choices=("bfloat16", "float16", "float32"),
    )
    step_tokens: int | None = _option(
        "The most tokens in one step: by default 256, or 2,048 on a GPU. "
        "Fewer make streams smoother beside long prompts.",
        default=None,
        minimum=1,
    )
    quantize: str | None = _option(
        "int8 or int4, to quantize the weights as they load.", default=None, choices=("int8", "int4")
    )
    activations: str | None = _option(
        "What a CPU rounds activations to, for quantized weights and an int8 KV cache: int8, the default, or "
        "int16, which is all but exact but takes up to twice as long.",
        default=None,
        choices=("int8", "int16"),
    )
    kernels: str | None = _option(
        "cpu, triton, or reference for plain torch. By default, the fastest that the device can run.",
        default=None,
        choices=("cpu", "triton", "reference"),
    )
    threads: int | None = _option(
        "Threads for the CPU kernels. By default, one for each core.", default=None, minimum=1
    )

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.name in OPTIONS:
                OPTIONS[each.name].check(each.name, getattr(self, each.name))


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(RunnerOptions):
    max_context: int | None = _option("A limit on context below the model's own.", default=None, minimum=2)
    prefix_cache: bool = _option(
        "Share KV pages between programs. A program's own forks always share them.", default=True
    )
    cache_dir: str | Path | None = _option(  # noqa: RUF009
        "A folder in which the KV pages of long prompts outlive their eviction and the process.", default=None
    )
    cache_dir_gb: float = _option(
        "How many gigabytes cache_dir may hold. The least recently used pages go first.", default=20.0
    )
    fast_forward: bool = _option("Skip sampling for tokens that a grammar forces.", default=True)
    draft: str | Path | None = _option(  # noqa: RUF009
        "The source of draft tokens for speculative decoding: ngram, a smaller model with the same "
        "vocabulary, a draft head, mtp for the model's own head, or none. It never changes an output.",
        default="ngram",
    )
    embedding_model: str | Path | None = _option(  # noqa: RUF009
        "A sentence-transformers model, for embeddings and to find the nearest examples, or none. "
        "The default is loaded only when it is first used.",
        default=DEFAULT_EMBEDDING_MODEL,
    )
    max_image_side: int | None = _option(
        "Reduce images to this many pixels on their longer side, which is faster and may be less accurate. "
        "By default the model's own processor decides.",
        default=None,
        minimum=1,
    )
    grammar_engine: str = _option("auto, llguidance, xgrammar or outlines.", default="auto")
    tensor_parallel: int = _option(
        "How many ranks share each layer. A rank is a process, with its own GPU if any.", default=1, minimum=1
    )
    pipeline_parallel: int = _option("How many stages the layers are split into.", default=1, minimum=1)
    sequence_parallel: int = _option(
        "How many ranks share each context's KV pages. Each has a pool of kv_cache_tokens.",
        default=1,
        minimum=1,
    )
    adapters: Mapping[str, str | Path] | None = _option(
        "LoRA adapters, from the names that requests use to their folders or hub names.", default=None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        adapters = self.adapters or {}
        if not isinstance(adapters, Mapping) or not all(
            name and isinstance(name, str) and source and isinstance(source, str | Path)
            for name, source in adapters.items()
        ):
            raise InputError(f"adapters must map names to folders or hub names, not {adapters!r:.200}")
        if self.sequence_parallel > 1 and self.host_cache_tokens:
            raise InputError("host_cache_tokens cannot be used with sequence_parallel")
        self._check_cache_dir()

    def _check_cache_dir(self) -> None:
        if type(self.cache_dir_gb) not in (int, float) or not 0 < self.cache_dir_gb < math.inf:
            raise InputError(f"cache_dir_gb must be a positive number, not {self.cache_dir_gb!r}")
        if self.cache_dir is None:
            return
        if not (self.cache_dir and isinstance(self.cache_dir, str | Path)):
            raise InputError(f"cache_dir must name a folder, not {self.cache_dir!r:.200}")
        if not self.prefix_cache or self.ranks > 1:
            raise InputError("cache_dir needs prefix_cache, and a model that is not split between ranks")

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.sequence_parallel

    def for_runner(self) -> RunnerOptions:
        return RunnerOptions(**{each.name: getattr(self, each.name) for each in fields(RunnerOptions)})


OPTIONS = {each.name: Option(each.type, each.default, **each.metadata) for each in fields(RuntimeOptions)}
