"""One rank's part of an epoch: its batches, and what is recorded as each is handed over."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from varlen.sampling.batches import Batches
from varlen.sampling.progress import Position, WorldSizeHistory


@dataclass(frozen=True)
class StepRecord:
    """What a loader records when a step is handed over.

    Attributes:
        position: just after the step.
        rejected: the reasons of the samples left out of the plan that count at this step.
    """

    position: Position
    rejected: np.ndarray
    repeated: int
    dropped: int


@dataclass(frozen=True)
class RankEpoch:
    """One rank's part of an epoch, or of what a change of world size left of it.

    Attributes:
        batches: one for each step, as positions among the lengths given to the planner.
        history: how far the epoch has come; the last leg is in `batches`.
        rejected: the reason of each sample left out of the plan, over all ranks.
        repeated, dropped: how many samples `uneven` and `drop_last` add or take out, over all ranks.
    """

    batches: Batches
    epoch: int
    history: WorldSizeHistory
    rank: int
    rejected: np.ndarray
    repeated: int
    dropped: int

    def __iter__(self) -> Iterator[tuple[list[int], Position]]:
        """The samples of each step that is still to come, and the position after it."""
        batches, epoch, earlier, (world_size, step) = self.batches, self.epoch, self.history[:-1], self.history[-1]
        samples, steps = batches.samples, len(batches)
        for start, stop in zip(batches.starts[step:].data, batches.stops[step:].data):
            step += 1
            yield samples[start:stop].tolist(), Position(epoch, (*earlier, (world_size, step)), step == steps)

    def record(self, position: Position) -> StepRecord:
        """The record of the step before `position`.

        Rejections are spread evenly over ranks and steps, which keeps a drop rate right all
        along. Repeats and drops count at the last step.
        """
        (world_size, step), steps = position.history[-1], len(self.batches)
        low, high = (len(self.rejected) * end // steps for end in (step - 1, step)) if steps else (0, None)
        own = self.rejected[low + (self.rank - low) % world_size : high : world_size]
        return StepRecord(position, own, self.repeated * (step == steps), self.dropped * (step == steps))
