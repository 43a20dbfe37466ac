"""Which rank this process is, and its connection to the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch.distributed as dist

from varlen.errors import VarlenError
from varlen.loading.channel import Channel, RankError
from varlen.loading.position import whole_number


class Rank(NamedTuple):
    rank: int
    world_size: int


class Reader(NamedTuple):
    """One of the processes that read a stream. Unless it is `sharded`, each reads all of it."""

    rank: int
    world_size: int
    worker: int
    workers: int
    sharded: bool

    @property
    def part(self) -> int:
        """Which of the stream's `parts` it reads."""
        return self.worker * self.world_size + self.rank if self.sharded else 0

    @property
    def parts(self) -> int:
        return self.workers * self.world_size if self.sharded else 1

    @property
    def plans_as(self) -> Rank:
        """A part of a stream is planned as if its reader were the only rank."""
        return Rank(0, 1) if self.sharded else Rank(self.rank, self.world_size)


# The ranks' loaders are paired in the order of their first passes. One that only this rank has used must not
# count, so the next loader takes over its channel.
_UNANSWERED: dict[tuple[str, Rank], Channel] = {}


class Ranks:
    """The rank and world size that were given, or else those of `torch.distributed`.

    The defaults are looked up at each use: trainers often start the process group after the
    loader is built, and a loader that had settled on one rank would give every rank everything.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank = None if rank is None else whole_number("rank", rank)
        self._world_size = None if world_size is None else whole_number("world_size", world_size, 1)
        self._channels: dict[tuple[str, Rank], Channel] = {}
        self.current()

    def current(self) -> Rank:
        grouped = has_group()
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
        return Rank(rank, world_size)

    def set_defaults(self, rank: int, world_size: int) -> None:
        """Use these instead of the process group's, unless the user has named a rank or a world size."""
        if self._rank is None and self._world_size is None:
            self._rank, self._world_size = rank, world_size

    @property
    def connected(self) -> bool:
        """Whether there are other ranks, and a process group through which to reach them."""
        world_size = self.current().world_size
        return world_size > 1 and has_group(world_size) and dist.get_backend() != "fake"

    @contextmanager
    def during_pass(self, topic: str) -> Iterator[Channel | None]:
        """This loader's channel, or None unless `connected`. If the pass fails here, the other ranks are told."""
        if not self.connected:
            yield None
            return
        key = topic, self.current()
        spare = _UNANSWERED.pop(key, None)
        if key not in self._channels:
            self._channels[key] = spare or Channel(topic, *self.current())
            self._channels[key].expect_everyone()
        channel, whole = self._channels[key], False
        try:
            with suppress(dist.DistError):
                channel.retry()
            yield channel
            whole = True
        except Exception as error:
            if not isinstance(error, RankError):
                channel.fail(f"rank {channel.rank} cannot go on with the loader: {type(error).__name__}: {error}")
            raise
        finally:
            with suppress(dist.DistError):
                if self.connected and channel.withdraw_if_alone():
                    _UNANSWERED[key] = channel
                    if not whole:
                        channel.expect_everyone()

    def share(self, topic: str, count: int, compute: Callable[[int], bytes]) -> list[bytes]:
        """`compute(part)` for each of `count` parts, divided among the ranks that are there: see `Channel.share`.

        `topic` must identify the work, since ranks with the same one trust each other's results.
        """
        if not self.connected:
            return [compute(part) for part in range(count)]
        return Channel(topic, *self.current()).share(count, compute)


def has_group(world_size: int = 1) -> bool:
    """Whether there is a process group of at least this size."""
    return dist.is_available() and dist.is_initialized() and world_size <= dist.get_world_size()
