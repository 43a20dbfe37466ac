"""Dealing an epoch's batches to ranks: the same number of steps for each, of like cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from varlen.errors import VarlenError
from varlen.sampling.batches import Batches


@dataclass(frozen=True)
class Assignment:
    """Step `s` of rank `r` is batch `s * world_size + r`.

    Attributes:
        fillers: how many batches at the end only make up the last round: repeats, or empty ones.
    """

    batches: Batches
    world_size: int
    fillers: int

    @property
    def steps(self) -> int:
        return len(self.batches) // self.world_size

    def after(self, steps: int) -> Batches:
        """The batches that no rank has had after so many steps, fillers aside."""
        return self.batches.take(slice(steps * self.world_size, len(self.batches) - self.fillers))


@dataclass(frozen=True)
class RankAssigner:
    """The recipe's rules for dealing. With `train` false, order is kept and no sample is repeated or lost."""

    drop_last: bool
    uneven: str
    train: bool

    def steps(self, batches: int, samples: int, world_size: int) -> int:
        """The steps that each rank takes, for so many batches of so many samples."""
        down, up = batches // world_size, -(-batches // world_size)
        if self.drop_last:
            return down
        if up * world_size <= samples:
            return up
        if self.uneven == "raise":
            raise VarlenError(
                f"batching.uneven is raise, and {samples} samples in {batches} batches cannot give "
                f"{world_size} ranks the same number of steps. Use fewer ranks or larger batches, "
                "or set uneven to repeat or drop"
            )
        return down if self.uneven == "drop" and self.train else up

    def assign(self, batches: Batches, steps: int, world_size: int, widths: np.ndarray) -> Assignment:
        """Bring `batches`, which are in the order wanted, to `steps` rounds of like cost."""
        count = steps * world_size
        if len(batches) > count:
            # Under `uneven: drop` the smallest go, so that the fewest samples are lost.
            largest = np.arange(count) if self.drop_last else np.argsort(-batches.sizes, kind="stable")[:count]
            batches = batches.take(np.sort(largest))
        batches = batches.split(count)
        if self.train and world_size > 1 and len(batches) > world_size:
            batches = batches.take(_like_costs(batches.costs(widths), world_size))
        fillers = count - len(batches)
        starts, stops = np.resize(batches.starts, count), np.resize(batches.stops, count)
        if not self.train:
            stops[len(batches) :] = starts[len(batches) :]
        return Assignment(replace(batches, starts=starts, stops=stops), world_size, fillers)


def _like_costs(costs: np.ndarray, world_size: int) -> np.ndarray:
    """An order in which each round holds neighbours in cost.

    Rounds, and the batches in each, follow the order given, so a random order stays random.
    An incomplete round stays at the end.
    """
    complete = len(costs) - len(costs) % world_size
    rounds = np.sort(np.argsort(costs[:complete], kind="stable").reshape(-1, world_size))
    return np.append(rounds[np.argsort(rounds[:, 0])], np.arange(complete, len(costs)))
