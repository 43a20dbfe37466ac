"""The samples of a reader's streams that are measured and in no buffer yet, merged into one queue."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from varlen.collate.items import items_of
from varlen.collate.measuring import measure_work
from varlen.errors import VarlenError
from varlen.forms import ColumnGuard
from varlen.loading.lengths import count_reasons
from varlen.loading.position import StreamMark
from varlen.loading.ranks import Reader
from varlen.loading.sources.cursor import Cursor, Stream
from varlen.loading.store import ReadSamples
from varlen.loading.workers import ChunkSize
from varlen.sampling.batches import ranges
from varlen.sampling.items import Items

# So many rejected samples in a row are an error, because the stream may be endless.
_MOST_REJECTED = 100_000


class Samples(NamedTuple):
    """Measured samples, and the items that they are. Each array has a value for each sample."""

    items: Items
    lengths: dict[str, np.ndarray]  # by field
    reasons: np.ndarray  # 0 where the recipe keeps it
    pieces: np.ndarray  # how many items it is
    indices: np.ndarray  # unique among all streams and readers
    streams: np.ndarray  # the number of its stream
    amounts: np.ndarray  # what it gives towards that stream's share
    times: np.ndarray  # see `Feed`
    is_repeat: np.ndarray  # it is kept, and comes after its stream ran out

    @property
    def kept(self) -> np.ndarray:
        """How many of each one's items the recipe keeps."""
        return self.pieces * (self.reasons == 0)

    def take(self, places: np.ndarray) -> Samples:
        pieces = self.pieces[places]
        items = self.items.take(ranges((np.cumsum(self.pieces) - self.pieces)[places], pieces))
        owners = None if self.items.samples is None else np.repeat(np.arange(len(pieces)), pieces)
        lengths = {name: each[places] for name, each in self.lengths.items()}
        return Samples(replace(items, samples=owners), lengths, *(array[places] for array in self[2:]))


def _merged(parts: Sequence[Samples]) -> Samples:
    items, by_field, *arrays = zip(*parts)
    lengths = {name: np.concatenate([each[name] for each in by_field]) for name in by_field[0]}
    joined = Samples(Items.join(items), lengths, *map(np.concatenate, arrays))
    return joined.take(np.lexsort((joined.streams, joined.times)))


class Chunk(NamedTuple):
    """The samples from `mark` to `stop` of a stream. `indices` and `read` are those of the kept ones."""

    mark: StreamMark
    stop: int
    indices: list[int]
    read: ReadSamples


