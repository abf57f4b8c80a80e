"""A process's rank, the world size, and the address of the store where the ranks rendezvous."""

import os
from dataclasses import dataclass

from forkwright.protocol.errors import InputError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    local_size: int
    """How many ranks share this host."""
    store_host: str
    store_port: int
    is_launched: bool = False
    """Whether a launcher such as torchrun started the ranks, rather than rank 0."""

    @classmethod
    def local(cls, rank: int, size: int, port: int) -> "RankInfo":
        return cls(rank, size, rank, size, LOOPBACK, port)

    @classmethod
    def launched(cls, size: int) -> "RankInfo | None":
        """Read torchrun's environment variables. None unless it started several processes."""
        variables = os.environ
        if "RANK" not in variables or variables.get("WORLD_SIZE", "1") == "1":
            return None
        try:
            numbers = [
                int(variables[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
            ]
            rank, started, local_rank, local_size = numbers
            store = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
        except (KeyError, ValueError) as error:
            raise InputError(f"RANK is set, but not all of torchrun's variables are: {error!r}") from None
        if started != size:
            raise InputError(
                f"torchrun started {started} ranks, but the product of the options for parallelism is {size}"
            )
        return cls(rank, size, local_rank, local_size, *store, is_launched=True)
