"""What a loader gets from its workers, and how it does so for a data set with planned batches."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import tee
from typing import Any, Protocol

from varlen.batch import Batch
from varlen.collate.pipeline import Pipeline
from varlen.kinds.reader import ColumnMemo
from varlen.loading.datasets import MapDataset, SampleReader
from varlen.loading.lengths import promised
from varlen.loading.sampler import BatchSampler
from varlen.loading.workers import Job
from varlen.sampling.progress import Position, Progress
from varlen.sampling.rank_epoch import StepRecord

Run = Callable[[Iterable[Any]], Generator[Any, None, None]]
"""Hands tasks to the workers, and gives their results in order."""


class BatchSource(Protocol):
    """What a loader's passes come from: a planned data set, a replicated stream or a sharded one."""

    job: Job[Any, Any]
    progress: Progress

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def batches(self, start: Position, run: Run) -> Iterator[tuple[Batch | None, StepRecord]]:
        """The pass from `start`. A plan that gives no batch at all still gives a record."""


def collate(
    pipeline: Pipeline,
    samples: Sequence[object],
    indices: list[int],
    epoch: int,
    measured: Mapping[str, list[int]],
    memo: ColumnMemo | None = None,
) -> Batch:
    # A step with no sample only keeps an evaluating rank in time with the others: no cause for a warning.
    report: list[Any] | None = None if indices else []
    return pipeline.collate(samples, indices=indices, epoch=epoch, measured=measured, report=report, memo=memo)


class PlannedDataset:
    """A map-style data set. The plan stays in this process; a worker gets one batch's indices and lengths."""

    def __init__(self, pipeline: Pipeline, dataset: Any, sampler: BatchSampler) -> None:
        self.job: Job[Any, Any] = _Collating(pipeline, dataset, sampler._lengths._tokens)
        self.progress, self._sampler = sampler._progress, sampler

    def state_dict(self) -> dict[str, Any]:
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sampler.load_state_dict(state)

    def batches(self, start: Position, run: Run) -> Iterator[tuple[Batch | None, StepRecord]]:
        share, lengths = self._sampler._plan(start), self._sampler._lengths
        if not share.batches:
            yield None, share.record(Position(start.epoch, share.history, ended=True))
            return
        sent, delivered = tee(share)
        tasks = ((indices, start.epoch, promised(lengths, indices)) for indices, _ in sent)
        for batch, (_, position) in zip(run(tasks), delivered):
            yield batch, share.record(position)


class _Collating(Job):
    def __init__(self, pipeline: Pipeline, dataset: MapDataset, memo: ColumnMemo | None) -> None:
        super().__init__(pipeline, dataset)
        self._reader, self._memo = SampleReader(dataset), memo

    def run(self, task: tuple[list[int], int, dict[str, list[int]]]) -> Batch:
        indices, epoch, measured = task
        return collate(self.pipeline, self._reader.fetch(indices), indices, epoch, measured, self._memo)
