"""Where a sampler or loader stands, while any number of iterators go over it."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from varlen.errors import VarlenError, brief


class Delivered(NamedTuple):
    """Which of a block's items have been handed over, by all ranks together.

    Attributes:
        items: those items, as `bitmaps.encode` writes them.
        batches, micro_batches: how far that is into the plan: whole global batches, and micro-batches of the next.
        before: the items that the plan left out, because they had been handed over before it was made.
        rejected: how many of the block's rejected samples have been counted.
        same_size: for a mix of data sets, whether the epoch was drawn with a fixed number of samples.
        earlier: instead of all these, what a state of version 1 or 2 says.
    """

    items: str = ""
    batches: int = 0
    micro_batches: int = 0
    before: str = ""
    rejected: int = 0
    same_size: bool = False
    earlier: Mapping[str, Any] | None = None


class StreamMark(NamedTuple):
    """The place in one stream at which a buffer begins.

    Attributes:
        start: the samples before it, over all laps.
        source: the stream's own state from `skip` samples before `start`, if it has one.
        lap, lap_start: in a mix, how often the stream has begun again, and the samples before it last did.
        given: in a mix, the tokens or samples that the stream has given towards its share.
    """

    start: int = 0
    source: object = None
    skip: int = 0
    lap: int = 0
    lap_start: int = 0
    given: int = 0


class BufferMark(NamedTuple):
    """What finds a buffer again: a mark in each stream, the items that it was filled to, and a digest of them."""

    streams: tuple[StreamMark, ...]
    size: int
    check: str
    offset: int = 0  # under `packing: concat`, the tokens of its first sample that were in the buffer before

    @property
    def start(self) -> int:
        return sum(mark.start for mark in self.streams)


class ShardPosition(NamedTuple):
    """Where one rank stands in a sharded stream.

    Attributes:
        readers: a position for each worker, or one for a loader without workers.
        taken: the global batches that it has handed over in this epoch.
        turn: the reader that gives the next one.
        lap: how often the rank has run out in this epoch and begun its part again.
        repeated, dropped: the samples that it has repeated in this epoch, and that `drop_last` has taken out.
    """

    rank: int
    world_size: int
    readers: tuple[Place, ...]
    taken: int = 0
    turn: int = 0
    lap: int = 0
    repeated: int = 0
    dropped: int = 0


class Position(NamedTuple):
    """A point between two batches.

    Attributes:
        ended: the epoch's last batch has been handed over.
        delivered: how far the current block has come; None at the start of an epoch.
        buffer: in a stream, which block that is.
        shard: in a sharded stream, this rank's own position, instead of those two.
    """

    epoch: int = 0
    ended: bool = False
    delivered: Delivered | None = None
    buffer: BufferMark | None = None
    shard: ShardPosition | None = None

    def resolve(self) -> Position:
        return self


class Place(Protocol):
    """A `Position`, or what stands for one until a state is saved: listing the delivered items takes time."""

    @property
    def ended(self) -> bool: ...

    def resolve(self) -> Position: ...


@dataclass(eq=False, slots=True)
class Pass:
    """One iterator: where it began, where it is now, and how many batches it has handed over."""

    start: Position
    now: Place
    batches: int = 0


class Progress:
    """Follows the passes over one data set.

    Attributes:
        start: where the next pass begins. A pass that is given up leaves it as it is, so that a
            look at the first batch, or a batch that was prefetched and thrown away, loses nothing.
        now: just after the last batch that was handed over. A look at the first batch in the
            middle of another pass does not move it.
    """

    def __init__(self) -> None:
        self.start = Position()
        self.now: Place = self.start
        self._restored_end: int | None = None
        self._running: list[Pass] = []

    @contextmanager
    def new_pass(self) -> Iterator[Pass]:
        """A pass from `start`. If it runs out, the epoch is over, even if it had no batch to hand over."""
        this = Pass(self.start, self.start)
        try:
            yield this
            if self.start is this.start:
                self.advance(this, Position(this.start.epoch, ended=True))
        finally:
            if this in self._running:
                self._running.remove(this)
                if self.now is this.now:
                    self.now = self._furthest(this).now

    def advance(self, this: Pass, position: Place) -> None:
        """Note that a pass has handed over the batch before `position`."""
        this.now, self._restored_end = position, None
        this.batches += 1
        if position.ended:
            self.now, self._running = position, []
            self.start = Position(this.start.epoch + 1)
        else:
            if this not in self._running:
                self._running.append(this)
            self.now = position if this.batches > 1 else self._furthest(this).now

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch)
        if epoch == self._restored_end:
            self.start = self.now.resolve()
        elif epoch != self.start.epoch:
            self.restore(Position(epoch))

    def restore(self, position: Position) -> None:
        """Make the next pass begin at `position`."""
        self.now, self._running = position, []
        self.start = Position(position.epoch + 1) if position.ended else position
        self._restored_end = position.epoch if position.ended else None

    def _furthest(self, this: Pass) -> Pass:
        return max([this, *self._running], key=lambda each: each.batches)


def whole_number(name: str, value: object, least: int = 0) -> int:
    """`value` as an int, or an error that names the argument."""
    try:
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:  # type: ignore[arg-type]
            return number
    except TypeError:
        pass
    raise VarlenError(f"{name} is {brief(value)}; expected a whole number of at least {least}")
