"""Cutting a stream, or several that are merged, into blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError, VarlenError
from varlen.layout.tape import Cutter
from varlen.loading import digests
from varlen.loading.block import Block, SampleBlock
from varlen.loading.position import BufferMark
from varlen.loading.rows import RowBlock, learned_share
from varlen.loading.sources.feeds import Chunk, Feed
from varlen.loading.sources.sizing import BufferSizer
from varlen.loading.store import ReadSamples, Store, is_kept
from varlen.loading.workers import chunk_size
from varlen.sampling.batches import ranges
from varlen.sampling.epochs import EpochPlanner
from varlen.sampling.items import Items
from varlen.sampling.rows import Tape, document_order, rows_per_step

_PROBES = 8


@dataclass
class Buffering:
    """Makes one reader's blocks in one epoch. It reads a quarter of a buffer ahead, so that the last takes in a tail.

    Attributes:
        reader: for a sharded stream, this reader's number in the job.
        offset: under `packing: concat`, the tokens of the next buffer's first sample that were in the buffer before.
        needs_fingerprint: whether the next block gets one.
    """

    pipeline: Pipeline
    feeds: Sequence[Feed]
    sizer: BufferSizer
    epoch: int
    reader: int
    offset: int
    needs_fingerprint: bool

    def next_block(self, size: int | None = None) -> Block:
        """`size` is that of a buffer that is found again."""
        concat = self.pipeline.concat
        block, used = self._rows(concat.cutter, size) if concat else self._samples_or_pieces(size)
        for feed, count in zip(self.feeds, used.counts):
            block.repeated += feed.repeats_in(count)
            feed.consume(count)
        self.needs_fingerprint = False
        return block

    def _samples_or_pieces(self, size: int | None) -> tuple[SampleBlock, Samples]:
        planners: dict[int, EpochPlanner] = {}  # by the samples that the buffer would have

        def count_batches(size: int) -> int:
            samples = self._samples(size)
            planners[len(samples.order)] = planner = self._planner(samples, last=False)
            return planner.count * self.sizer.world_size

        size = size or self.sizer.choose(lambda size: self._samples(size).items, count_batches)
        samples, last = self._with_tail(self._samples(size))
        planner = (not last and planners.get(len(samples.order))) or self._planner(samples, last)
        count = None if last else self.sizer.count(samples.items)
        if not (last or planner.count or count):
            raise VarlenError(
                f"a buffer of {len(samples.items)} samples does not give every rank a full batch, so "
                "batching.drop_last would drop the whole stream. Raise buffer_size"
            )
        block = SampleBlock(
            **self._common(samples, size, last),
            items=samples.items,
            planner=planner,
            key=self._key,
            lengths={name: own for name, own in samples.lengths.items() if not is_kept(self.pipeline.group_of[name])},
            first_pieces=np.cumsum(np.append(0, samples.pieces)) if self.pipeline.splitting else None,
            count=count,
        )
        return block, samples

    def _rows(self, cutter: Cutter, size: int | None) -> tuple[RowBlock, Samples]:
        """A buffer of whole global batches of rows. The document in which it ends begins the next one."""
        pipeline, batching, offset = self.pipeline, self.sizer.batching, self.offset

        def ends_of(samples: Samples) -> np.ndarray:
            return np.cumsum(cutter.places(samples.lengths[batching.by[0]])) - offset

        ends = ends_of(samples := self._samples(count := self.sizer.size))
        if size is None:  # it takes all of its first document, so that each buffer begins at a later sample
            unit = rows_per_step(batching, self.sizer.world_size, pipeline.train)
            steps = ends // (unit * cutter.width)
            size = unit * int(max(steps[-1], steps[0] + 1)) if len(ends) else unit
        places = size * cutter.width
        while np.count_nonzero(samples.is_kept) >= count and ends[-1] <= places:
            count = min(int(count * places / max(ends[-1], 1)) + 16, 2 * count)
            ends = ends_of(samples := self._samples(count))
        samples, last = self._with_tail(Samples(self.feeds, samples.order[: ends.searchsorted(places, "right") + 1]))

        lengths = samples.lengths[batching.by[0]]
        key = [*self._key, self.epoch] if pipeline.train and batching.shuffle else None
        laid = np.arange(len(lengths))
        laid[1:-1] = laid[1:-1][document_order(len(laid[1:-1]), key)]
        tape = Tape.of(cutter, laid, lengths.take, key)
        block = RowBlock(
            **self._common(samples, size, last),
            tape=replace(
                tape, origins=[offset], counts=[cutter.count_rows(tape.bounds[-1] - offset) if last else size]
            ),
            lengths=lengths.take,
            learned=learned_share(pipeline, lengths, samples.items.terms),
            batching=batching,
            world_size=self.sizer.world_size,
        )
        self.offset = 0 if last else offset + places - int(tape.bounds[-2])
        return block, samples if last else Samples(self.feeds, samples.order[:-1])

    def _with_tail(self, samples: Samples) -> tuple[Samples, bool]:
        """The samples, with all that follow if those are few; and whether the epoch ends with them."""
        wanted = len(samples.order) + int(np.count_nonzero(samples.is_kept)) // 4 + 1
        last = len(order := self._merged(samples=wanted)) < wanted
        return Samples(self.feeds, order) if last else samples, last

    def _common(self, samples: Samples, size: int, last: bool) -> dict[str, Any]:
        """The attributes of a `Block`."""
        store, lengths, fingerprint = Store(self.pipeline), samples.lengths.values(), None
        kept = np.concatenate([chunk.indices[chunk.measured.reasons == 0] for chunk in samples.chunks])
        store.keep(kept.tolist(), ReadSamples.join([chunk.read for chunk in samples.chunks]))
        probes = samples.indices[samples.is_kept][-_PROBES:].tolist()
        # The check changes if a sample is missing or out of place. Where all have one length, it takes their values.
        check = digests.of_arrays([~samples.is_kept, *lengths])
        if probes and not any(np.ptp(each[samples.is_kept]) for each in lengths):
            check += digests.of_beginnings([_tensor_values(store, index) for index in probes], floats=False)
        if self.needs_fingerprint:  # samples that are all alike tell nothing
            contents = [digests.of_beginnings(store.everything(index), floats=True) for index in probes]
            fingerprint = digests.of_json([check, contents]) if len(set(contents)) > 1 else None
        return {
            "store": store,
            "rejected": samples.reasons[~samples.is_kept].tobytes(),
            "indices": samples.indices,
            "mark": BufferMark(tuple(feed.mark for feed in self.feeds), size, check, self.offset),
            "last": last,
            "fingerprint": fingerprint,
        }

    @property
    def _key(self) -> list[int]:
        start = sum(feed.start for feed in self.feeds)
        return [self.pipeline.recipe.seed, start, *([self.reader] if self.reader else [])]

    def _planner(self, samples: Samples, last: bool) -> EpochPlanner:
        batching, key, train = self.sizer.batching, self._key, self.pipeline.train
        # Only the epoch's remainder is dropped, unless the ranks must have batches of one size.
        if not last and (
            batching.global_batch or not batching.batch_size or (batching.max_tokens and not batching.pack)
        ):
            batching = replace(batching, drop_last=False)
        try:
            return EpochPlanner(
                batching, samples.items, key, self.sizer.world_size, train=train, trials=[self.epoch], offset=key[1]
            )
        except SampleError as error:  # the planner counts samples through the buffer
            index = samples.indices[(error.index or 0) - key[1]]
            raise SampleError(error.cause, error.reason, error.field, index=int(index)) from None

    def _samples(self, size: int) -> Samples:
        """The next samples, up to the one that brings the kept items to `size`."""
        order = self._merged(items=size)
        filled = np.cumsum(np.concatenate([feed.kept for feed in self.feeds])[order])
        return Samples(self.feeds, order[: int(filled.searchsorted(size)) + 1])

    def _merged(self, items: int = 0, samples: int = 0) -> np.ndarray:
        """The next samples in order, as places among the feeds' samples end to end.

        There are at least so many `samples` and kept `items`, unless the epoch ends before.
        """
        feeds = self.feeds
        while True:
            slowest, end = min(feeds, key=lambda feed: feed.horizon), max(feed.end for feed in feeds)
            times = np.concatenate([feed.times for feed in feeds])
            ready = np.flatnonzero((times < slowest.horizon) & (times <= end))
            kept = int(np.concatenate([feed.kept for feed in feeds])[ready].sum())
            missing = max(items - kept, samples - len(ready))
            if (missing <= 0 or slowest.horizon > end or slowest.horizon == math.inf) and any(
                feed.chunks for feed in feeds
            ):
                return ready[np.argsort(times[ready], kind="stable")]
            wanted = max(missing // len(feeds), sum(map(len, slowest.rejected_run)), 16 * (len(feeds) - 1), 1)
            slowest.read(min(wanted, chunk_size(self.pipeline)))


class Samples:
    """Some of the feeds' first samples, in the `order` that `Buffering._merged` gave."""

    def __init__(self, feeds: Sequence[Feed], order: np.ndarray) -> None:
        self.order = order
        ends = np.cumsum([len(feed.kept) for feed in feeds])
        owners = ends.searchsorted(order, "right")
        self.counts: list[int] = np.bincount(owners, minlength=len(feeds)).tolist()
        self.chunks: list[Chunk] = [chunk for feed in feeds for chunk in feed.chunks]
        # A feed's first chunk may begin with samples that are in an earlier buffer.
        used = np.cumsum([feed.start - feed.chunks[0].mark.start if feed.chunks else 0 for feed in feeds])
        self._places = order + used[owners]
        self.reasons = self._by_sample([chunk.measured.reasons for chunk in self.chunks])
        self.is_kept = self.reasons == 0
        self.indices = self._by_sample([chunk.indices for chunk in self.chunks])
        self.pieces = self._by_sample([chunk.pieces for chunk in self.chunks])

    def _by_sample(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """These samples' values, from an array for each chunk."""
        return np.concatenate(arrays)[self._places]

    @cached_property
    def lengths(self) -> dict[str, np.ndarray]:
        by_field = [chunk.measured.lengths for chunk in self.chunks]
        return {name: self._by_sample([each[name] for each in by_field]) for name in by_field[0]}

    @cached_property
    def items(self) -> Items:
        pieces = np.concatenate([chunk.pieces for chunk in self.chunks])
        own = ranges((np.cumsum(pieces) - pieces)[self._places], self.pieces)
        is_split = self.chunks[0].measured.pieces is not None
        samples = np.repeat(np.arange(len(self.pieces)), self.pieces) if is_split else None
        return replace(Items.join([chunk.items for chunk in self.chunks]).take(own), samples=samples)


def _tensor_values(store: Store, index: int) -> list[object]:
    """A sample's values in the fields that become tensors."""
    work = store.read([index], 0)
    groups = [work.groups[group.name] for group in store.pipeline.groups if group.leader.field.dtype]
    return [list(column.values) for rows in groups for column in rows.columns]
