"""A truncation: which steps of a column go into the batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from varlen.io.source import Steps
from varlen.layout.columns import Faults, selected


class Split(NamedTuple):
    """The pieces of one long sample, as arithmetic, so that a piece costs the same however long the sample is.

        length 12, front 1, back 1, room 4, overlap 1:     [ a b c d e f g h i j ]
        piece 0                                            [ a b c d             ]
        piece 1                                            [       d e f g       ]
        piece 2                                            [             g h i j ]

    Attributes:
        front: the steps that open every piece: special tokens, `keep_first`, a pair's first text.
        back: the special tokens that close the sample.
        room: the steps of the text between them that one piece holds.
        back_once: only the last piece has the closing tokens, and the others use their room for text.
    """

    length: int
    front: int
    back: int
    room: int
    overlap: int
    back_once: bool

    @property
    def pieces(self) -> int:
        return -(-(self._stop - self.front - self.overlap) // (self.room - self.overlap))

    @property
    def total(self) -> int:
        """The steps of all pieces together."""
        return self.length + (self.pieces - 1) * (self.front + self.overlap + self.length - self._stop)

    @property
    def _stop(self) -> int:
        return self.length if self.back_once else self.length - self.back

    def stretch(self, number: int) -> range:
        """The steps that piece `number` holds between those that every piece has."""
        start = self.front + number * (self.room - self.overlap)
        return range(start, min(start + self.room, self._stop))

    def steps(self, number: int) -> Steps:
        own = self.stretch(number)
        if (self.front == 0 or number == 0) and (self._stop == self.length or own.stop == self._stop):
            return slice(own.start - self.front, own.stop + self.length - self._stop)
        return np.concatenate(
            [np.arange(self.front), np.arange(own.start, own.stop), np.arange(self._stop, self.length)]
        )

    def lengths(self) -> np.ndarray:
        """Each piece's steps."""
        lengths = np.full(self.pieces, self.room, dtype=np.int64)
        lengths[-1] = len(self.stretch(len(lengths) - 1))
        return lengths + (self.front + self.length - self._stop)

    def is_new(self, number: int, steps: np.ndarray) -> np.ndarray:
        """Which of the piece's `steps` it may learn: those of no earlier piece, and closing tokens only at the end."""
        own = self.stretch(number)
        first = own.start + self.overlap if number else 0
        return (steps >= first) & (steps < (self.length if own.stop == self._stop else own.stop))


class Tiling(NamedTuple):
    """The tiles of one stack, slab by slab. The last along each axis ends at the stack's edge, so none is short.

    Attributes:
        depth: the slices in each tile.
        starts: where tiles start along the slices, the rows and the columns.
    """

    depth: int
    starts: tuple[list[int], ...]

    @classmethod
    def of(cls, sizes: Sequence[int], tile: Sequence[int], overlaps: Sequence[int]) -> Tiling:
        spare = [max(size - side, 0) for size, side in zip(sizes, tile)]
        starts = tuple([*range(0, last, side - overlap), last] for last, side, overlap in zip(spare, tile, overlaps))
        return cls(min(sizes[0], tile[0]), starts)

    @property
    def pieces(self) -> int:
        return math.prod(map(len, self.starts))

    @property
    def total(self) -> int:
        return self.pieces * self.depth

    def corner(self, number: int) -> tuple[int, ...]:
        """The first slice, row and column of a tile."""
        return tuple(starts[at] for starts, at in zip(self.starts, np.unravel_index(number, [*map(len, self.starts)])))

    def steps(self, number: int) -> Steps:
        return slice(start := self.corner(number)[0], start + self.depth)

    def lengths(self) -> np.ndarray:
        return np.full(self.pieces, self.depth, dtype=np.int64)


class Pieces(NamedTuple):
    """Some pieces of split samples, or under `packing: concat` parts of documents. Each list has an entry for each.

    Attributes:
        samples: the sample's position in the list given to the collator.
        numbers: which of that sample's pieces it is, from 0.
        rows: a part's row. It goes from `starts` to `stops` among the steps that the policy kept.
    """

    samples: Sequence[int]
    numbers: list[int]
    rows: list[int] | None = None
    starts: list[int] | None = None
    stops: list[int] | None = None


@dataclass(slots=True, eq=False)
class Truncation:
    """What becomes of a field group's column. It has an entry for each row of steps that will be placed.

    Attributes:
        lengths: the steps that come out.
        cuts: the kept steps of each entry that does not keep them all.
        learned: for each kept step, whether it may be a target; all may, if None.
        splits: how each sample that is too long is split, or each stack is tiled.
        repeated: for each piece but a sample's first, how many steps at its start an earlier piece has too.
        corners: the first kept row and column of each tile, and of each stack whose window was drawn.
    """

    lengths: list[int]
    cuts: dict[int, Steps]
    faults: Faults
    learned: list[np.ndarray] | None = None
    splits: dict[int, Split | Tiling] | None = None
    corners: dict[int, tuple[int, ...]] | None = None
    repeated: dict[int, int] = field(default_factory=dict)

    def select(self, places: Sequence[int]) -> Truncation:
        """The entries at `places`, which may repeat. Faults are left behind."""
        learned = self.learned and [self.learned[at] for at in places]
        cuts, repeated = selected(self.cuts, places), selected(self.repeated, places)
        splits, corners = selected(self.splits, places), selected(self.corners, places)
        return Truncation([self.lengths[at] for at in places], cuts, {}, learned, splits, corners, repeated)
