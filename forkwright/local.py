"""`Runtime`: programs joined to an engine in the same process."""

import atexit
from collections.abc import Mapping
from pathlib import Path

from forkwright.programs.client import Client
from forkwright.runtime.backend import LocalBackend
from forkwright.runtime.context import EngineContext
from forkwright.runtime.options import RuntimeOptions


class Runtime(Client):
    """Loads a model, from the hub, a folder or a GGUF file, and runs programs on it.

    Args:
        adapters: LoRA adapters, from their names to their folders or hub names, for `run(adapter=name)`.
        device: A torch device. By default, the best one present.
        kv_cache_tokens: The size of the KV pool. By default it follows from the memory available.
        kv_cache_dtype: "int8", or on a GPU "fp8", halves the pool's memory.
        host_cache_tokens: The size of a second pool, in host memory, for pages evicted from the first.
        dtype: "bfloat16", "float16" or "float32", for a GPU. By default it follows from the checkpoint.
        max_context: A limit on context below the model's own.
        step_tokens: The most tokens in one step. Fewer make streams smoother beside long prompts.
            By default 256, or 2,048 on a GPU.
        prefix_cache: Whether programs share pages with each other. A program's forks always do.
        fast_forward: Whether text that a grammar dictates skips sampling.
        draft: Where guesses of the next tokens come from: "ngram" for the program's own text, the name of a
            smaller model with the same vocabulary, or None. Guessing never changes an output.
        grammar_engine: "auto", "llguidance", "xgrammar" or "outlines".
        quantize: "int8" or "int4", to quantize the weights as they load.
        kernels: "cpu", "triton", or "reference" for the plain torch kernels, which are slow and simple.
        threads: How many threads the CPU kernels use. By default, one for each core.
        tensor_parallel: How many processes, each with its own GPU if any, divide every layer.
        pipeline_parallel: How many stages the layers are dealt into, each of `tensor_parallel` processes.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        adapters: Mapping[str, str | Path] | None = None,
        device: str | None = None,
        kv_cache_tokens: int | None = None,
        kv_cache_dtype: str | None = None,
        host_cache_tokens: int | None = None,
        dtype: str | None = None,
        max_context: int | None = None,
        step_tokens: int | None = None,
        prefix_cache: bool = True,
        fast_forward: bool = True,
        draft: str | Path | None = "ngram",
        grammar_engine: str = "auto",
        quantize: str | None = None,
        kernels: str | None = None,
        threads: int | None = None,
        tensor_parallel: int = 1,
        pipeline_parallel: int = 1,
    ) -> None:
        options = RuntimeOptions(
            adapters=adapters or {},
            device=device,
            kv_cache_tokens=kv_cache_tokens,
            kv_cache_dtype=kv_cache_dtype,
            host_cache_tokens=host_cache_tokens,
            dtype=dtype,
            max_context=max_context,
            step_tokens=step_tokens,
            prefix_cache=prefix_cache,
            fast_forward=fast_forward,
            draft=str(draft or "none"),
            grammar_engine=grammar_engine,
            quantize=quantize,
            kernels=kernels,
            threads=threads,
            tensor_parallel=tensor_parallel,
            pipeline_parallel=pipeline_parallel,
        )
        options.divert_followers()
        backend = LocalBackend(EngineContext(model, options))
        backend.context.adapters.opens_folders = True
        super().__init__(backend)
        # The engine's thread must not be in the middle of a step when the interpreter goes.
        atexit.register(backend.close)

    def close(self) -> None:
        atexit.unregister(self._backend.close)
        super().close()
