"""What a loader gets from its workers, and how it does so for a data set with planned batches."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import tee
from typing import NamedTuple, Protocol

import numpy as np

from varlen.batch import Batch
from varlen.collate.pipeline import Pipeline
from varlen.io.arrow import RowBatch
from varlen.kinds.reader import ColumnMemo
from varlen.layout.plan import Pieces
from varlen.loading.datasets import MapDataset, SampleReader
from varlen.loading.lengths import promised
from varlen.loading.long_samples import LongSamples
from varlen.loading.sampler import BatchSampler
from varlen.loading.workers import Job, Result, Task
from varlen.sampling.progress import Position, Progress
from varlen.sampling.rank_epoch import StepRecord

Run = Callable[[Iterable[Task]], Generator[Result, None, None]]
"""Hands tasks to the workers, and gives their results in order."""


class BatchSource(Protocol[Task, Result]):
    """What a loader's passes come from: a planned data set, a replicated stream or a sharded one."""

    job: Job[Task, Result]
    progress: Progress

    def state_dict(self) -> dict[str, object]: ...

    def load_state_dict(self, state: Mapping[str, object]) -> None: ...

    def batches(self, start: Position, run: Run[Task, Result]) -> Iterator[tuple[Batch | None, StepRecord]]:
        """The pass from `start`. A plan that gives no batch at all still gives a record."""


class PlannedBatch(NamedTuple):
    """All that a worker is told of a batch.

    Attributes:
        indices: its samples, each once where a field splits.
        measured: by field, the steps that each sample was planned with.
        pieces: where a field splits, the batch's pieces, and `piece_counts` how many each sample has in all.
    """

    indices: list[int]
    epoch: int
    measured: dict[str, list[int]]
    pieces: Pieces | None = None
    piece_counts: Sequence[int] = ()


class PlannedDataset:
    """A map-style data set. The plan stays in this process, and a worker gets a `PlannedBatch` at a time."""

    def __init__(self, pipeline: Pipeline, dataset: MapDataset, sampler: BatchSampler) -> None:
        self._lengths = lengths = sampler._lengths
        self.job: Job[PlannedBatch, Batch] = _Collating(pipeline, dataset, lengths._tokens)
        self.progress, self._sampler = sampler._progress, sampler
        # Where a field splits, the planner's items are pieces: sample after sample, from each one's first item.
        self._first_items = None if lengths._pieces is None else np.cumsum(np.append(0, lengths._pieces))

    def state_dict(self) -> dict[str, object]:
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self._sampler.load_state_dict(state)

    def batches(self, start: Position, run: Run[PlannedBatch, Batch]) -> Iterator[tuple[Batch | None, StepRecord]]:
        with self._sampler._plan(start) as plan:
            if not plan.batches:
                yield None, plan.record(Position(start.epoch, plan.history, ended=True))
                return
            sent, delivered = tee(plan)
            tasks = (self._task(items, start.epoch) for items, _ in sent)
            for batch, (_, position) in zip(run(tasks), delivered):
                yield batch, plan.record(position)

    def _task(self, items: list[int], epoch: int) -> PlannedBatch:
        if (firsts := self._first_items) is None:
            return PlannedBatch(items, epoch, promised(self._lengths, np.fromiter(items, np.int64, len(items))))
        samples = firsts.searchsorted(items, "right") - 1
        position_of: dict[int, int] = {}
        positions = [position_of.setdefault(index, len(position_of)) for index in samples.tolist()]
        indices = np.array(list(position_of), dtype=np.int64)
        pieces = Pieces(positions, (np.array(items, dtype=np.int64) - firsts[samples]).tolist())
        counts = (firsts[indices + 1] - firsts[indices]).tolist()
        return PlannedBatch(list(position_of), epoch, promised(self._lengths, indices), pieces, counts)


class _Collating(Job[PlannedBatch, Batch]):
    def __init__(self, pipeline: Pipeline, dataset: MapDataset, memo: ColumnMemo | None) -> None:
        super().__init__(pipeline, dataset)
        self._reader, self._memo = SampleReader(dataset), memo
        self._long_samples = LongSamples(pipeline, self._reader, memo)
        if isinstance(no_rows := self._reader.fetch([]), RowBatch):
            pipeline.read(no_rows, [], 0)  # opens the columns here, so that forked workers need not in every epoch

    def run(self, task: PlannedBatch) -> Batch:
        indices, epoch, measured, pieces, piece_counts = task
        if pieces is None:
            work = self.pipeline.read(self._reader.fetch(indices), indices, epoch, self._memo)
        else:
            work = self._long_samples.read(indices, piece_counts, epoch)
        # A batch with no sample only keeps an evaluating rank in time with the others: no cause for a warning.
        return self.pipeline.finish(work, pieces, measured, None if indices else [])
