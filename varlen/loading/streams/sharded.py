"""A stream of which each reader reads only its own part, so that a sample is read once in the whole job."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing

from torch.utils.data import IterableDataset

from varlen.batch import Batch
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading import digests
from varlen.loading.batch_source import Run
from varlen.loading.channel import Channel
from varlen.loading.ranks import Rank, Ranks
from varlen.loading.streams import hugging_face
from varlen.loading.streams.base import StreamSource
from varlen.loading.streams.ending import EpochEnd, LongestPart, ShortestPart, Totals
from varlen.loading.streams.rank_part import RankPart
from varlen.loading.streams.readers import RankReaders, ReaderBatch, ReaderTask, ShardedJob
from varlen.sampling.progress import Position, ReaderPosition, ShardPosition
from varlen.sampling.rank_epoch import StepRecord
from varlen.sampling.state import SHARDED

# Each channel's latest agreement. What a rank has said in a pass that it gave up must not be counted again.
_ENDS: dict[Channel, EpochEnd] = {}


class ShardedStream(StreamSource[ReaderTask, ReaderBatch | None]):
    """Hands over this rank's batches, and then repeats or empty ones, until the ranks agree that the epoch is over."""

    kind = SHARDED

    def __init__(
        self, pipeline: Pipeline, stream: IterableDataset[object], ranks: Ranks, buffer_size: int | None, workers: int
    ) -> None:
        super().__init__(ShardedJob(pipeline, stream), ranks, buffer_size)
        self._readers = max(workers, 1)

    def batches(
        self, start: Position, run: Run[ReaderTask, ReaderBatch | None]
    ) -> Iterator[tuple[Batch | None, StepRecord]]:
        with self._new_pass(start) as (spec, channel):
            self._check(start)
            self._check_stream(spec.rank, channel)
            shard = start.shard or ShardPosition(spec.rank.rank, (ReaderPosition(),) * self._readers)
            with closing(RankReaders(spec, shard, run)) as readers:
                part = RankPart(self._pipeline, readers, start.epoch, channel, f"{self._finished}/{start.epoch}")
                yield from self._until_all_end(part, start, spec.rank.world_size, channel)

    def _until_all_end(
        self, part: RankPart, start: Position, world_size: int, channel: Channel | None
    ) -> Iterator[tuple[Batch | None, StepRecord]]:
        taken = start.history[0][1] if start.history else 0
        end = self._meet(channel, start.epoch, taken, part) if channel else None

        def has_next(wait: bool = True) -> bool:
            if end is None:
                return part.batches_left > 0
            end.tell(taken, taken + part.batches_left)
            return end.has_batch(taken) if wait else True

        # While some rank has not come, the first batch is handed over without waiting: it may be one rank's look.
        wait_later = bool(channel and not channel.everyone_came)
        goes_on = part.batches_left > 0 or has_next()
        while True:
            batch = part.take() if goes_on else None
            taken += goes_on
            goes_on = goes_on and has_next(wait=not wait_later)
            totals = Totals(0, 0) if goes_on else self._finish(part, end, world_size)
            position = Position(start.epoch, ((world_size, taken),), not goes_on, shard=part.position)
            yield batch, StepRecord(position, part.take_rejected(), *totals)
            if not goes_on:
                return
            if wait_later:
                wait_later, goes_on = False, has_next()

    def _meet(self, channel: Channel, epoch: int, taken: int, part: RankPart) -> EpochEnd:
        batching, stream = self._pipeline.recipe.batching, self.job.dataset
        if self._pipeline.train and not (taken or part.batches_left):
            raise channel.fail(
                f"the sharded stream gives rank {channel.rank} of {channel.world_size} no batch, so it has none to "
                "repeat. Store the data in at least as many shards as there are ranks, or leave out sharded=True"
            )
        name = f"{self._finished}/{epoch}"
        split_here = hugging_face.is_hugging_face(stream) and hugging_face.shuffle_seeds(stream)
        channel.compare(
            f"{name}/{taken}",
            f"{self._identity.recipe}/{digests.of_json(split_here or None)}",
            "the ranks have different recipes, or shuffle the stream with different seeds, so their parts of it "
            "would overlap. Give every rank the same recipe, and the same seed in the stream's shuffle()",
        )
        name += f"/{self._identity.recipe}"
        if channel not in _ENDS or _ENDS[channel].name != name:
            if self._pipeline.train and (batching.drop_last or batching.uneven != "repeat"):
                _ENDS[channel] = ShortestPart(channel, name, strict=batching.uneven == "raise")
            else:
                _ENDS[channel] = LongestPart(channel, name)
        return _ENDS[channel]

    def _finish(self, part: RankPart, end: EpochEnd | None, world_size: int) -> Totals:
        self._finished += 1
        own = Totals(part.position.repeated, part.position.dropped + part.items_left)
        totals = end.totals(own) if end else own
        batching = self._pipeline.recipe.batching
        if totals.repeated or (totals.dropped and not batching.drop_last):
            what = f"{totals.repeated} samples are repeated"
            warnings.warn(
                f"batching.uneven is {batching.uneven}: to give {world_size} ranks the same number of batches, "
                f"{what if totals.repeated else f'at least {totals.dropped} samples are dropped'}. "
                "More shards, of like size, would make that fewer",
                stacklevel=2,
            )
        return totals

    def _check(self, position: Position) -> None:
        if position.ended or position.shard is None:  # between epochs a state suits any rank
            return
        saved = position.shard.rank, position.history[0][0], len(position.shard.readers)
        now = *self._ranks.current(), self._readers
        if saved != now:
            raise VarlenError(
                "the state of a sharded stream belongs to one rank, and resumes with as many ranks and workers. This "
                "one is of rank {} of {} with {} readers, and the loader is rank {} of {} with {}. ".format(
                    *saved, *now
                )
                + "Save a state on each rank and load each one's own, or call set_epoch to start an epoch afresh"
            )

    def _check_stream(self, rank: Rank, channel: Channel | None) -> None:
        stream = self.job.dataset
        if rank.world_size > 1 and channel is None:
            warnings.warn(
                f"varlen: torch.distributed has no process group of {rank.world_size} ranks, so this rank gives its "
                "own part of the sharded stream, and others may give more batches or fewer",
                stacklevel=2,
            )
        if hugging_face.is_hugging_face(stream):
            hugging_face.check_split(stream, rank)
            if rank.world_size * self._readers > 1 and hugging_face.counts_rows(stream):
                warnings.warn(
                    "varlen: take and skip count rows across shards, so this stream is split by rows, and each "
                    "reader reads past the others'. To read each row once, select whole files, or use filter",
                    stacklevel=2,
                )
