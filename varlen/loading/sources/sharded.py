"""A stream of which each reader reads only its own part, so that a sample is read once in the whole job."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import repeat

from varlen.batch import as_filler
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading import digests
from varlen.loading.channel import Channel, Exchange, RankError
from varlen.loading.lengths import count_reasons
from varlen.loading.plan import Delivery, ReaderStatus
from varlen.loading.position import Place, Position, ShardPosition
from varlen.loading.ranks import Ranks, has_group
from varlen.loading.sources import hugging_face
from varlen.loading.sources.base import PassSpec
from varlen.loading.sources.stream import ReaderTask, StreamSource
from varlen.loading.workers import Run

_MOST_REPEATED = 0.05  # of an epoch's batches, unless `uneven: repeat` is written in the recipe


class ShardedStream(StreamSource):
    """Hands over this rank's batches, and then repeats or empty ones, until the ranks agree that the epoch is over."""

    kind = "sharded stream"
    sharded = True

    def __init__(self, pipeline: Pipeline, stream: object, ranks: Ranks, buffer_size: int | None, workers: int) -> None:
        super().__init__(pipeline, stream, ranks, buffer_size)
        self._readers = max(workers, 1)
        self._from_datasets = [each.data for each in self.job.streams if hugging_face.is_hugging_face(each.data)]

    def deliveries(self, spec: PassSpec, run: Run, channel: Channel | None) -> Generator[Delivery, None, None]:
        self._check(spec.start)
        self._check_streams(spec, channel)
        epoch, name = spec.start.epoch, f"{self._finished}/{spec.place}"
        shard = spec.start.shard or ShardPosition(*spec.rank, (Position(epoch),) * self._readers)
        with closing(_RankPart(self.pipeline, spec, shard, run, channel, f"{self._finished}/{epoch}")) as part:
            self._refuse_used_up(spec, part.batches_left > 0)
            if channel:
                self._meet(channel, part, name)
            exchange = Exchange(channel, f"{name}/end", 2) if channel else None
            # While some rank has not come, this may be one rank's look at the first batch, which must not hang.
            is_alone = bool(channel and not channel.everyone_came and part.batches_left)
            for delivery in _EpochEnd(self.pipeline, part, exchange).deliveries(is_alone):
                self._finished += delivery.end.ended
                yield delivery

    def _meet(self, channel: Channel, part: _RankPart, name: str) -> None:
        if self.pipeline.train and not (part.position.taken or part.batches_left):
            cause = "Store the data in at least as many shards as there are ranks, or leave out sharded=True"
            if part.items_left:
                cause = f"drop_last drops its {part.items_left} samples. Remove drop_last, or use smaller batches"
            elif reasons := count_reasons(part.nothing().rejected):
                cause = f"The recipe rejects all its samples: {reasons}. Raise length.max or fix the data"
            raise channel.fail(
                f"the sharded stream gives rank {channel.rank} of {channel.world_size} no batch. {cause}"
            )
        channel.compare(
            name,
            f"{self._agreement}/{digests.of_json(list(map(hugging_face.shuffle_seeds, self._from_datasets)))}",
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
        if world_size * self._readers > 1 and not all(map(hugging_face.is_rowwise, self._from_datasets)):
            warnings.warn(
                "varlen: this stream has an operation that would give other rows on a part of its shards, such as "
                "take, skip, add_column or interleave_datasets. So every worker reads all rows and keeps its own, "
                "which is slow. To read each row once, select whole files, or use filter or batching.mix",
                stacklevel=2,
            )


class _EpochEnd:
    """How the ranks agree whether there is a batch after the one that they are about to hand over.

    They tell each other how many more of their own they know of, and ask again only when the fewest are used up.
    """

    def __init__(self, pipeline: Pipeline, part: _RankPart, exchange: Exchange | None) -> None:
        batching = pipeline.recipe.batching
        self._part, self._exchange = part, exchange
        self._uneven = batching.uneven if pipeline.train else "repeat"
        self._stops_early = pipeline.train and (batching.drop_last or batching.uneven in ("drop", "raise"))
        self._limits_repeats = pipeline.train and not (
            _is_uneven_written(pipeline) or batching.mix or batching.global_batch
        )
        self._sure = 0  # the batches that every rank is known to have
        self._repeats = 0  # this rank's batches since it ran out
        self._repeated = self._dropped = 0  # over all ranks, the samples that are repeated or left out to end together

    def deliveries(self, is_alone: bool) -> Iterator[Delivery]:
        """A rank that `is_alone` hands over its first batch before it asks."""
        self._tell()
        delivery = None
        while is_alone or self._goes_on():
            if delivery:
                yield delivery
            delivery = self._part.take()
            self._tell()
            if is_alone:
                yield delivery
                delivery, is_alone = self._part.nothing(), False
        last = delivery or self._part.nothing()
        last.positions[-1], last.repeated, last.dropped = (
            last.end.resolve()._replace(ended=True),
            self._repeated,
            self._dropped,
        )
        yield last

    def _tell(self) -> None:
        part, own = self._part, self._part.position
        self._repeats += own.lap > 0
        # Parts that are as even as can be still differ by a batch, so a rank's first repeat is not held against it.
        excess = max(self._repeats - 1, 0)
        self._own = [min(part.batches_left, 1), own.repeated, own.dropped + part.items_left, excess, -part.batches_left]
        self._sure = max(self._sure - 1, 0)
        if self._exchange and not self._sure:
            self._exchange.tell(*self._own)

    def _goes_on(self) -> bool:
        if self._sure:
            return True
        sums, maxima = self._exchange.result() if self._exchange else (self._own, self._own)
        ranks = self._exchange.channel.world_size if self._exchange else 1
        having, self._repeated, self._dropped, excess, _ = sums
        taken = self._part.position.taken
        self._sure = 0 if self._exchange and self._exchange.is_early else -maxima[-1]
        if self._uneven == "raise" and 0 < having < ranks:
            raise RankError(
                f"batching.uneven is raise, and {ranks - having} of {ranks} ranks have run out of the sharded stream "
                f"after {taken} batches. Set uneven to repeat or drop"
            )
        if self._limits_repeats and excess > _MOST_REPEATED * taken * ranks:
            raise RankError(
                f"the ranks' parts of the sharded stream are uneven: after {taken} batches, {self._repeated} samples "
                "have been repeated to keep the ranks in step. Store the data in more shards of like size, or set "
                "batching.uneven to repeat, which allows this, or to drop, which ends the epoch with the shortest part"
            )
        return having == ranks if self._stops_early else having > 0


class _RankPart:
    """A global batch from each of the rank's readers in turn and, after them, what it fills the epoch with.

    It reads one of its own ahead. A *lap* is one time through the rank's part.

    Attributes:
        position: just after the global batch that was taken last.
    """

    def __init__(
        self, pipeline: Pipeline, spec: PassSpec, start: ShardPosition, run: Run, channel: Channel | None, name: str
    ) -> None:
        self._pipeline, self._epoch, self._channel, self._name = pipeline, spec.start.epoch, channel, name
        self.position = self._read_to = start
        # A global batch may be short of one rank's share, so then nothing is repeated unless that was asked for.
        self._fills = bool(pipeline.recipe.batching.global_batch) and not _is_uneven_written(pipeline)
        self._latest: dict[int, ReaderStatus] = {}  # by worker
        self._rejected = b""
        self._fingerprints: set[str] = set()
        self._answers = run(self._tasks(spec, start))
        self._ahead = None if start.lap else self._next()

    def close(self) -> None:
        self._answers.close()

    @property
    def batches_left(self) -> int:
        """How many more of its own the rank is known to have. If it is 0, there are none."""
        return 0 if self._ahead is None else 1 + sum(each.batches_left for each in self._latest.values())

    @property
    def items_left(self) -> int:
        """The samples that are read and not yet taken."""
        dropped = self._read_to.dropped - self.position.dropped
        if self._ahead is None:
            return dropped
        ahead = sum(batch.size for batch in self._ahead.batches)
        return dropped + ahead + sum(each.items_left for each in self._latest.values())

    def nothing(self) -> Delivery:
        """A delivery without a batch, which counts the rejections that no other has."""
        rejected, self._rejected = self._rejected, b""
        return Delivery([], [Position(self._epoch, shard=self.position)], rejected=rejected)

    def take(self) -> Delivery:
        before, own = self.position, self._ahead
        if own is None and not self._pipeline.train:
            self.position = before._replace(taken=before.taken + 1)
            empty = self._pipeline.collate([], indices=[], epoch=self._epoch, report=[])
            return replace(self.nothing(), batches=[empty])
        if own is None:
            own = self._next() or self._next_lap()
            if self._fills:
                own.batches, own.positions, own.skip = [as_filler(own.batches[0])], [own.end], 0
            repeats = sum(batch.size for batch in own.batches)
            self._read_to = self._read_to._replace(repeated=self._read_to.repeated + repeats)
        self.position = after = self._read_to._replace(taken=before.taken + 1)
        # Within a global batch, it is still the same reader's turn.
        within = after._replace(taken=before.taken, turn=own.reader.worker, repeated=before.repeated)
        shards = [_with_reader(within, within.turn, each) for each in own.positions[:-1] if each] + [after]
        own.positions = [Position(self._epoch, shard=shard) for shard in shards]
        self._ahead = None if after.lap else self._next()
        own.rejected = (b"" if after.lap else own.rejected) + self.nothing().rejected
        own.repeated = own.dropped = 0
        return own

    def _next(self) -> Delivery | None:
        """The next delivery with a batch in this lap, or None at its end."""
        while not all(reader.ended for reader in self._read_to.readers):
            delivery: Delivery = next(filter(None, self._answers))
            worker, workers, *_, fingerprint = delivery.reader
            shard = _with_reader(self._read_to, worker, delivery.end)._replace(turn=(worker + 1) % workers)
            if not shard.lap:
                repeated, dropped = shard.repeated + delivery.repeated, shard.dropped + delivery.dropped
                shard, self._latest[worker] = shard._replace(repeated=repeated, dropped=dropped), delivery.reader
                if not delivery.batches:
                    self._rejected += delivery.rejected
                if fingerprint:
                    self._check_unique(fingerprint)
            self._read_to = shard
            if delivery.batches:
                return delivery
        return None

    def _next_lap(self) -> Delivery:
        shard = self._read_to
        self._read_to = shard._replace(readers=(Position(self._epoch),) * len(shard.readers), turn=0, lap=shard.lap + 1)
        if (answer := self._next()) is None:
            raise VarlenError(
                "the sharded stream gave no samples when it was read again, so this rank has none to repeat. "
                "Let its __iter__ make a new iterator each time, or set batching.uneven to drop"
            )
        return answer

    def _tasks(self, spec: PassSpec, start: ShardPosition) -> Iterator[ReaderTask]:
        """Workers get tasks in turn, so a pass that resumes at a later turn, and each new lap, wait for theirs."""
        workers = len(start.readers)
        yield from (ReaderTask(spec, start.lap if worker >= start.turn else None) for worker in range(workers))
        while True:
            yield from repeat(ReaderTask(spec, self._read_to.lap), workers)

    def _check_unique(self, fingerprint: str) -> None:
        rank, channel = str(self.position.rank), self._channel
        first = channel.store.compare_set(f"{self._name}/part/{fingerprint}", "", rank).decode() if channel else rank
        if first != rank or fingerprint in self._fingerprints:
            who, remedy = ("workers", "get_worker_info()") if first == rank else ("ranks", "its rank")
            message = (
                f"the stream gives two {who} the same samples, so they would be repeated. With sharded=True it must "
                f"choose its own part by {remedy}, as WebDataset's split_by_node and split_by_worker do. "
                "Or leave out sharded=True, and build_loader splits it"
            )
            raise channel.fail(message) if channel else VarlenError(message)
        self._fingerprints.add(fingerprint)


def _is_uneven_written(pipeline: Pipeline) -> bool:
    return "uneven" in (pipeline.recipe.to_dict().get("batching") or {})


def _with_reader(shard: ShardPosition, worker: int, position: Place) -> ShardPosition:
    return shard._replace(readers=(*shard.readers[:worker], position, *shard.readers[worker + 1 :]))
