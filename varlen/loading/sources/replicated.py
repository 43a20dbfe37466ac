"""A stream that every reader reads whole.

All readers make the same plans, and each collates only its own batches. That costs reading, and in return ranks end
together, no sample is lost or repeated, and one state serves any number of workers and ranks.
"""

from __future__ import annotations

import warnings
from collections.abc import Generator
from contextlib import closing
from itertools import repeat

from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading.channel import Channel
from varlen.loading.plan import Delivery
from varlen.loading.position import BufferMark
from varlen.loading.ranks import Ranks
from varlen.loading.sources.base import PassSpec
from varlen.loading.sources.stream import ReaderTask, StreamSource
from varlen.loading.workers import Run

_MANY_READERS = 8


class ReplicatedStream(StreamSource):
    """Takes a global batch from each worker in turn, and checks that all read the same samples."""

    kind = "stream"

    def __init__(self, pipeline: Pipeline, stream: object, ranks: Ranks, buffer_size: int | None) -> None:
        super().__init__(pipeline, stream, ranks, buffer_size, sharded=False)
        self._advised = False

    def deliveries(self, spec: PassSpec, run: Run, channel: Channel | None) -> Generator[Delivery, None, None]:
        with closing(run(repeat(ReaderTask(spec)))) as deliveries:
            before: BufferMark | None = None
            for delivery in deliveries:
                mark = delivery.end.buffer if delivery else None
                if mark is None or (before and not _follows(before, mark)):
                    raise VarlenError(
                        "the stream gave two workers different samples, so some would be lost and others repeated. "
                        "It must give the same samples wherever it is read: give its shuffling a seed"
                    )
                if before is None:
                    self._advise(spec.rank.world_size * delivery.reader.workers)
                    self._refuse_used_up(spec, bool(delivery.batches))
                if channel and (before is None or before.start != mark.start):
                    channel.compare(
                        f"{self._finished}/{f'{spec.start.epoch}/from {mark.start}' if before else spec.place}",
                        f"{self._agreement}/{mark.check}",
                        f"from sample {mark.start} on, the stream gives the ranks different samples, or their recipes "
                        "differ, so some samples would be lost and others repeated. build_loader shards the stream, "
                        "so it must not split itself by rank or skip a sample on one, and its shuffling must have "
                        "the same seed on all. For a stream that gives each rank its own part, pass sharded=True",
                    )
                before, ended = mark, delivery.end.ended
                self._finished += ended
                yield delivery
                if ended:
                    return

    def _advise(self, readers: int) -> None:
        if readers >= _MANY_READERS and not self._advised:
            self._advised = True
            warnings.warn(
                f"varlen: this stream is read and measured {readers} times in each epoch, once by each worker of "
                "each rank. With build_loader(..., sharded=True) each sample is read once",
                stacklevel=2,
            )


def _follows(before: BufferMark, after: BufferMark) -> bool:
    """Whether two successive batches come from one reading of the stream: in one buffer, or opening a later one."""
    return before.check == after.check if before.start == after.start else before.start < after.start
