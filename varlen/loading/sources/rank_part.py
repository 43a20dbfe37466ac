"""What one rank hands over in an epoch of a sharded stream."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

from varlen.batch import as_filler
from varlen.collate.pipeline import Pipeline
from varlen.errors import VarlenError
from varlen.loading.channel import Channel
from varlen.loading.plan import Delivery, ReaderStatus
from varlen.loading.position import Position, ShardPosition
from varlen.loading.sources.base import PassSpec
from varlen.loading.sources.stream import ReaderTask
from varlen.loading.workers import Run


class RankPart:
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
        self._fills = bool(pipeline.recipe.batching.global_batch) and not is_uneven_written(pipeline)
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


def is_uneven_written(pipeline: Pipeline) -> bool:
    return "uneven" in (pipeline.recipe.to_dict().get("batching") or {})


def _with_reader(shard: ShardPosition, worker: int, position: Position) -> ShardPosition:
    return shard._replace(readers=(*shard.readers[:worker], position, *shard.readers[worker + 1 :]))
