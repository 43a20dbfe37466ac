"""A stream of which each reader reads only its own part, so that a sample is read once in the whole job."""

from __future__ import annotations

import warnings
from collections.abc import Generator
from contextlib import closing

import numpy as np

from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading import digests
from varlen.loading.channel import Channel, Exchange, RankError
from varlen.loading.lengths import count_reasons
from varlen.loading.plan import Delivery
from varlen.loading.position import Position, ShardPosition
from varlen.loading.ranks import Ranks, has_group
from varlen.loading.sources import hugging_face
from varlen.loading.sources.base import PassSpec
from varlen.loading.sources.rank_part import RankPart, is_uneven_written
from varlen.loading.sources.stream import StreamSource
from varlen.loading.workers import Run

_MOST_REPEATED = 0.05  # of an epoch's batches, unless `uneven: repeat` is written in the recipe


class ShardedStream(StreamSource):
    """Hands over this rank's batches, and then repeats or empty ones, until the ranks agree that the epoch is over."""

    kind = "sharded stream"

    def __init__(self, pipeline: Pipeline, stream: object, ranks: Ranks, buffer_size: int | None, workers: int) -> None:
        super().__init__(pipeline, stream, ranks, buffer_size, sharded=True)
        self._readers = max(workers, 1)

    def deliveries(self, spec: PassSpec, run: Run, channel: Channel | None) -> Generator[Delivery, None, None]:
        self._check(spec.start)
        self._check_streams(spec, channel)
        epoch, name = spec.start.epoch, f"{self._finished}/{spec.place}"
        shard = spec.start.shard or ShardPosition(*spec.rank, (Position(epoch),) * self._readers)
        with closing(RankPart(self.pipeline, spec, shard, run, channel, f"{self._finished}/{epoch}")) as part:
            self._refuse_used_up(spec, part.batches_left > 0)
            if channel:
                self._meet(channel, part, name)
            exchange = Exchange(channel, f"{name}/end", 2) if channel else None
            end = _EpochEnd(self.pipeline, part, exchange, spec.rank.world_size)
            # While some rank has not come, this may be one rank's look at the first batch, which must not hang.
            is_alone = bool(channel and not channel.everyone_came and part.batches_left)
            end.tell()
            goes_on = is_alone or end.goes_on()
            if not goes_on:
                yield self._last(part.nothing(), end)
            while goes_on:
                delivery = part.take()
                end.tell()
                if is_alone:
                    yield delivery
                    delivery, is_alone = part.nothing(), False
                goes_on = end.goes_on()
                yield delivery if goes_on else self._last(delivery, end)

    def _last(self, delivery: Delivery, end: _EpochEnd) -> Delivery:
        self._finished += 1
        delivery.positions[-1] = delivery.end._replace(ended=True)
        delivery.repeated, delivery.dropped = end.repeated, end.dropped
        return delivery

    def _meet(self, channel: Channel, part: RankPart, name: str) -> None:
        if self.pipeline.train and not (part.position.taken or part.batches_left):
            cause = "Store the data in at least as many shards as there are ranks, or leave out sharded=True"
            if part.items_left:
                cause = f"drop_last drops its {part.items_left} samples. Remove drop_last, or use smaller batches"
            elif reasons := count_reasons(np.frombuffer(part.nothing().rejected, np.uint8)):
                cause = f"The recipe rejects all its samples: {reasons}. Raise length.max or fix the data"
            raise channel.fail(
                f"the sharded stream gives rank {channel.rank} of {channel.world_size} no batch. {cause}"
            )
        streams = filter(hugging_face.is_hugging_face, (each.data for each in self.job.streams))
        channel.compare(
            name,
            f"{self._agreement}/{digests.of_json(list(map(hugging_face.shuffle_seeds, streams)))}",
            "the ranks have different recipes, or shuffle the stream with different seeds, so their parts of it "
            "would overlap. Give every rank the same recipe, and the same seed in the stream's shuffle()",
        )

    def _check(self, position: Position) -> None:
        if (shard := position.shard) is None:  # between epochs a state suits any rank
            return
        rank, world_size = self.ranks.current()
        if (shard.rank, shard.world_size, len(shard.readers)) != (rank, world_size, self._readers):
            raise VarlenError(
                "in the middle of an epoch, a sharded stream resumes only with as many ranks and workers, and each "
                f"rank with its own state. This state is of rank {shard.rank} of {shard.world_size} with "
                f"{len(shard.readers)} workers, and the loader is rank {rank} of {world_size} with {self._readers}. "
                "Save and load a state on each rank, or leave the state out and call set_epoch to start an epoch"
            )

    def _check_streams(self, spec: PassSpec, channel: Channel | None) -> None:
        world_size = spec.rank.world_size
        if self.pipeline.train and world_size > 1 and not (channel or has_group(world_size)):
            raise VarlenError(
                f"sharded=True needs a torch.distributed process group of {world_size} ranks to train, or the ranks "
                "would end the epoch at different batches. Call init_process_group first, or leave out sharded=True"
            )
        for stream in filter(hugging_face.is_hugging_face, (each.data for each in self.job.streams)):
            hugging_face.check_split(stream, spec.rank)
            if world_size * self._readers > 1 and not hugging_face.is_rowwise(stream):
                warnings.warn(
                    "varlen: this stream has an operation that would give other rows on a part of its shards, such as "
                    "take, skip, add_column or interleave_datasets. So every worker reads all rows and keeps its own, "
                    "which is slow. To read each row once, select whole files, or use filter or batching.mix",
                    stacklevel=2,
                )


