"""A model of random weights for `gpu_check`, made on the device so that nothing is downloaded or written."""

import gc
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from forkwright.kernels.host_tier import HostTier
from forkwright.kernels.interface import CacheShape, KvGroups
from forkwright.kernels.projection import Projection
from forkwright.kernels.reference.backend import ReferenceKernels
from forkwright.kernels.triton.backend import TritonKernels, TritonOptions
from forkwright.protocol.step import DEVICE_OVERLAP, CacheLayout, Overlap, PagedRunner, Pools
from forkwright.runtime.models.architecture import Architecture, read_architecture
from forkwright.runtime.models.decoder import Decoder
from forkwright.runtime.models.weights import Weights

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}

# Qwen3-30B-A3B with a quarter of its layers, so that it is no larger.
QWEN_3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}


@dataclass(frozen=True)
class Setup:
    """The benchmark's sizes. The defaults take 16 GB for weights, and about 25 GB more."""

    config: dict[str, Any]
    device: torch.device
    dtype: torch.dtype = torch.bfloat16
    step_tokens: int = 2048
    context: int = 2048
    """The context length for the attention timings."""
    prompt: int = 200
    new_tokens: int = 128
    batch: int = 32
    batches: tuple[int, ...] = (1, 32, 256)
    repeats: int = 20
    stream_bytes: int = 2**30
    """For measuring bandwidth: far more than any cache holds."""

    @cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.config)

    def triton(self, cache: CacheShape, graphs: bool = False) -> TritonKernels:
        options = TritonOptions(self.device, self.dtype, self.step_tokens, graphs=graphs)
        return TritonKernels(KvGroups(cache), self.architecture.attention[0].heads, options)

    def random(self, *shape: int, seed: int = 0) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=self.device, dtype=self.dtype)


class RandomWeights(Weights):
    """Each tensor is seeded by its name, so back ends can load the same weights one after another."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.streamed_bytes = 0
        """The bytes of weights that each step reads: all but the embeddings."""

    def __contains__(self, name: str) -> bool:
        return True

    def skip(self, prefix: str) -> None:
        pass

    def take(self, name: str, *shape: int) -> Tensor:
        noise = self._setup.random(*shape, seed=zlib.crc32(name.encode()))
        self.streamed_bytes += 0 if "embed_tokens" in name else noise.nbytes
        return noise.mul_(0.1).add_(1) if "norm" in name else noise.mul_(shape[-1] ** -0.5)

    def stack(self, name: str, count: int, outputs: int, inputs: int) -> Iterator[Tensor]:
        return iter(self.take(name, count, outputs, inputs))

    def projection(self, name: str, outputs: int, inputs: int, bias: bool) -> Projection:
        weight = self.take(f"{name}.weight", outputs, inputs)
        return Projection(weight, self.take(f"{name}.bias", outputs) if bias else None)


@contextmanager
def loaded(setup: Setup, weights: RandomWeights, kind: str, pages: int) -> Iterator[PagedRunner]:
    """`kind` is "reference", "eager" or "graphs"."""
    with closing(load(setup, weights, kind, pages)) as runner:
        yield runner
    gc.collect()
    torch.cuda.empty_cache()


def load(setup: Setup, weights: RandomWeights, kind: str, pages: int) -> PagedRunner:
    cache = setup.architecture.kv_groups.full
    kernels: Any = (
        ReferenceKernels(KvGroups(cache), setup.device, setup.dtype)
        if kind == "reference"
        else setup.triton(cache, graphs=kind == "graphs")
    )
    decoder = Decoder(setup.architecture, weights, kernels)
    layout = CacheLayout(Pools(pages, 0, 0))
    runner = kernels.runner(decoder.hidden_states, decoder.head, layout.pages)
    return HostTier(
        runner, kernels.page_memory(), layout, Overlap() if kind == "reference" else DEVICE_OVERLAP
    )
