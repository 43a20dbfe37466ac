"""How the ranks of a sharded stream agree on the batch with which an epoch ends.

Each rank asks whether there is a batch after the one that it is about to hand over, and tells what
it knows before it waits. So a rank waits only for what the others say before the same training step,
and the model's own collective calls cannot deadlock with this. What a rank tells stays true, so a
pass that was given up leaves nothing to take back. The cost does not depend on the number of ranks.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from varlen.loading.channel import PATIENCE, Channel, RankError

_LACKING = 2**32  # a counter has the ranks that arrived below this, and those without a batch above it


class Totals(NamedTuple):
    """Samples that were repeated or left out to end the epoch together."""

    repeated: int
    dropped: int


class EpochEnd(ABC):
    """One epoch's agreement. `name` is the same on all ranks, and is not used for another epoch."""

    def __init__(self, channel: Channel, name: str) -> None:
        self._channel, self.name = channel, name

    @abstractmethod
    def tell(self, number: int, own: int) -> None:
        """Say what the others need to know of the batch of this number, from 0, without waiting.

        This rank has at least `own` batches, and no more than that if `own` is `number` or less.
        """

    @abstractmethod
    def has_batch(self, number: int) -> bool:
        """Whether the epoch has the batch that `tell` was last called for."""

    def totals(self, own: Totals) -> Totals:
        """The sums over all ranks, which each asks for before its last batch."""
        channel, keys = self._channel, [f"{self.name}/{name}" for name in own._fields]
        with suppress(dist.DistError):  # the rank that holds the store has finished its work
            for key, count in (*zip(keys, own), (f"{self.name}/counted", 1)):
                channel.store.add(key, count)
            channel.wait(lambda: channel.everyone_at(f"{self.name}/counted"), PATIENCE)
            return Totals(*map(channel.count, keys))
        return own

    def _wait(self, ready: Callable[[], bool], number: int) -> None:
        seconds = self._channel.store.timeout.total_seconds()  # type: ignore[attr-defined]
        if not self._channel.wait(ready, seconds):
            raise self._channel.fail(
                f"rank {self._channel.rank} waited {seconds:g} s, the process group's time-out, for the other ranks "
                f"to reach batch {number} of the sharded stream. Every rank must iterate the loader, and leave "
                "the loop at the same batch"
            )


class LongestPart(EpochEnd):
    """The epoch ends when the last rank runs out. Only a rank that has run out ever waits."""

    def __init__(self, channel: Channel, name: str) -> None:
        super().__init__(channel, name)
        self._longest = 0  # some rank has at least so many batches
        self._ran_out = False

    def tell(self, number: int, own: int) -> None:
        if self._ran_out or number < min(own, self._longest):
            return
        # A look at the first batch promises little, in case the next pass gives fewer.
        self._raise_longest(min(own, 2 * number + 2))
        if own <= number:
            self._ran_out = True
            self._channel.store.add(f"{self.name}/ran out", 1)

    def has_batch(self, number: int) -> bool:
        def known() -> bool:
            everyone = self._channel.everyone_at(f"{self.name}/ran out")
            self._raise_longest(0)
            return everyone or number < self._longest

        if number >= self._longest:
            self._wait(known, number)
        return number < self._longest

    def _raise_longest(self, batches: int) -> None:
        store, key = self._channel.store, f"{self.name}/longest"
        found = store.compare_set(key, "", str(batches))
        while int(found) < batches:
            found = store.compare_set(key, found.decode(), str(batches))
        self._longest = int(found)


class ShortestPart(EpochEnd):
    """The epoch ends when the first rank runs out, which with `strict` is an error unless all do."""

    def __init__(self, channel: Channel, name: str, strict: bool) -> None:
        super().__init__(channel, name)
        self._strict = strict
        self._shortest = 0  # every rank has at least so many batches
        self._told = -1

    def tell(self, number: int, own: int) -> None:
        if number >= self._shortest and number != self._told:
            self._told, store = number, self._channel.store
            if store.add(f"{self.name}/batch{number}", 1 + _LACKING * (own <= number)) == self._channel.world_size:
                store.delete_key(f"{self.name}/batch{number - 1}")  # all are past it

    def has_batch(self, number: int) -> bool:
        if number < self._shortest:
            return True
        channel, key = self._channel, f"{self.name}/batch{number}"
        self._wait(lambda: channel.count(key) % _LACKING >= channel.world_size, number)
        lacking = channel.count(key) // _LACKING
        if self._strict and 0 < lacking < channel.world_size:
            raise RankError(
                f"batching.uneven is raise, and {lacking} of {channel.world_size} ranks have run out of the sharded "
                f"stream after {number} batches. Set uneven to repeat or drop"
            )
        if not lacking:
            self._shortest = number + 1
        return not lacking
