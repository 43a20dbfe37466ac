"""Where a sampler or loader stands, while any number of iterators go over it."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from varlen.errors import VarlenError, brief

WorldSizeHistory = tuple[tuple[int, int], ...]
"""How far an epoch has come: for each world size that it has had, that size and the batches taken by each rank."""


class BufferMark(NamedTuple):
    """What finds a buffer of a stream again.

    Attributes:
        start: the place of its first sample in the stream.
        size: how many kept samples, or pieces of them, it was filled to.
        check: a digest of what it held.
        source: the stream's own state from `skip` samples before `start`, if it has one.
    """

    start: int
    size: int
    check: str
    source: object = None
    skip: int = 0


class ReaderPosition(NamedTuple):
    """Where one worker stands in its part of a sharded stream: `taken` batches into a buffer, or at the end."""

    buffer: BufferMark | None = None
    taken: int = 0
    ended: bool = False


class ShardPosition(NamedTuple):
    """Where one rank stands in a sharded stream.

    Attributes:
        readers: a position for each worker, or one for a loader without workers.
        turn: the reader that gives the next batch.
        lap: how often the rank has run out in this epoch and begun its part again.
        repeated, dropped: the samples that it has repeated in this epoch, and that `drop_last` has taken out.
    """

    rank: int
    readers: tuple[ReaderPosition, ...]
    turn: int = 0
    lap: int = 0
    repeated: int = 0
    dropped: int = 0


class Position(NamedTuple):
    """A point between two batches.

    Attributes:
        ended: the epoch's last batch has been handed over.
        buffer: in a replicated stream, the buffer in which `history` counts batches.
        shard: in a sharded stream, this rank's own position.
    """

    epoch: int = 0
    history: WorldSizeHistory = ()
    ended: bool = False
    buffer: BufferMark | None = None
    shard: ShardPosition | None = None


@dataclass(eq=False, slots=True)
class Pass:
    """One iterator: where it began, where it is now, and how many batches it has handed over."""

    start: Position
    now: Position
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
        self.start = self.now = Position()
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

    def advance(self, this: Pass, position: Position) -> None:
        """Note that a pass has handed over the batch before `position`."""
        this.now, self._restored_end = position, None
        this.batches += 1
        if position.ended:
            self.now, self._running = position, []
            self.start = Position(position.epoch + 1)
        else:
            if this not in self._running:
                self._running.append(this)
            self.now = position if this.batches > 1 else self._furthest(this).now

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch)
        if epoch == self._restored_end:
            self.start = self.now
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
