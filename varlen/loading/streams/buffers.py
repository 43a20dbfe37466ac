"""Cutting a stream into measured buffers."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading.lengths import count_reasons
from varlen.loading.streams.cursor import Cursor, StreamChunk
from varlen.loading.streams.measured import MeasuredSamples
from varlen.loading.streams.sizing import BufferSizer
from varlen.loading.workers import chunk_size
from varlen.sampling.planner import EpochPlanner
from varlen.sampling.progress import BufferMark

# So many rejected samples in a row get a warning, and so many an error: the stream may be endless.
_REJECTED_WARNING, _REJECTED_ERROR = 2_000, 100_000


@dataclass(frozen=True)
class Buffer:
    """Consecutive samples of a stream, which are planned as a data set of their own."""

    mark: BufferMark
    samples: MeasuredSamples
    planner: EpochPlanner
    last: bool


@dataclass(frozen=True)
class Buffering:
    """How one reader cuts and plans its stream in one epoch.

    Attributes:
        reader, readers: for a sharded stream, this reader's number and how many there are in the job.
        version: that of the states. In version 1 a mark checks lengths alone, and rows are packed another way.
    """

    pipeline: Pipeline
    sizer: BufferSizer
    epoch: int
    version: int
    reader: int = 0
    readers: int = 1

    def buffers(
        self, open_at: Callable[[BufferMark | None], Cursor], mark: BufferMark | None
    ) -> Generator[Buffer, None, None]:
        """The buffers from the one at `mark` on. The last takes in a tail of up to a quarter more."""
        with closing(open_at(mark)) as cursor:
            window = _Window(self, cursor, mark.start if mark else 0)
            buffer = window.next_buffer(mark.size if mark else None)
            if mark is None or mark.check == buffer.mark.check:
                yield buffer
                while not buffer.last:
                    yield (buffer := window.next_buffer(None))
                return
        if mark.source is None:
            raise VarlenError(
                f"from sample {mark.start} on, the stream does not give what it gave when the state was "
                "saved. It is another data set, or its order is not repeatable: seed its shuffling"
            )
        yield from self.buffers(open_at, mark._replace(source=None, skip=0))  # its own state leads elsewhere

    def planner(self, samples: MeasuredSamples) -> EpochPlanner:
        recipe, start = self.pipeline.recipe, samples.start
        key = [recipe.seed, start, self.reader] if self.reader else [recipe.seed, start]
        return EpochPlanner(
            recipe.batching,
            samples.items,
            key,
            train=self.pipeline.train,
            trials=[self.epoch],
            offset=start,
            version=self.version,
        )


class _Window:
    """The samples that are read but in no buffer yet. It reads ahead, to know the last buffer before planning it."""

    def __init__(self, buffering: Buffering, cursor: Cursor, start: int) -> None:
        self._buffering, self._cursor, self._start = buffering, cursor, start
        self._pipeline, self._chunk_size = buffering.pipeline, chunk_size(buffering.pipeline)
        self._measured: deque[tuple[StreamChunk, MeasuredSamples]] = deque()  # the first may begin before `_start`
        self._ahead: deque[StreamChunk] = deque()
        self._kept = 0  # the kept items that are measured, from `_start` on
        self._read_to = start
        self._rejected_run: list[np.ndarray] = []
        self._rejected_count = 0

    def next_buffer(self, size: int | None) -> Buffer:
        planned: dict[int, EpochPlanner] = {}  # by the place at which the buffer would stop

        def count_batches(size: int) -> int:
            samples = self._measure_until(size)
            planned[samples.stop] = planner = self._buffering.planner(samples)
            return planner.steps(1)

        size = size or self._buffering.sizer.choose(lambda size: self._measure_until(size).items, count_batches)
        samples = self._measure_until(size)
        wanted = samples.stop + samples.kept_samples // 4 + 1
        while self._read_to < wanted and not self._cursor.exhausted:
            self._read(wanted - self._read_to)
        last = self._read_to < wanted
        if last:
            samples = self._measure_until(None)
        first = self._measured[0][0]
        skip = 0 if first.state is None else first.skip + self._start - first.start
        mark = BufferMark(self._start, size, samples.digest(self._buffering.version > 1), first.state, skip)
        self._start, self._kept = samples.stop, self._kept - samples.kept_items
        while self._measured and self._measured[0][1].stop <= self._start:
            self._measured.popleft()
        return Buffer(mark, samples, planned.get(samples.stop) or self._buffering.planner(samples), last)

    def _measure_until(self, size: int | None) -> MeasuredSamples:
        """From `_start` to the sample that brings the kept items to `size`, or to the stream's end."""
        while (size is None or self._kept < size) and (self._ahead or not self._cursor.exhausted):
            if not self._ahead:
                self._read(max(size - self._kept, self._rejected_count) if size else self._chunk_size)
            chunk, buffering = self._ahead.popleft(), self._buffering
            samples = MeasuredSamples.measure(self._pipeline, chunk, buffering.reader, buffering.readers)
            self._measured.append((chunk._replace(samples=[]), samples))
            self._kept += samples.kept_items
            self._watch_rejections(samples)
        return MeasuredSamples.join([samples for _, samples in self._measured], self._start, size)

    def _read(self, count: int) -> None:
        self._ahead.append(chunk := self._cursor.read(min(count, self._chunk_size)))
        self._read_to += len(chunk.samples)

    def _watch_rejections(self, samples: MeasuredSamples) -> None:
        if samples.kept_items:
            self._rejected_run, self._rejected_count = [], 0
            return
        self._rejected_run.append(samples.items.reasons)
        before, self._rejected_count = self._rejected_count, self._rejected_count + samples.stop - samples.start
        fatal = self._rejected_count >= max(_REJECTED_ERROR, 8 * self._buffering.sizer.size)
        warn_above = self._pipeline.recipe.warn_drop_rate
        if fatal or (before < _REJECTED_WARNING <= self._rejected_count and warn_above is not None and warn_above < 1):
            message = (
                f"varlen has rejected {self._rejected_count} samples of the stream in a row, a drop rate of 100%: "
                f"{count_reasons(np.concatenate(self._rejected_run))}. Raise length.max or mend the data"
            )
            if fatal:
                raise VarlenError(f"{message}. If good samples do follow, filter the stream, or raise buffer_size")
            warnings.warn(message, stacklevel=2)
