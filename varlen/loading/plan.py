"""From a block to one rank's part of each global batch, at the start of an epoch or from a saved position."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from varlen.collate.pipeline import Pipeline
from varlen.loading.block import Block, SampleBlock
from varlen.loading.migrations.plans import delivered_in
from varlen.loading.position import BufferMark, Delivered, Place, Position
from varlen.loading.ranks import Rank

# Preparing many batches in a row is faster than taking turns with the collator.
_SAMPLES_PREPARED_AT_ONCE, _ROWS_PREPARED_AT_ONCE = 256, 8192


class ReaderStatus(NamedTuple):
    """Which of a rank's readers of a stream made a delivery, from which buffer, and what else is planned there."""

    worker: int = 0
    workers: int = 1
    batches_left: int = 0
    items_left: int = 0
    buffer: BufferMark | None = None
    fingerprint: str | None = None


@dataclass(slots=True)
class Delivery:
    """One rank's micro-batches of one global batch, and what the loader records as it hands them over.

    Attributes:
        batches: each is a `Request` until it is collated.
        positions: the one after each micro-batch; None for a filler that moves nothing. With no batch, just one.
        terms: works out the measured loss terms of the global batch, over the ranks that share its block.
        skip: the micro-batches that were handed over before a resume. They still count towards the weights.
        rejected: the reasons of the rejected samples that are counted with this delivery.
    """

    batches: list[Any]
    positions: list[Place | None]
    terms: Callable[[], float] = float
    skip: int = 0
    rejected: bytes = b""
    repeated: int = 0
    dropped: int = 0
    reader: ReaderStatus = ReaderStatus()  # noqa: RUF009 (it is immutable)

    @property
    def end(self) -> Place:
        assert self.positions[-1]
        return self.positions[-1]

    def pin_memory(self) -> Delivery:
        return replace(self, batches=[batch.pin_memory() for batch in self.batches])


class BlockPlan:
    """What one rank has still to do in a block.

    If today's plan begins with just the items that were delivered, it goes on from there, so the batches are those
    of an unbroken run. Otherwise the planner, the ranks or the budget have changed, and the rest is planned afresh.

    Attributes:
        numbers: the global batches of `plan` that are still to come.
        turns: how many deliveries it has. An epoch ends with one, even if its last block has no batch.
    """

    def __init__(self, block: Block, start: Position, rank: Rank, pipeline: Pipeline) -> None:
        self.block, self._epoch, self._rank, self._train = block, start.epoch, rank, pipeline.train
        done = start.delivered or Delivered()
        if done.earlier and isinstance(block, SampleBlock):
            done = delivered_in(block, pipeline, start.epoch, done.earlier)
        self.plan, self._tally = block.plan(start.epoch, done.before)
        if not self._leads_to(done):
            done = Delivered(done.items, before=done.items, rejected=done.rejected)
            self.plan, self._tally = block.plan(start.epoch, done.before)
        self._done, self.numbers = done, range(done.batches, len(self.plan))
        self.turns = len(self.numbers) or int(block.last)
        # Cutting a global batch of samples into micro-batches costs too much to do it early.
        samples_ahead = 0 if pipeline.recipe.batching.global_batch else _SAMPLES_PREPARED_AT_ONCE
        self._items_ahead = _ROWS_PREPARED_AT_ONCE if pipeline.concat else samples_ahead

    def _leads_to(self, done: Delivered) -> bool:
        batches, micro_batches = done.batches, done.micro_batches
        if not (batches or micro_batches):
            return done.items == done.before
        if batches + bool(micro_batches) > len(self.plan):
            return False
        if micro_batches and micro_batches >= len(self.plan.micro_batches(batches, 0)):
            return False
        return self._tally(batches, micro_batches) == done.items

    @cached_property
    def micro_batch_count(self) -> int:
        return sum(len(self.plan.micro_batches(number, self._rank.rank)) for number in self.numbers)

    def deliveries(self, first: int = 0, step: int = 1) -> Iterator[Delivery]:
        """The deliveries of the turns `first`, `first + step` and so on."""
        if not self.numbers and first < self.turns:
            rejected = self._own_rejected(self._done.rejected, len(self.block.rejected))
            yield self._with_totals(Delivery([], [self.place(self.numbers.stop)], rejected=rejected))
        numbers, at_once = iter(self.numbers[first::step]), 1
        while run := {number: self.plan.micro_batches(number, self._rank.rank) for number in islice(numbers, at_once)}:
            batches = [items for own in run.values() for items in own]
            requests = iter(self.block.requests(batches, self._epoch))
            ready = deque(self._delivery(number, list(islice(requests, len(own)))) for number, own in run.items())
            while ready:  # a delivery that stayed here would keep its batches in memory
                yield ready.popleft()
            at_once = 1 + self._items_ahead // max(sum(map(len, batches)) // len(run), 8)

    def _delivery(self, number: int, requests: list[Any]) -> Delivery:
        positions: list[Place | None] = [self.place(number + 1)]
        delivery = Delivery(requests, positions, partial(self.plan.terms, number))
        for at, request in enumerate(requests):
            if at:
                positions.insert(-1, self.place(number, at))
            if self._train and not request.indices:
                [filler] = self.block.requests([np.array([self.plan.filler(number)])], self._epoch)
                requests[at] = filler._replace(is_filler=True)
        if number == self._done.batches:
            delivery.skip = self._done.micro_batches
        if self.block.rejected:
            delivery.rejected = self._own_rejected(self._counted_before(number), self._counted_before(number + 1))
        return self._with_totals(delivery) if number + 1 == self.numbers.stop else delivery

    def _with_totals(self, last: Delivery) -> Delivery:
        last.repeated, last.dropped = self.plan.repeated + self.block.repeated, self.plan.dropped
        return last

    def place(self, batches: int, micro_batches: int = 0) -> Place:
        """The place after so many global batches of the plan, and micro-batches of the next."""
        if batches == self.numbers.stop and self.block.last:
            return Position(self._epoch, True, None, self.block.mark)
        return _Reached(self, batches, micro_batches)

    def position(self, batches: int, micro_batches: int) -> Position:
        items, rejected = self._tally(batches, micro_batches), self._counted_before(batches)
        done = Delivered(items, batches, micro_batches, self._done.before, rejected, self.block.same_size)
        return Position(self._epoch, False, done, self.block.mark)

    def _counted_before(self, number: int) -> int:
        """Rejections are spread evenly over the batches, so that the drop rate is right throughout an epoch."""
        counted, numbers = self._done.rejected, self.numbers
        return counted + (len(self.block.rejected) - counted) * (number - numbers.start) // len(numbers)

    def _own_rejected(self, low: int, high: int) -> bytes:
        rank, world_size = self._rank
        return self.block.rejected[low + (rank - low) % world_size : high : world_size]


@dataclass(slots=True)
class _Reached:
    """A `Place` within an epoch. It becomes a `Position` when a state is saved, or when it leaves a worker."""

    plan: BlockPlan
    batches: int
    micro_batches: int
    ended = False

    def resolve(self) -> Position:
        return self.plan.position(self.batches, self.micro_batches)

    def __reduce__(self) -> tuple[object, ...]:
        return Position, tuple(self.resolve())
