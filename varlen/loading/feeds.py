"""What a loader gets from its workers, and how it does so for a data set with planned batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from varlen.batch import Batch
from varlen.collate.pipeline import Pipeline
from varlen.loading.lengths import promised
from varlen.loading.sampler import BatchSampler
from varlen.loading.workers import Job
from varlen.sampling.progress import Position, Progress
from varlen.sampling.rank_epoch import StepRecord

Run = Callable[[Iterable[Any]], Iterator[Any]]
"""Hands tickets to the workers, and gives their results in order."""


class Feed(Protocol):
    """A source of passes: a planned data set, or a stream."""

    job: Job
    progress: Progress

    def identity(self) -> dict[str, str]: ...

    def steps(self, start: Position, run: Run) -> Iterator[tuple[Batch | None, StepRecord]]:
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

    def steps(self, start: Position, run: Run) -> Iterator[tuple[Batch | None, StepRecord]]:
        share, lengths = self._sampler._plan(start), self._sampler._lengths
        if not share.batches:
            yield None, share.record(Position(start.epoch, share.history, ended=True))
            return
        tickets = ((indices, start.epoch, promised(lengths, indices)) for indices, _ in share)
        for batch, (_, position) in zip(run(tickets), share):
            yield batch, share.record(position)


class _Collating(Job):
    def run(self, ticket: tuple[list[int], int, dict[str, list[int]]]) -> Batch:
        indices, epoch, measured = ticket
        return collate(self.pipeline, self.fetch(indices), indices, epoch, measured)
