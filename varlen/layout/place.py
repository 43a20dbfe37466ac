"""Place: rows, offsets and width. Padding and packing differ only here."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, compress, count, repeat
from operator import add, sub

import numpy as np

from varlen.recipe.schema import Field


@functools.lru_cache(maxsize=32)
def _ramp_windows(bits: int, left: bool) -> np.ndarray:
    """Row `n` is true on its first `n` steps, or with `left` its last. All are views of `2 ** (bits + 1)` bytes."""
    width = 1 << bits
    if left:
        return np.ndarray((width + 1, width), bool, bytes(width) + b"\1" * width, 0, (1, 1))
    return np.ndarray((width + 1, width), bool, b"\1" * width + bytes(width), width, (-1, 1))


@functools.lru_cache(maxsize=4096)
def _mask_rows(width: int, left: bool) -> np.ndarray:
    """Row `n` is the mask of a row with `n` real steps."""
    windows = _ramp_windows(width.bit_length(), left)
    return windows[:, windows.shape[1] - width :] if left else windows[:, :width]


@functools.lru_cache(maxsize=32)
def _ramp(bits: int) -> memoryview:
    """The numbers below `2 ** bits`."""
    return np.arange(1 << bits, dtype=np.uint16 if bits <= 16 else np.int64).data


@dataclass(slots=True, eq=False)
class Placement:
    """Where each sample lies in a grid of `rows` × `width` steps.

    The real steps of a row touch, so one masked store or one concatenation fills any grid:

        padded right   padded left    packed
        a a a . .      . . a a a      a a a b .
        b . . . .      . . . . b      c c d d d

    Attributes:
        sizes: each sample's steps.
        filled: each row's real steps.
        row_of: each sample's row; None where each has its own.
    """

    sizes: list[int]
    filled: list[int]
    width: int
    left: bool = False
    row_of: list[int] | None = None
    _counts: np.ndarray | None = field(default=None, init=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Placement, (self.sizes, self.filled, self.width, self.left, self.row_of)

    @classmethod
    def flat(cls, sizes: list[int]) -> Placement:
        """All samples in one row."""
        return cls(sizes, [sum(sizes)], sum(sizes), False, [0] * len(sizes))

    @property
    def rows(self) -> int:
        return len(self.filled)

    @property
    def mask(self) -> np.ndarray:
        """A new `[rows, width]`, true on real steps. Its rows are copied from a ramp, not compared step by step."""
        return _mask_rows(self.width, self.left)[self.counts()]

    def counts(self) -> np.ndarray:
        """`filled` as an array, which must not be changed."""
        if self._counts is None:
            self._counts = np.fromiter(self.filled, np.int64, len(self.filled))
        return self._counts

    @property
    def is_full(self) -> bool:
        """Whether there is no padding."""
        return sum(self.filled) == len(self.filled) * self.width

    def slots(self) -> list[tuple[int, int]]:
        """Each sample's row, and its first column there."""
        rows = range(len(self.sizes)) if self.row_of is None else self.row_of
        return [(row, start - row * self.width) for row, start in zip(rows, self.starts())]

    def starts(self) -> Iterable[int]:
        """Each sample's first step, counted through the grid row by row. It may run on past the last sample."""
        if self.row_of is not None:
            return accumulate(self.sizes if self.is_full else map(add, self.sizes, self.gaps()), initial=0)
        if self.left:
            return map(sub, count(self.width, self.width), self.sizes)
        return count(0, self.width)

    def set_firsts(self, grid: np.ndarray, value: int) -> None:
        """Write `value` at each sample's first step."""
        if len(self.sizes) == len(self.filled) and not self.left:
            grid[:, :1] = value
        else:
            grid.put(list(compress(self.starts(), self.sizes)), value)

    def gaps(self) -> list[int]:
        """The padding that goes with each sample: before it on the left, else behind it."""
        if self.row_of is None:
            return list(map(sub, repeat(self.width), self.sizes))
        nexts = [*self.row_of[1:], None]
        return [self.width - self.filled[row] if row != after else 0 for row, after in zip(self.row_of, nexts)]

    def stretches(self) -> list[int]:
        """For packed rows, the size of each sample and of each row's padding, in the order in which they lie."""
        if self.is_full:
            return self.sizes
        return [each for size, gap in zip(self.sizes, self.gaps()) for each in ((size, gap) if gap else (size,))]

    def per_step(self, values: np.ndarray) -> np.ndarray:
        """One value for each sample, repeated for each of its steps."""
        return np.repeat(values, self.sizes)

    def offsets(self) -> np.ndarray:
        """Where each sample starts among the real steps, and where the last ends."""
        return np.cumsum([0, *self.sizes], dtype=np.int64)

    def positions(self) -> np.ndarray:
        """For each real step, its place in its sample. The array is read-only, and of any integer dtype."""
        ramp = _ramp(self.width.bit_length())
        return np.frombuffer(b"".join([ramp[:size] for size in self.sizes]), ramp.format)


class Placer:
    """Places a leading field. `pack` is `batching.pack` for the packed field."""

    def __init__(self, field: Field, pack: int | str | None) -> None:
        self._pack = pack
        self._left = field.pad.side == "left"
        self._most = field.fixed_width or field.length.max
        self._multiple = field.pad.multiple_of
        to = field.pad.to
        self._fixed = to == "max"
        widths = to if isinstance(to, tuple) else [self._most] if self._fixed else []
        self._choices = np.unique(np.array(widths, dtype=np.int64))
        self._rounds = len(self._choices) > 0 or self._multiple > 1

    def widths(self, longest: np.ndarray) -> np.ndarray:
        """The width of a padded batch, for each length of its longest sample."""
        width = np.asarray(longest, dtype=np.int64)
        if len(self._choices):
            width = self._choices.take(np.searchsorted(self._choices, width), mode="clip")
        if self._multiple > 1:
            width = -(-width // self._multiple) * self._multiple
        return np.minimum(width, self._most) if self._most and self._rounds else width

    def place(self, sizes: list[int]) -> Placement:
        if self._pack is None:
            width = max(sizes) if sizes else 0
            if self._rounds and (sizes or self._fixed):
                width = int(self.widths(np.int64(width)))  # type: ignore[arg-type]
            return Placement(sizes, sizes, width, self._left)
        if isinstance(self._pack, str):
            return Placement.flat(sizes) if sizes else Placement([], [], 0, False, [])
        width = self._pack
        if sizes.count(width) == len(sizes):
            return Placement(sizes, sizes, width, False, list(range(len(sizes))))
        ends = list(accumulate(sizes, initial=0))
        filled: list[int] = []
        row_of: list[int] = []
        while (first := len(row_of)) < len(sizes):  # each row takes as many of the next samples as fit
            stop = max(bisect_right(ends, ends[first] + width) - 1, first + 1)
            row_of += [len(filled)] * (stop - first)
            filled.append(ends[stop] - ends[first])
        return Placement(sizes, filled, width, False, row_of)
