"""One rank's part of an epoch: its batches, and what is recorded as each is handed over."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from varlen.sampling.batches import Batches
from varlen.sampling.progress import Position, WorldSizeHistory


class StepRecord(NamedTuple):
    """What a loader records when it hands over the batch of one training step.

    Attributes:
        position: just after that batch.
        rejected: the reason codes of the rejected samples that are counted with this batch.
    """

    position: Position
    rejected: np.ndarray
    repeated: int
    dropped: int


@dataclass(frozen=True)
class RankEpoch:
    """One rank's part of an epoch, or of what a change of world size left of it.

    Attributes:
        batches: one for each training step, as indices of the items given to the planner.
        history: how far the epoch has come. Its last entry counts into `batches`.
        rejected: the reason of each sample left out of the plan, over all ranks.
        repeated, dropped: how many items `uneven` and `drop_last` add or take out, over all ranks.
    """

    batches: Batches
    epoch: int
    history: WorldSizeHistory
    rank: int
    rejected: np.ndarray
    repeated: int
    dropped: int

    def __iter__(self) -> Iterator[tuple[list[int], Position]]:
        """The items of each batch that is still to come, and the position after it."""
        batches, epoch, earlier, (world_size, step) = self.batches, self.epoch, self.history[:-1], self.history[-1]
        items, steps = batches.items, len(batches)
        for start, stop in zip(batches.starts[step:].data, batches.stops[step:].data):
            step += 1
            yield items[start:stop].tolist(), Position(epoch, (*earlier, (world_size, step)), step == steps)

    def record(self, position: Position) -> StepRecord:
        """The record of the batch before `position`.

        Rejections are spread evenly over ranks and batches, so that the drop rate is right
        throughout an epoch. Repeats and drops are counted with the last batch.
        """
        if not (len(self.rejected) or self.repeated or self.dropped):
            return StepRecord(position, self.rejected, 0, 0)
        (world_size, step), steps = position.history[-1], len(self.batches)
        low, high = (len(self.rejected) * end // steps for end in (step - 1, step)) if steps else (0, None)
        own = self.rejected[low + (self.rank - low) % world_size : high : world_size]
        return StepRecord(position, own, self.repeated * (step == steps), self.dropped * (step == steps))
