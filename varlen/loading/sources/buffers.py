"""One reader's way through an epoch of a stream, or of a mix of streams: cutting it into blocks, and planning them."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from varlen.errors import SampleError, VarlenError
from varlen.layout.tape import Cutter
from varlen.loading import digests
from varlen.loading.block import Block, SampleBlock
from varlen.loading.plan import BlockPlan
from varlen.loading.position import BufferMark, Position, StreamMark
from varlen.loading.ranks import Reader
from varlen.loading.rows import RowBlock, learned_share
from varlen.loading.sources.cursor import Stream
from varlen.loading.sources.feeds import Feed, Queue, Samples
from varlen.loading.sources.sizing import BufferSizer
from varlen.loading.store import ReadSamples, Store, is_kept
from varlen.sampling.epochs import EpochPlanner
from varlen.sampling.rows import Tape, document_order

_PROBES = 8


def buffer_plans(
    streams: Sequence[Stream], reader: Reader, buffer_size: int | None, start: Position
) -> Generator[BlockPlan, None, None]:
    """The plans of the buffers from the one at `start` on."""
    pipeline, epoch, mark = streams[0].pipeline, start.epoch, start.buffer
    marks = mark.streams if mark else [StreamMark()] * len(streams)
    with ExitStack() as stack:
        feeds = [stack.enter_context(closing(Feed(*each, len(streams), reader, epoch))) for each in zip(streams, marks)]
        buffering = _Buffering(Queue(feeds), reader, buffer_size, start)
        block = buffering.next_block(mark.size if mark else None)
        if mark is None or (block.mark and block.mark.check.startswith(mark.check)):
            yield BlockPlan(block, start, reader.plans_as, pipeline)
            while not block.last:
                yield BlockPlan(block := buffering.next_block(), Position(epoch), reader.plans_as, pipeline)
            return
    if all(each.source is None for each in marks):
        raise VarlenError(
            f"from sample {mark.start} on, the stream does not give what it gave when the state was saved. "
            "Resume with the same data, and give its shuffling a seed"
        )
    # The stream's own state leads elsewhere, so it is read again from its start.
    mark = mark._replace(streams=tuple(each._replace(source=None, skip=0) for each in marks))
    yield from buffer_plans(streams, reader, buffer_size, start._replace(buffer=mark))


class _Buffering:
    """Takes blocks from a queue. It looks a quarter of a buffer ahead, so that the last one takes in a short tail."""

    def __init__(self, queue: Queue, reader: Reader, buffer_size: int | None, start: Position) -> None:
        self._pipeline = pipeline = queue.feeds[0].stream.pipeline
        self._queue, self._part, self._epoch = queue, reader.part, start.epoch
        batching, self._world_size = pipeline.recipe.batching, reader.plans_as.world_size
        if pipeline.train and reader.sharded:
            batching = batching.share(reader.rank, reader.world_size)
        elif not pipeline.train and (batching.batch_size or batching.max_tokens):
            batching = replace(batching, global_batch=None)
        size = buffer_size or pipeline.stream_buffer
        self._batching, self._sizer = batching, BufferSizer(queue, batching, size, not buffer_size, self._world_size)
        self._offset = start.buffer.offset if start.buffer else 0  # see `BufferMark`
        splits_itself = reader.sharded and any(feed.stream.splits_itself for feed in queue.feeds)
        self._needs_fingerprint = splits_itself and start.buffer is None

    def next_block(self, size: int | None = None) -> Block:
        """`size` is that of a buffer that is found again."""
        concat = self._pipeline.concat
        block, used = self._rows(concat.cutter, size) if concat else self._samples_or_pieces(size)
        block.repeated, self._needs_fingerprint = self._queue.pop(used), False
        return block

    def _samples_or_pieces(self, size: int | None) -> tuple[SampleBlock, int]:
        planners: dict[int, EpochPlanner] = {}  # by the samples that the buffer would have

        def count_batches(size: int) -> int:
            samples = self._queue.up_to(size)
            planners[len(samples.indices)] = planner = self._planner(samples, last=False)
            return planner.count * self._world_size

        size = size or self._sizer.choose(count_batches)
        samples, last = self._with_tail(self._queue.up_to(size))
        planner = (not last and planners.get(len(samples.indices))) or self._planner(samples, last)
        count = None if last else self._sizer.global_batches(samples.items)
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
            lengths={name: own for name, own in samples.lengths.items() if not is_kept(self._pipeline.group_of[name])},
            first_pieces=np.cumsum(np.append(np.int64(0), samples.pieces)) if self._pipeline.splitting else None,
            count=count,
        )
        return block, len(samples.indices)

    def _rows(self, cutter: Cutter, size: int | None) -> tuple[RowBlock, int]:
        """A buffer of whole global batches of rows. The document in which it ends begins the next one."""
        pipeline, batching, offset = self._pipeline, self._batching, self._offset
        size, documents = self._sizer.rows_and_documents(cutter, offset, size, pipeline.train)
        samples, last = self._with_tail(self._queue.up_to(documents))
        lengths = samples.lengths[batching.by[0]]
        key = [*self._key, self._epoch] if pipeline.train and batching.shuffle else None
        laid = np.arange(len(lengths))
        laid[1:-1] = laid[1:-1][document_order(len(laid[1:-1]), key)]
        tape = Tape.of(cutter, laid, lengths.take, key)
        rows = cutter.count_rows(tape.bounds[-1] - offset) if last else size
        block = RowBlock(
            **self._common(samples, size, last),
            tape=replace(tape, origins=[offset], counts=[rows]),
            lengths=lengths.take,
            learned=learned_share(pipeline, lengths, samples.items.terms),
            batching=batching,
            world_size=self._world_size,
        )
        self._offset = 0 if last else offset + size * cutter.width - int(tape.bounds[-2])
        return block, len(lengths) if last else len(lengths) - 1

    def _with_tail(self, samples: Samples) -> tuple[Samples, bool]:
        """The samples, with all that follow if those are few; and whether the epoch ends with them."""
        wanted = len(samples.indices) + int(np.count_nonzero(samples.kept)) // 4 + 1
        last = (count := self._queue.look(samples=wanted)) < wanted
        return self._queue.first(count) if last else samples, last

    def _common(self, samples: Samples, size: int, last: bool) -> dict[str, Any]:
        """The attributes of a `Block`."""
        feeds, store, kept, fingerprint = self._queue.feeds, Store(self._pipeline), samples.reasons == 0, None
        chunks = [chunk for feed in feeds for chunk in feed.chunks]
        indices = [index for chunk in chunks for index in chunk.indices]
        store.keep(indices, ReadSamples.join([chunk.read for chunk in chunks]))
        probes = samples.indices[kept][-_PROBES:].tolist()
        # The check changes if a sample is missing or out of place. Where all have one length, it takes their values.
        check = digests.of_arrays([~kept, *samples.lengths.values()])
        if probes and not any(np.ptp(each[kept]) for each in samples.lengths.values()):
            check += digests.of_beginnings([_tensor_values(store, index) for index in probes], floats=False)
        if self._needs_fingerprint:  # samples that are all alike tell nothing
            contents = [digests.of_beginnings(store.everything(index), floats=True) for index in probes]
            fingerprint = digests.of_json([check, contents]) if len(set(contents)) > 1 else None
        return {
            "store": store,
            "rejected": samples.reasons[~kept].tobytes(),
            "indices": samples.indices,
            "mark": BufferMark(tuple(feed.mark for feed in feeds), size, check, self._offset),
            "last": last,
            "fingerprint": fingerprint,
        }

    @property
    def _key(self) -> list[int]:
        start = sum(feed.start for feed in self._queue.feeds)
        return [self._pipeline.recipe.seed, start, *([self._part] if self._part else [])]

    def _planner(self, samples: Samples, last: bool) -> EpochPlanner:
        batching, key, train = self._batching, self._key, self._pipeline.train
        # Only the epoch's remainder is dropped, unless the ranks must have batches of one size.
        sizes_vary = batching.global_batch or not batching.batch_size or (batching.max_tokens and not batching.pack)
        if sizes_vary and not last:
            batching = replace(batching, drop_last=False)
        try:
            return EpochPlanner(
                batching, samples.items, key, self._world_size, train=train, trials=[self._epoch], offset=key[1]
            )
        except SampleError as error:  # the planner counts samples through the buffer
            index = samples.indices[(error.index or 0) - key[1]]
            raise SampleError(error.cause, error.reason, error.field, index=int(index)) from None


def _tensor_values(store: Store, index: int) -> list[object]:
    """A sample's values in the fields that become tensors."""
    work = store.read([index], 0)
    groups = [work.groups[group.name] for group in store.pipeline.groups if group.leader.field.dtype]
    return [list(column.values) for rows in groups for column in rows.columns]
