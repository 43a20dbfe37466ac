"""One reader's way through a stream, or a mix of streams, in one epoch: from cursors to the plans of its blocks."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from varlen._util.draws import mix
from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError, VarlenError
from varlen.loading.block import Block
from varlen.loading.datasets import SampleReader, size_of
from varlen.loading.mixing import in_dataset
from varlen.loading.plan import BlockPlan
from varlen.loading.position import BufferMark, Position, StreamMark
from varlen.loading.ranks import Rank
from varlen.loading.sources import hugging_face
from varlen.loading.sources.buffers import Buffering
from varlen.loading.sources.cursor import Cursor, NamedStream
from varlen.loading.sources.feeds import Feed
from varlen.loading.sources.hugging_face import Reader
from varlen.loading.sources.sizing import BufferSizer
from varlen.loading.workers import chunk_size
from varlen.recipe.batching import Batching
from varlen.sampling.order import hash_order


@dataclass
class Reading:
    """`reader` is None unless the stream is sharded. A sharded reader plans its part as if it were the only rank."""

    pipeline: Pipeline
    streams: list[NamedStream]
    buffer_size: int | None
    start: Position
    rank: Rank
    reader: Reader | None

    def plans(self) -> Generator[BlockPlan, None, None]:
        start, rank = self.start, Rank(0, 1) if self.reader else self.rank
        with closing(self._blocks(start.buffer)) as blocks:
            for block in blocks:
                yield BlockPlan(block, start, rank, self.pipeline)
                start = Position(start.epoch)

    def in_its_stream(self, error: SampleError) -> SampleError:
        """The error with the sample's place in this reader's part of its stream, instead of its index in the job."""
        readers = self.reader.total if self.reader else 1
        place, number = divmod((error.index or 0) // readers, len(self.streams))
        own = type(error)(error.cause, error.reason, error.field, error.position, place)
        return in_dataset(own, name) if (name := self.streams[number].name) else own

    @cached_property
    def _batching(self) -> Batching:
        batching = self.pipeline.recipe.batching
        if not self.pipeline.train:
            return replace(batching, global_batch=None) if batching.batch_size or batching.max_tokens else batching
        return batching.share(*self.rank) if self.reader else batching

    def _blocks(self, mark: BufferMark | None) -> Generator[Block, None, None]:
        """The buffers from the one at `mark` on."""
        pipeline, reader, epoch = self.pipeline, self.reader, self.start.epoch
        size = self.buffer_size or min(each.kind.stream_buffer for each in pipeline.fields.values())
        sizer = BufferSizer(self._batching, size, self.buffer_size is None, 1 if reader else self.rank.world_size)
        number, total = (reader.number, reader.total) if reader else (0, 1)
        marks = mark.streams if mark else [StreamMark()] * len(self.streams)
        with ExitStack() as stack:
            feeds = []
            for at, (stream, own) in enumerate(zip(self.streams, marks)):
                title, open_at = f"the stream {stream.name!r}" if stream.name else "the stream", partial(self._open, at)
                feeds.append(Feed(pipeline, title, open_at, own, at * total + number, len(marks) * total, stream.share))
                stack.callback(feeds[-1].close)
            needs_fingerprint = bool(reader) and mark is None and any(each.splits_itself for each in self.streams)
            buffering = Buffering(pipeline, feeds, sizer, epoch, number, mark.offset if mark else 0, needs_fingerprint)
            block = buffering.next_block(mark.size if mark else None)
            if mark is None or (block.mark and block.mark.check.startswith(mark.check)):
                yield block
                while not block.last:
                    yield (block := buffering.next_block())
                return
        if all(each.source is None for each in mark.streams):
            raise VarlenError(
                f"from sample {mark.start} on, the stream does not give what it gave when the state was saved. "
                "Resume with the same data, and give its shuffling a seed"
            )
        # The stream's own state leads elsewhere, so it is read again from its start.
        yield from self._blocks(mark._replace(streams=tuple(each._replace(source=None, skip=0) for each in marks)))

    def _open(self, number: int, mark: StreamMark) -> Cursor:
        """A cursor over one stream, or the reader's part of it, in the order of this epoch and lap."""
        pipeline, reader, stream = self.pipeline, self.reader, self.streams[number]
        data, epoch, chunk = stream.data, self.start.epoch, chunk_size(pipeline)
        turn: int | None = mix(epoch, mark.lap) >> 34 if mark.lap else epoch  # the epoch to shuffle it for
        if not (pipeline.train and pipeline.recipe.batching.shuffle):
            turn = None
        if stream.splits_itself:
            _set_epoch(data, turn)
            return Cursor(stream, data, mark, reader)
        if not isinstance(data, IterableDataset):
            size = size_of(data)
            order = np.arange(size) if turn is None else hash_order(size, pipeline.recipe.seed, turn, number)
            if reader:  # in training, a data set that is too small for all readers is repeated
                order = order[reader.number % (size or 1) if pipeline.train else reader.number :: reader.total]
            chunks = (order[at : at + chunk].tolist() for at in range(mark.start - mark.lap_start, len(order), chunk))
            return Cursor(stream, chain.from_iterable(map(SampleReader(data).fetch, chunks)), mark, reader)
        turn = turn if hugging_face.is_rowwise(data, interleaved=True) else None
        if reader is None:
            part = hugging_face.whole(data, self.rank.world_size)
        else:
            deal = [pipeline.recipe.seed, epoch] if epoch and turn is not None else None
            part = hugging_face.part(data, reader, deal, every_worker=stream.share is not None)
        if part is None:
            return Cursor(stream, (), mark, reader)
        part.set_epoch(stream.data.epoch if turn is None else turn)
        return Cursor(stream, part, mark, reader, None if hugging_face.format_shows(data, pipeline) else chunk)


def _set_epoch(stream: Any, epoch: int | None) -> None:
    if epoch is not None and hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)
    # WebDataset's detshuffle counts the passes in its own process, so a new worker would count from 0 again.
    for stage in stream.pipeline if type(stream).__module__.startswith("webdataset.") else ():
        if type(stage).__name__ == "detshuffle":
            stage.epoch = (epoch or 0) - 1
