"""The readers of one rank of a sharded stream, and their batches in turn."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from varlen.batch import Batch
from varlen.collate.pipeline import Pipeline
from varlen.loading.batch_source import Run
from varlen.loading.failures import add_note
from varlen.loading.ranks import Rank
from varlen.loading.streams import hugging_face
from varlen.loading.streams.base import PassSpec, StreamJob, planned_batches
from varlen.loading.streams.buffers import Buffering
from varlen.loading.streams.cursor import Cursor
from varlen.loading.streams.hugging_face import Reader
from varlen.loading.streams.sizing import BufferSizer
from varlen.sampling.progress import BufferMark, ReaderPosition, ShardPosition


class ReaderTask(NamedTuple):
    """Asks a reader for its next batch in a lap. Without a lap it lets its turn pass."""

    spec: PassSpec
    lap: int | None


class ReaderBatch(NamedTuple):
    """A reader's answer.

    Attributes:
        batch: None if the reader ends without one.
        position: the reader's, after this batch.
        rejected, dropped: the reasons of the samples that count here as rejected, and what `drop_last` took out.
        batches_left, items_left: what is planned in the reader's buffer after this batch.
        fingerprint: with a reader's first batch, what tells its part from another's, if the stream splits itself.
    """

    batch: Batch | None
    worker: int
    position: ReaderPosition
    rejected: np.ndarray
    dropped: int
    batches_left: int
    items_left: int
    fingerprint: str | None


class RankReaders:
    """Takes a batch from each of a rank's readers in turn. A *lap* is one time through the rank's part."""

    def __init__(self, spec: PassSpec, start: ShardPosition, run: Run[ReaderTask, ReaderBatch | None]) -> None:
        self.position = start
        self._lap = start.lap
        self._latest: dict[int, ReaderBatch] = {}
        self._results = run(self._tasks(spec, start))

    def next(self) -> ReaderBatch | None:
        """The next answer in this lap, or None at its end. `position` is then the one after it."""
        readers = list(self.position.readers)
        if all(reader.ended for reader in readers):
            return None
        answer: ReaderBatch = next(filter(None, self._results))
        readers[answer.worker], self._latest[answer.worker] = answer.position, answer._replace(batch=None)
        self.position = self.position._replace(readers=tuple(readers), turn=(answer.worker + 1) % len(readers))
        return answer

    def next_lap(self) -> None:
        self._lap += 1
        self.position = ShardPosition(
            self.position.rank, (ReaderPosition(),) * len(self.position.readers), 0, self._lap
        )

    @property
    def batches_left(self) -> int:
        """The batches that are planned and not yet taken. More may follow."""
        return sum(answer.batches_left for answer in self._latest.values())

    @property
    def items_left(self) -> int:
        return sum(answer.items_left for answer in self._latest.values())

    def close(self) -> None:
        self._results.close()

    def _tasks(self, spec: PassSpec, start: ShardPosition) -> Iterator[ReaderTask]:
        """Workers get tasks in turn, so a pass that resumes at a later turn, and each new lap, wait for theirs."""
        workers = len(start.readers)
        yield from (ReaderTask(spec, start.lap if worker >= start.turn else None) for worker in range(workers))
        while True:
            yield from itertools.repeat(ReaderTask(spec, self._lap), workers)


class ShardedJob(StreamJob[ReaderTask, ReaderBatch | None, ReaderBatch]):
    """Plans and collates one reader's part of the stream."""

    def __init__(self, pipeline: Pipeline, dataset: IterableDataset[object]) -> None:
        super().__init__(pipeline, dataset)
        self._laps: dict[int, int] = {}  # by pass

    def run(self, task: ReaderTask) -> ReaderBatch | None:
        spec, lap = task
        if lap is None:
            return None
        if self._laps.get(spec.number) != lap:
            self._laps[spec.number] = lap
            self._begin(spec.number, self._read(spec, lap))
        return next(self._passes[spec.number], None)

    def _read(self, spec: PassSpec, lap: int) -> Generator[ReaderBatch, None, None]:
        info = get_worker_info()
        reader = Reader(*spec.rank, info.id, info.num_workers) if info else Reader(*spec.rank, 0, 1)
        epoch, saved = spec.start.epoch, spec.start.shard
        start = saved.readers[reader.worker] if saved and saved.lap == lap else ReaderPosition()
        if start.ended:
            return

        def open_at(mark: BufferMark | None) -> Cursor:
            return Cursor(
                self._part(reader, epoch),
                self._owner,
                mark,
                whole=False,
                table_rows=self._table_rows(),
                may_be_empty=reader.total > 1,
            )

        sizer = BufferSizer(self.pipeline.recipe.batching, spec.buffer_size, spec.follows_budget, 1)
        buffering = Buffering(self.pipeline, sizer, epoch, spec.version, reader.number, reader.total)
        first = start.buffer is None and not hugging_face.is_hugging_face(self.dataset)
        try:
            with closing(buffering.buffers(open_at, start.buffer)) as buffers:
                history = ((1, start.taken),) if start.taken else ()
                for buffer, items, record, batches_left, items_left in planned_batches(
                    buffers, epoch, Rank(0, 1), history
                ):
                    batch = None if items is None else buffer.samples.collate(items, epoch)
                    after = ReaderPosition(buffer.mark, record.position.history[-1][1], record.position.ended)
                    fingerprint, first = buffer.samples.fingerprint() if first else None, False
                    yield ReaderBatch(
                        batch,
                        reader.worker,
                        after,
                        record.rejected,
                        record.dropped,
                        batches_left,
                        items_left,
                        fingerprint,
                    )
        except Exception as error:
            add_note(error, f"varlen: in the part of the stream of rank {reader.rank}, worker {reader.worker}")
            raise

    def _part(self, reader: Reader, epoch: int) -> Iterable[object]:
        stream = self.dataset
        if hugging_face.is_hugging_face(stream):
            order = [self.pipeline.recipe.seed, epoch] if epoch and self._shuffles() else None
            part = hugging_face.part(stream, reader, order)
            if part is not None:
                part.set_epoch(epoch if self._shuffles() else stream.epoch)
            return () if part is None else part
        if self._shuffles() and hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        # WebDataset's detshuffle counts the passes in its own process, so a new worker would count from 0 again.
        for stage in stream.pipeline if type(stream).__module__.startswith("webdataset.") else ():
            if type(stage).__name__ == "detshuffle":
                stage.epoch = epoch * self._shuffles() - 1
        return stream
