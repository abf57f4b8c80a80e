"""What every rank does alike: load its share, join its groups, and take part in each step."""

from dataclasses import replace
from importlib.metadata import version
from typing import Any, cast

import torch

from forkwright.kernels.interface import Kernels, LoraWeights
from forkwright.protocol.errors import InputError
from forkwright.protocol.step import Runner
from forkwright.runtime.models import load_runner
from forkwright.runtime.models.resources import available_cores
from forkwright.runtime.models.weights import Weights
from forkwright.runtime.parallel.decoder import ShardedDecoder
from forkwright.runtime.parallel.groups import GlooGroup, join_group
from forkwright.runtime.parallel.heartbeat import HeartbeatMonitor
from forkwright.runtime.parallel.kernels import ShardedKernels
from forkwright.runtime.parallel.messages import RankCommand, Setup, decode, encode
from forkwright.runtime.parallel.slicer import ShardSlicer
from forkwright.runtime.parallel.weights import ShardedWeights


class Rank:
    def __init__(self, roster: HeartbeatMonitor, setup: Setup) -> None:
        self._roster = roster
        self._setup = setup
        self._seat = roster.seat
        self._share = setup.layout.share(setup.architecture, self._seat.rank)
        self._architecture = self._share.of(setup.architecture)
        self._cuts = ShardSlicer(setup.architecture, self._share)
        self._device = self._own_device()
        self._groups: list[GlooGroup] = []
        self._everyone: GlooGroup
        self._decoder: ShardedDecoder

    def load(self, memory_share: float = 1.0) -> Runner:
        checkpoint, options = self._setup.checkpoint(), self._setup.options
        threads = options.threads or max(available_cores() // self._seat.local_size, 1)
        return load_runner(
            replace(checkpoint, architecture=self._architecture),
            replace(options, device=str(self._device), threads=threads),
            part=self,
            memory_share=memory_share,
        )

    def decoder(self, weights: Weights, kernels: Kernels[Any, Any, Any]) -> ShardedDecoder:
        own_weights = ShardedWeights(weights, self._cuts, self._roster.check)
        own_kernels = ShardedKernels(kernels, self._share)
        self._decoder = ShardedDecoder(self._architecture, own_weights, own_kernels)
        # Back ends order and pad their rows differently, so a mixture would add up the wrong ones.
        editions = self._roster.gather("edition", f"{type(kernels).__name__} {version('forkwright')}")
        if len(set(editions)) > 1:
            raise InputError(f"All ranks need the same kernels and the same release, not {editions}")
        self._connect(own_kernels)
        return self._decoder

    def page_count(self, affordable: int) -> int:
        """Page numbers are common to all, so the pool is as large as the poorest rank's."""
        if self._device.type == "cpu" and self._setup.options.kv_cache_tokens is None:
            affordable = max(affordable // self._seat.local_size, 1)
        return min(self._roster.gather("pages", affordable))

    def add_adapter(self, updates: dict[str, LoraWeights]) -> None:
        self._decoder.add_adapter(dict(self._cuts.updates(updates)))

    def send(self, order: RankCommand) -> None:
        message = torch.frombuffer(bytearray(encode(order)), dtype=torch.uint8)
        self._everyone.broadcast(torch.tensor([len(message)]))
        self._everyone.broadcast(message)

    def receive(self) -> RankCommand:
        length = torch.tensor([0])
        self._everyone.broadcast(length)
        message = torch.empty(int(length), dtype=torch.uint8)
        self._everyone.broadcast(message)
        return decode(message.numpy().tobytes(), cast(type[RankCommand], RankCommand))

    def close(self) -> None:
        for group in self._groups:
            group.close()

    def _own_device(self) -> torch.device:
        if self._setup.options.device == "cpu":
            return torch.device("cpu")
        if self._seat.local_size > torch.cuda.device_count():
            raise InputError(
                f"{self._seat.local_size} ranks need a GPU each, but there are {torch.cuda.device_count()}"
            )
        return torch.device("cuda", self._seat.local_rank)

    def _connect(self, kernels: ShardedKernels) -> None:
        """Joining waits for every member, so all ranks go through the groups in one order."""
        layout, rank = self._setup.layout, self._seat.rank
        team = rank // layout.tensor
        # Plans are read by the host, and an idle rank then sleeps on a socket, not on its GPU.
        self._everyone = self._join("everyone", list(range(layout.size)), torch.device("cpu"))
        if layout.tensor > 1:
            kernels.all_reduce = self._join(f"team/{team}", list(layout.team(team)), self._device).add_up
        for number in range(layout.pipeline):
            relay = layout.relay(number)
            if rank in relay:
                is_after_layers = rank == relay[0] != 0
                moment = self._decoder.after_layers if is_after_layers else self._decoder.before_layers
                moment.append(self._join(f"relay/{number}", relay, self._device).broadcast)

    def _join(self, name: str, members: list[int], device: torch.device) -> GlooGroup:
        self._groups.append(join_group(self._roster, name, members, device))
        return self._groups[-1]