class _EpochEnd:
    """How the ranks agree whether there is a batch after the one that they are about to hand over.

    They tell each other how many more of their own they know of, and ask again only when the fewest are used up.

    Attributes:
        repeated, dropped: over all ranks, the samples that were repeated or left out to end together.
    """

    def __init__(self, pipeline: Pipeline, part: RankPart, exchange: Exchange | None, world_size: int) -> None:
        batching = pipeline.recipe.batching
        self._part, self._exchange, self._world_size = part, exchange, world_size
        self._uneven = batching.uneven if pipeline.train else "repeat"
        self._stops_early = pipeline.train and (batching.drop_last or batching.uneven in ("drop", "raise"))
        self._limits_repeats = pipeline.train and not (
            is_uneven_written(pipeline) or batching.mix or batching.global_batch
        )
        self._sure = 0  # the batches that every rank is known to have
        self._repeats = 0  # this rank's batches since it ran out
        self.repeated = self.dropped = 0

    def tell(self) -> None:
        part, own = self._part, self._part.position
        self._repeats += own.lap > 0
        # Parts that are as even as can be still differ by a batch, so a rank's first repeat is not held against it.
        excess = max(self._repeats - 1, 0)
        self._own = [min(part.batches_left, 1), own.repeated, own.dropped + part.items_left, excess, -part.batches_left]
        self._sure = max(self._sure - 1, 0)
        if self._exchange and not self._sure:
            self._exchange.tell(*self._own)

    def goes_on(self) -> bool:
        if self._sure:
            return True
        sums, maxima = self._exchange.result() if self._exchange else (self._own, self._own)
        ranks = self._world_size if self._exchange else 1
        having, self.repeated, self.dropped, excess, _ = sums
        taken = self._part.position.taken
        self._sure = 0 if self._exchange and self._exchange.is_early else -maxima[-1]
        if self._uneven == "raise" and 0 < having < ranks:
            raise RankError(
                f"batching.uneven is raise, and {ranks - having} of {ranks} ranks have run out of the sharded stream "
                f"after {taken} batches. Set uneven to repeat or drop"
            )
        if self._limits_repeats and excess > _MOST_REPEATED * taken * ranks:
            raise RankError(
                f"the ranks' parts of the sharded stream are uneven: after {taken} batches, {self.repeated} samples "
                "have been repeated to keep the ranks in step. Store the data in more shards of like size, or set "
                "batching.uneven to repeat, which allows this, or to drop, which ends the epoch with the shortest part"
            )
        return having == ranks if self._stops_early else having > 0
