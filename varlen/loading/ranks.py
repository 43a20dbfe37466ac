"""Which rank this process is."""

from __future__ import annotations

import torch.distributed as dist

from varlen.errors import VarlenError
from varlen.sampling.progress import whole_number


class Ranks:
    """The rank and world size that were given, or else those of `torch.distributed`.

    The defaults are looked up at each use: trainers often start the process group after the
    loader is built, and a loader that had settled on one rank would give every rank everything.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank = None if rank is None else whole_number("rank", rank)
        self._world_size = None if world_size is None else whole_number("world_size", world_size, 1)
        self.sharded = world_size != 1
        self.current()

    def current(self) -> tuple[int, int]:
        """The rank and the world size."""
        grouped = dist.is_available() and dist.is_initialized()
        rank, world_size = self._rank, self._world_size or (dist.get_world_size() if grouped else 1)
        if rank is None:
            if world_size > 1 and not grouped:
                raise VarlenError(
                    f"world_size is {world_size}, but there is no rank and torch.distributed is not "
                    "initialised. Pass rank too"
                )
            rank = dist.get_rank() if world_size > 1 else 0
        if rank >= world_size:
            raise VarlenError(f"rank is {rank} and world_size is {world_size}; ranks go from 0 to world_size - 1")
        return rank, world_size

    def agree(self, name: str, value: str) -> bool:
        """Whether the first rank to get here had the same `value`. Nobody waits, so it cannot hang."""
        if self.current()[1] == 1 or not (dist.is_available() and dist.is_initialized()):
            return True
        store = dist.distributed_c10d._get_default_store()
        return store.compare_set(f"varlen/{name}", "", value).decode() == value
