"""A stream that every reader reads whole.

All readers make the same plans, and each collates only its own batches. That costs reading, and
in return ranks end together, no sample is lost or repeated, and one small state serves any number
of workers and ranks.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from types import SimpleNamespace
from typing import NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from varlen._util import internals
from varlen.batch import Batch
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading.batch_source import Run
from varlen.loading.ranks import Ranks
from varlen.loading.streams import hugging_face
from varlen.loading.streams.base import BufferBatch, PassSpec, StreamJob, StreamSource, planned_batches
from varlen.loading.streams.buffers import Buffering
from varlen.loading.streams.cursor import Cursor
from varlen.loading.streams.sizing import BufferSizer
from varlen.sampling.progress import BufferMark, Position
from varlen.sampling.rank_epoch import StepRecord
from varlen.sampling.state import REPLICATED

_MANY_READERS = 8


class _BatchTask(NamedTuple):
    spec: PassSpec
    number: int


class _BatchResult(NamedTuple):
    batch: Batch | None
    record: StepRecord
    workers: int


class ReplicatedStream(StreamSource[_BatchTask, _BatchResult | None]):
    """Gives the workers a task for each batch, until one answers that the stream has ended."""

    kind = REPLICATED

    def __init__(
        self, pipeline: Pipeline, stream: IterableDataset[object], ranks: Ranks, buffer_size: int | None
    ) -> None:
        super().__init__(_ReplicatedJob(pipeline, stream), ranks, buffer_size)
        self._advised = self._gave_batches = False

    def batches(
        self, start: Position, run: Run[_BatchTask, _BatchResult | None]
    ) -> Iterator[tuple[Batch | None, StepRecord]]:
        with self._new_pass(start) as (spec, channel), closing(run(_tasks(spec))) as results:
            before: BufferMark | None = None
            for result in results:
                mark = result.record.position.buffer if result else None
                if result is None or mark is None or (before and not _follows(before, mark)):
                    raise VarlenError(
                        "the stream gave two workers different samples, so some would be lost and others "
                        "repeated. It must give the same samples wherever it is read: seed its shuffling"
                    )
                if before is None:
                    self._advise(spec.rank.world_size * result.workers)
                    self._warn_if_used_up(start, result)
                if channel and (before is None or before.start != mark.start):
                    channel.compare(
                        f"{self._finished}/{start.epoch}/{mark.start}/{() if before else start.history}",
                        f"{self._identity.recipe}/{mark.check}",
                        f"from sample {mark.start} on, the stream gives the ranks different samples, or their recipes "
                        "differ, so some samples would be lost and others repeated. build_loader shards the stream, "
                        "so it must not split itself by rank or skip a sample on one, and its shuffling must have "
                        "the same seed on all. For a stream that gives each rank its own part, pass sharded=True",
                    )
                before, ended = mark, result.record.position.ended
                self._finished += ended
                yield result.batch, result.record
                if ended:
                    return

    def _warn_if_used_up(self, start: Position, first: _BatchResult) -> None:
        if self._gave_batches and first.batch is None and start.buffer is None:
            warnings.warn(
                f"varlen: the stream gives no batch in epoch {start.epoch}, though it did before. If it can be read "
                "only once, let its __iter__ make a new iterator each time",
                stacklevel=2,
            )
        self._gave_batches |= first.batch is not None

    def _advise(self, readers: int) -> None:
        if readers >= _MANY_READERS and not self._advised:
            self._advised = True
            warnings.warn(
                f"varlen: this stream is read and measured {readers} times in each epoch, once by each worker of "
                "each rank. With build_loader(..., sharded=True) each sample is read once",
                stacklevel=2,
            )


def _tasks(spec: PassSpec) -> Iterator[_BatchTask]:
    return (_BatchTask(spec, number) for number in itertools.count())


def _follows(before: BufferMark, after: BufferMark) -> bool:
    """Whether two successive batches come from one reading of the stream: in one buffer, or opening a later one."""
    return before.check == after.check if before.start == after.start else before.start < after.start


class _ReplicatedJob(StreamJob[_BatchTask, _BatchResult | None, tuple[int, BufferBatch]]):
    """Goes through a pass's batches, and collates those for which it gets a task."""

    def start_worker(self, init: Callable[[int], None], worker: int) -> None:
        """A `worker_init_fn` that narrows the stream to its worker's part is told that there is one part."""
        seed = getattr(get_worker_info(), "seed", 0)
        with internals.worker_info_as(SimpleNamespace(id=0, num_workers=1, seed=seed, dataset=self.dataset)):
            init(0)

    def run(self, task: _BatchTask) -> _BatchResult | None:
        spec = task.spec
        if spec.number not in self._passes:
            self._begin(spec.number, self._plan(spec))
        for number, planned in self._passes[spec.number]:
            if number == task.number:
                samples, items = planned.buffer.samples, planned.items
                batch = None if items is None else samples.collate(items, spec.start.epoch)
                return _BatchResult(batch, planned.record, getattr(get_worker_info(), "num_workers", 1))
        return None  # a task that was sent ahead, past the end

    def _plan(self, spec: PassSpec) -> Generator[tuple[int, BufferBatch], None, None]:
        start, world_size = spec.start, spec.rank.world_size

        def open_at(mark: BufferMark | None) -> Cursor:
            stream = self.dataset
            if hugging_face.is_hugging_face(stream):
                stream = hugging_face.whole(stream, world_size)
            if self._shuffles() and hasattr(stream, "set_epoch"):
                stream.set_epoch(start.epoch)
            table_rows = self._table_rows() if spec.version > 1 else None  # old states count single rows
            return Cursor(stream, self._owner, mark, whole=True, table_rows=table_rows)

        sizer = BufferSizer(self.pipeline.recipe.batching, spec.buffer_size, spec.follows_budget, world_size)
        buffering = Buffering(self.pipeline, sizer, start.epoch, spec.version)
        with closing(buffering.buffers(open_at, start.buffer)) as buffers:
            yield from enumerate(planned_batches(buffers, start.epoch, spec.rank, start.history))
