"""What a loader gets from its workers, and how it does so for a data set with planned batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from varlen.batch import Batch
from varlen.batching.planner import Share
from varlen.batching.progress import Position, Progress
from varlen.batching.sampler import BatchSampler
from varlen.batching.workers import Job
from varlen.pipeline import Pipeline

Run = Callable[[Iterable[Any]], Iterator[Any]]
"""Hands tickets to the workers, and gives their results in order."""


@dataclass(frozen=True)
class Note:
    """What the loader records when a step is handed over.

    Attributes:
        position: just after the step.
        rejected: the reasons of samples left out of the plan that count at this step.
    """

    position: Position
    rejected: np.ndarray
    repeated: int = 0
    dropped: int = 0

    @classmethod
    def of(cls, share: Share, step: int, position: Position) -> Note:
        """A plan's repeats and drops count at its last step."""
        last = step + 1 >= share.steps
        return cls(position, share.rejected_at(step), share.repeated * last, share.dropped * last)


class Feed(Protocol):
    """A source of passes: a planned data set, or a stream."""

    job: Job
    progress: Progress

    def identity(self) -> dict[str, str]: ...

    def steps(self, start: Position, run: Run) -> Iterator[tuple[Batch | None, Note]]:
        """The pass from `start`. A plan that gives no batch at all still gives a note."""


def collate(pipeline: Pipeline, samples: list[Any], indices: list[int], epoch: int, measured: Any) -> Batch:
    # A step with no sample only keeps an evaluating rank in time with the others: no cause for a warning.
    report: list[Any] | None = None if indices else []
    return pipeline.collate(samples, indices=indices, epoch=epoch, measured=measured, report=report)


class PlannedFeed:
    """A map-style data set. The plan stays in this process; a worker gets one batch's indices and lengths."""

    def __init__(self, pipeline: Pipeline, dataset: Any, sampler: BatchSampler) -> None:
        self.job: Job = _Collating(pipeline, dataset)
        self.progress, self._sampler = sampler._progress, sampler

    def identity(self) -> dict[str, str]:
        return self._sampler._identity

    def steps(self, start: Position, run: Run) -> Iterator[tuple[Batch | None, Note]]:
        share, lengths = self._sampler._share(start), self._sampler._lengths
        if not share.steps:
            yield None, Note.of(share, 0, Position(start.epoch, ended=True))
            return
        tickets = (
            (indices.tolist(), start.epoch, {name: lengths[name][indices].tolist() for name in lengths.fields})
            for _, indices in share
        )
        for step, batch in enumerate(run(tickets), share.first):
            position = Position(start.epoch, share.legs_after(step), step + 1 == share.steps)
            yield batch, Note.of(share, step, position)


class _Collating(Job):
    def run(self, ticket: tuple[list[int], int, dict[str, list[int]]]) -> Batch:
        indices, epoch, measured = ticket
        return collate(self.pipeline, self.fetch(indices), indices, epoch, measured)