class Feed:
    """Reads and measures one of so many `streams`. A mixed one begins again when it runs out.

    Each sample has a *time*, by which the samples of several feeds are merged. In a mix it is the amount that the feed
    has given by then, over its share, so any stretch of the merged order holds the shares.

    Attributes:
        start, given: the samples that are in earlier buffers, and their amount. The first of `chunks` may hold some.
        horizon: all samples before this time are measured.
        end: the time at which the stream first runs out; infinite while that is not known.
    """

    def __init__(self, stream: Stream, mark: StreamMark, streams: int, reader: Reader, epoch: int) -> None:
        self.stream, self._streams, self._reader, self._epoch = stream, streams, reader, epoch
        self._name = f"the stream {stream.name!r}" if stream.name else "the stream"
        self._guard, self._size = ColumnGuard(stream.pipeline), ChunkSize(stream.pipeline)
        self.start, self.given, self.chunks = mark.start, mark.given, list[Chunk]()
        self.horizon = stream.number + 0.5 if stream.share is None else -math.inf
        self.end = -math.inf if mark.lap else math.inf
        self._next, self._lap_is_empty = mark, mark.start == mark.lap_start  # the mark of the next sample to be read
        self._cursor: Cursor | None = None
        self._rejected_run = np.zeros(0, np.uint8)

    @property
    def mark(self) -> StreamMark:
        first = self.chunks[0].mark if self.chunks else self._next
        skip = 0 if first.source is None else first.skip + self.start - first.start
        return first._replace(start=self.start, skip=skip, given=self.given)

    def read(self, count: int, until: float = math.inf) -> Iterator[Samples]:
        """So many more samples or kept items, a chunk at a time. It stops past a time, and when it first runs out."""
        count, end = max(count, len(self._rejected_run)), self.end  # longer strides while all are rejected
        while count > 0 and self.horizon <= until and self.end == end:
            self._cursor = self._cursor or Cursor(self.stream, self._reader, self._epoch, self._next)
            samples, source, skip = self._cursor.read(min(count, self._size.samples))
            if len(samples) or not self.chunks:
                yield (measured := self._measure(samples, self._next._replace(source=source, skip=skip)))
                count -= max(len(samples), int(measured.kept.sum()))
            if self._cursor.exhausted:
                self._run_out()

    def close(self) -> None:
        if self._cursor:
            self._cursor.close()
        self._cursor = None

    def _measure(self, samples: Sequence[object], mark: StreamMark) -> Samples:
        stream, reader, pipeline, stop = self.stream, self._reader, self.stream.pipeline, mark.start + len(samples)
        indices = (np.arange(mark.start, stop) * self._streams + stream.number) * reader.parts + reader.part
        self._guard.check(samples, range(mark.start, stop), self._name)
        work = pipeline.read(samples, indices.tolist(), 0)
        measured = measure_work(pipeline, work)
        work.drop_faulty()
        self._size.follow(len(samples), measured.raw)
        is_kept, batching = measured.reasons == 0, pipeline.recipe.batching
        self.chunks.append(Chunk(mark, stop, indices[is_kept].tolist(), ReadSamples.of(pipeline, work, samples)))
        self._refuse_endless_rejects(measured.reasons)
        numbers = np.full(len(samples), stream.number)
        amounts, times = np.zeros_like(numbers), numbers.astype(float)
        if stream.share and batching.mix and len(samples):
            counted = [measured.lengths[name] for name in batching.by] if batching.mix.unit == "tokens" else [is_kept]
            amounts = sum(counted, amounts)
            times = (mark.given + np.cumsum(amounts) - amounts / 2) / stream.share
            self.horizon, self._lap_is_empty = times[-1], self._lap_is_empty and not amounts.any()
        self._next = mark._replace(start=stop, source=None, skip=0, given=mark.given + int(amounts.sum()))
        pieces = np.ones_like(numbers) if measured.pieces is None else measured.pieces
        items, is_repeat = items_of(pipeline, measured), is_kept & (mark.lap > 0)
        return Samples(items, measured.lengths, measured.reasons, pieces, indices, numbers, amounts, times, is_repeat)

    def _refuse_endless_rejects(self, reasons: np.ndarray) -> None:
        self._rejected_run = np.append(self._rejected_run, reasons) if reasons.all() else reasons[:0]
        if len(self._rejected_run) >= _MOST_REJECTED:
            raise VarlenError(
                f"the recipe has rejected {_MOST_REJECTED:,} samples of {self._name} in a row: "
                f"{count_reasons(self._rejected_run)}. Raise length.max or fix the data. If good "
                "samples do follow, filter the others out of the stream"
            )

    def _run_out(self) -> None:
        self.close()
        self.end, last = min(self.end, self.horizon), self._next
        if self.stream.share is None:
            self.horizon = math.inf
        elif self._lap_is_empty:
            cause = (
                "gave no samples when it was read again. Let its __iter__ make a new iterator each time"
                if last.lap
                else "has no samples that the recipe keeps, for at least one worker. Give it more, or the share 0"
            )
            raise VarlenError(f"batching.mix: {self._name} {cause}")
        else:
            self._next = StreamMark(last.start, lap=last.lap + 1, lap_start=last.start, given=last.given)
            self._lap_is_empty = True


class Queue:
    """The feeds' samples in the order of their times. It reads no further than it is asked to look."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self.feeds = feeds
        self._samples = _merged([*feeds[0].read(1)])

    def look(self, items: int = 0, samples: int = 0) -> int:
        """How many samples are in their final order: at least so many, with so many kept `items`, if the epoch has."""
        while True:
            slowest, end = min(self.feeds, key=lambda feed: feed.horizon), max(feed.end for feed in self.feeds)
            times = self._samples.times
            ready = int(min(times.searchsorted(slowest.horizon), times.searchsorted(end, "right")))
            missing = max(items - int(self._samples.kept[:ready].sum()), samples - ready)
            if missing <= 0 or slowest.horizon > end:
                return ready
            wanted = max(int(missing * (slowest.stream.share or 1)), 16 * (len(self.feeds) - 1), 1)
            self._samples = _merged([self._samples, *slowest.read(wanted, end)])

    def first(self, count: int) -> Samples:
        return self._samples.take(np.arange(count))

    def up_to(self, items: int) -> Samples:
        """The next samples, up to the one that brings the kept items to this number."""
        ready = self.look(items=items)
        return self.first(min(int(self._samples.kept.cumsum().searchsorted(items)) + 1, ready))

    def pop(self, count: int) -> int:
        """Remove so many samples, and return how many of them are repeats."""
        samples = self._samples
        for feed in self.feeds:
            amounts = samples.amounts[:count][samples.streams[:count] == feed.stream.number]
            feed.start, feed.given = feed.start + len(amounts), feed.given + int(amounts.sum())
            feed.chunks = [chunk for chunk in feed.chunks if chunk.stop > feed.start]
        self._samples = samples.take(np.arange(count, len(samples.indices)))
        return int(samples.is_repeat[:count].sum())
