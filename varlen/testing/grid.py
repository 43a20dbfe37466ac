"""Where the samples of a leading field must lie, and the outputs that follow from that alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from varlen.recipe.schema import Field


@dataclass
class Grid:
    """`rows` × `width` cells, in which each sample has a row, a start and a size."""

    rows: int
    width: int
    slots: list[tuple[int, int, int]]
    packed: bool

    def cells(self, number: int) -> tuple[int, slice]:
        row, start, size = self.slots[number]
        return row, slice(start, start + size)

    def without(self, absent: list[bool]) -> Grid:
        """The grid of a follower that some samples lack."""
        slots = [(row, start, 0 if gone else size) for (row, start, size), gone in zip(self.slots, absent)]
        return Grid(self.rows, self.width, slots, self.packed)

    def stretches(self) -> list[int]:
        """Row by row, the size of each sample and then of the row's padding, if it has any."""
        stretches = []
        for row in range(self.rows):
            sizes = [size for own, _, size in self.slots if own == row]
            stretches += sizes + [self.width - sum(sizes)] * (sum(sizes) < self.width)
        return stretches

    def owners(self) -> np.ndarray:
        """The number of the sample in each cell; -1 on padding."""
        owners = np.full((self.rows, self.width), -1)
        for number in range(len(self.slots)):
            owners[self.cells(number)] = number
        return owners

    def positions(self) -> np.ndarray:
        positions = np.zeros((self.rows, self.width), np.int64)
        for number, (_, _, size) in enumerate(self.slots):
            positions[self.cells(number)] = np.arange(size)
        return positions

    def segments(self) -> np.ndarray:
        segments, counts = np.zeros((self.rows, self.width), np.int32), [0] * self.rows
        for number, (row, _, _) in enumerate(self.slots):
            counts[row] += 1
            segments[self.cells(number)] = counts[row]
        return segments

    def sample_numbers(self) -> np.ndarray:
        """Each cell's sample, from 0 in its row. Padding comes after the last that has a step."""
        segments = self.segments()
        return np.where(segments > 0, segments - 1, segments.max(axis=1, keepdims=True, initial=0))

    def attention(self, field: Field) -> np.ndarray:
        owners, places = self.owners(), np.arange(self.width)
        if field.attention.causal or self.packed:
            allowed = (owners[:, :, None] == owners[:, None, :]) & (owners[:, :, None] >= 0)
            if field.attention.causal:
                allowed &= places[:, None] >= places
            allowed |= places[:, None] == places
        else:
            real = owners >= 0
            allowed = (real | (~real.any(axis=1, keepdims=True) & (places == 0)))[:, None, :]
        if field.attention.form == "additive":
            return np.where(allowed, 0, np.finfo(np.float32).min).astype(np.float32)[:, None]
        return allowed[:, None]


def lay_out(field: Field, sizes: list[int], pack: int | str | None) -> Grid:
    if pack is None:
        width = _width(field, max(sizes, default=0)) if sizes or field.pad.to == "max" else 0
        left = field.pad.side == "left"
        slots = [(row, width - size if left else 0, size) for row, size in enumerate(sizes)]
        return Grid(len(sizes), width, slots, packed=False)
    width = pack if isinstance(pack, int) else sum(sizes)
    slots, row, used = [], 0, 0
    for size in sizes:
        if used + size > width:
            row, used = row + 1, 0
        slots.append((row, used, size))
        used += size
    return Grid(row + 1 if sizes else 0, width, slots, packed=True)


def _width(field: Field, longest: int) -> int:
    to, most = field.pad.to, field.length.max
    if to == "max":
        return field.fixed_width or most or 0
    width = longest if isinstance(to, str) else min(each for each in to if each >= longest)
    width += -width % field.pad.multiple_of
    return width if most is None else min(width, most)
