"""The last thing that happens to a global batch: fillers keep the ranks in step, and each batch gets its weight."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from operator import attrgetter

from varlen.batch import Batch, as_filler
from varlen.collate.pipeline import Pipeline
from varlen.collate.terms import LossTerms
from varlen.loading.channel import Channel, Exchange
from varlen.loading.plan import Delivery

_SIZE = attrgetter("size")


def with_fillers(pipeline: Pipeline, deliveries: Iterable[Delivery]) -> Generator[Delivery, None, None]:
    """In training, a filler stands for each batch without samples, since a model cannot run on empty tensors.

    A batch whose samples were all rejected as it was collated borrows the tensors of the pass's first batch that has
    some, and waits for that one if it must.
    """
    spare: Batch | None = None
    waiting: list[Delivery] = []
    for delivery in deliveries:
        if not pipeline.train or (spare is not None and all(map(_SIZE, delivery.batches))):
            yield delivery
            continue
        waiting.append(delivery)
        if spare is None:
            spare = next((as_filler(batch) for batch in delivery.batches if _has_rows(batch)), None)
        while spare is not None and waiting:
            held = waiting.pop(0)
            held.batches = [batch if _has_rows(batch) else spare.copy() for batch in held.batches]
            yield held
    yield from waiting


def _has_rows(batch: Batch) -> bool:
    """A filler has rows and no samples. Its weight is 0 from the start, where the collator gives any other batch 1."""
    return bool(batch.size) or not batch.weight


class Weigher:
    """Sets the weights of one pass.

    Under `global_batch` they rest on the loss terms that the batches really have, which the ranks add up. Without
    it, or without a way to reach the other ranks, they rest on the measured terms.
    """

    def __init__(
        self, pipeline: Pipeline, world_size: int, channel: Channel | None, name: object, sharded: bool
    ) -> None:
        self._count, self._world_size, self._sharded = LossTerms(pipeline.recipe).count, world_size, sharded
        self._is_global = bool(pipeline.train and pipeline.recipe.batching.global_batch)
        self._exchange = Exchange(channel, f"{name}/terms", 1) if channel and self._is_global else None
        self._sharing_a_block = 1 if sharded else world_size

    def weigh(self, delivery: Delivery) -> None:
        batches, counts = delivery.batches.copy(), list(map(self._count, delivery.batches))
        mean = self._agree(delivery, sum(counts)) if self._is_global else None
        if mean is None:
            mean = delivery.terms() / self._sharing_a_block
        for batch, terms in zip(batches, counts):
            batch.weight = terms / mean if mean else 0.0

    def _agree(self, delivery: Delivery, own: int) -> float | None:
        """The terms that a rank has on average, if all can be reached. The ranks get equally many micro-batches."""
        batches, positions, exchange = delivery.batches, delivery.positions, self._exchange
        del batches[: delivery.skip], positions[: delivery.skip]
        if exchange is None:
            return own if self._world_size == 1 else None
        exchange.tell(own, len(batches))
        # While some rank has not come, this may be one rank's look at the first batch, which must not hang.
        if exchange.is_early and not (self._sharded or exchange.channel.everyone_came):
            return None
        sums, maxima = exchange.result()
        # The parts of a sharded stream may need unlike numbers of micro-batches. The fillers come before the last
        # one, so that a state saved among them still says that the global batch is not over.
        for _ in range(maxima[1] - len(batches)):
            batches.insert(-1, as_filler(batches[-1]))
            positions.insert(-1, None)
        return sums[0] / self._world_size
