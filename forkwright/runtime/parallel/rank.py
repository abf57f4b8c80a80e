"""What all ranks have in common: loading a shard, joining process groups, and passing commands."""

from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any, cast

import torch
from msgspec import structs

from forkwright.kernels.host_tier import HostTier
from forkwright.kernels.interface import Kernels
from forkwright.kernels.layer_weights import LoraWeights
from forkwright.protocol.errors import InputError
from forkwright.protocol.step import CacheLayout, PagedRunner, Pools, StepPlan
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.resources import available_cores
from forkwright.runtime.models.torch_loading import load_with_torch
from forkwright.runtime.models.weights import Weights
from forkwright.runtime.parallel.decoder import ShardedDecoder
from forkwright.runtime.parallel.groups import GlooGroup, join_group
from forkwright.runtime.parallel.heartbeat import HeartbeatMonitor
from forkwright.runtime.parallel.kernels import ShardedKernels
from forkwright.runtime.parallel.messages import RankCommand, Setup, decode, encode
from forkwright.runtime.parallel.sequence import StripedRunner, merge_attention
from forkwright.runtime.parallel.weights import ShardedWeights


class Rank:
    def __init__(self, monitor: HeartbeatMonitor, setup: Setup) -> None:
        self._monitor = monitor
        self._setup = setup
        self._info = monitor.info
        self._shard = setup.layout.shard(setup.architecture, self._info.rank)
        self._architecture = self._shard.architecture
        self._device = self._choose_device()
        self._groups: list[GlooGroup] = []
        self._world: GlooGroup
        self._pages: GlooGroup | None = None
        self._decoder: ShardedDecoder

    def load(self, memory_share: float = 1.0) -> PagedRunner:
        checkpoint, options = self._setup.checkpoint(), self._setup.options
        threads = options.threads or max(available_cores() // self._info.local_size, 1)
        runner = load_with_torch(
            Checkpoint(checkpoint.name, checkpoint.description._replace(model=self._architecture)),
            replace(options, device=str(self._device), threads=threads),
            shard=self,
            memory_share=memory_share / self._info.local_size,
        )
        return StripedRunner(cast(HostTier, runner), self._pages) if self._pages else runner

    def own_plan(self, plan: StepPlan) -> StepPlan:
        """For a follower, which computes no logits, and may have only a placeholder for a vocabulary."""
        if self._architecture.vocabulary_size > 1:
            return structs.replace(plan, logit_rows=[])
        chunks = [structs.replace(chunk, tokens=[0] * len(chunk.tokens)) for chunk in plan.chunks]
        return structs.replace(plan, chunks=chunks, logit_rows=[])

    def decoder(self, weights: Weights, kernels: Kernels[Any, Any, Any]) -> ShardedDecoder:
        sharded_weights = ShardedWeights(weights, self._shard, self._monitor.check)
        has_sinks = self._setup.layout.sequence_group(self._info.rank)[0] == self._info.rank
        sharded_kernels = ShardedKernels(kernels, self._shard.split, has_sinks)
        self._decoder = ShardedDecoder(self._architecture, sharded_weights, sharded_kernels)
        # Back ends order and pad rows differently, so an all-reduce across two would sum the wrong rows.
        versions = self._monitor.gather("version", f"{type(kernels).__name__} {version('forkwright')}")
        if len(set(versions)) > 1:
            raise InputError(f"All ranks need the same kernels and the same release, not {versions}")
        self._join_groups(sharded_kernels)
        return self._decoder

    def agree(self, own: CacheLayout) -> CacheLayout:
        """All ranks use the same page numbers, so each pool is the smallest that any rank can afford."""
        layouts = self._monitor.gather("pages", own)
        pages = _smallest([layout.pages for layout in layouts])
        host_pages = _smallest([layout.host_pages for layout in layouts])
        return CacheLayout(pages, host_pages, own.page_bytes, max(layout.window for layout in layouts))

    def add_adapter(self, loras: dict[str, LoraWeights]) -> None:
        self._decoder.add_adapter(dict(self._shard.slice_adapter(loras)))

    def send(self, command: RankCommand) -> None:
        message = torch.frombuffer(bytearray(encode(command)), dtype=torch.uint8)
        self._world.send(torch.tensor([len(message)]))
        self._world.send(message)
        if not isinstance(command, StepPlan):
            self._world.flush()

    def receive(self) -> RankCommand:
        length = torch.tensor([0])
        self._world.broadcast(length)
        message = torch.empty(int(length), dtype=torch.uint8)
        self._world.broadcast(message)
        return decode(message.numpy().tobytes(), cast(type[RankCommand], RankCommand))

    def close(self) -> None:
        for group in self._groups:
            group.close()

    def _choose_device(self) -> torch.device:
        if self._setup.options.device == "cpu":
            return torch.device("cpu")
        if self._info.local_size > torch.cuda.device_count():
            raise InputError(
                f"{self._info.local_size} ranks need a GPU each, but there are {torch.cuda.device_count()}"
            )
        return torch.device("cuda", self._info.local_rank)

    def _join_groups(self, kernels: ShardedKernels) -> None:
        """Joining blocks until the whole group joins, so all ranks must join their groups in one order."""
        layout, rank = self._setup.layout, self._info.rank
        # Commands use Gloo even on GPUs: the CPU reads them, and an idle rank then sleeps on a socket.
        self._world = self._join("world", list(range(layout.size)), torch.device("cpu"))
        if layout.tensor > 1:
            ranks = list(layout.tensor_group(rank))
            kernels.all_reduce = self._join(f"tensor/{ranks[0]}", ranks, self._device).all_reduce
        if layout.sequence > 1:
            ranks = list(layout.sequence_group(rank))
            kernels.merge_attention = partial(
                merge_attention, self._join(f"sequence/{ranks[0]}", ranks, self._device)
            )
            self._pages = self._join(f"pages/{ranks[0]}", ranks, torch.device("cpu"))
        for number, ranks in enumerate(layout.broadcasts()):
            if rank in ranks and len(ranks) > 1:
                sends_output = rank == ranks[0] and number > 0
                broadcasts = self._decoder.after_layers if sends_output else self._decoder.before_layers
                broadcasts.append(self._join(f"pipeline/{number}", ranks, self._device).broadcast)

    def _join(self, name: str, ranks: list[int], device: torch.device) -> GlooGroup:
        self._groups.append(join_group(self._monitor, name, ranks, device))
        return self._groups[-1]


def _smallest(by_rank: list[Pools[int]]) -> Pools[int]:
    """A pipeline stage asks for no pages of a group of which it has no layer."""
    return Pools(*(min(filter(None, counts), default=0) for counts in zip(*by_rank, strict=True)))
