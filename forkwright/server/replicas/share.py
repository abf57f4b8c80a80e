"""Left to its defaults, each of a machine's replicas would take all of its cores and half of its memory."""

from dataclasses import replace

import torch

from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.resources import available_cores, available_memory
from forkwright.runtime.options import RuntimeOptions

_POOL_SHARE = 0.5
_MOST_TOKENS = 2**21
_BYTES_A_NUMBER = 2


def within_share(model: str, options: RuntimeOptions, share: float) -> RuntimeOptions:
    """Fill in the choices that the user has left open, for a replica with this share of its machine."""
    ranks = options.tensor_parallel * options.pipeline_parallel
    threads = options.threads or max(int(available_cores() * share / ranks), 1)
    torch.set_num_threads(threads)
    is_on_cpu = options.device == "cpu" or options.kernels == "cpu" or not torch.cuda.is_available()
    tokens = options.kv_cache_tokens or (_pool_tokens(model, share) if is_on_cpu and share < 1 else None)
    return replace(options, threads=threads, kv_cache_tokens=tokens)


def _pool_tokens(model: str, share: float) -> int:
    cache = Checkpoint.open(model).architecture.cache
    token_bytes = 2 * cache.layers * cache.kv_heads * cache.head_size * _BYTES_A_NUMBER
    return min(int(available_memory() * _POOL_SHARE * share / token_bytes), _MOST_TOKENS)
