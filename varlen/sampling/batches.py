"""Batches as two arrays of offsets into one array of items, so that a plan holds no Python objects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np


def _index_type(count: int) -> np.dtype:
    return np.result_type(np.int32, np.min_scalar_type(-count))


def positions(count: int) -> np.ndarray:
    """0 to `count - 1`, in four bytes each where that is enough."""
    return np.arange(count, dtype=_index_type(count))


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges with these starts and sizes, end to end: `[7, 2]` and `[2, 3]` give `[7, 8, 2, 3, 4]`."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + positions(int(sizes.sum()))


def radix_argsort(keys: np.ndarray) -> np.ndarray:
    """The stable order of keys that are not negative, in linear time: a radix sort, 16 bits a pass."""
    order = np.argsort(keys.astype(np.uint16), kind="stable").astype(_index_type(len(keys)))
    for shift in range(16, int(keys.max(initial=0)).bit_length(), 16):
        order = order[np.argsort((keys[order] >> shift).astype(np.uint16), kind="stable")]
    return order


def members_of(numbers: np.ndarray, count: int) -> list[np.ndarray]:
    """For each number below `count`, where it stands: `[1, 0, 1]` and 2 give `[1]` and `[0, 2]`."""
    return np.split(radix_argsort(numbers), np.cumsum(np.bincount(numbers, minlength=count))[:-1])


@dataclass(frozen=True)
class Batches:
    """Batch `i` is `items[starts[i]:stops[i]]`. Reordering or splitting batches moves no item.

    Attributes:
        row_starts: where each packed row starts in `items`; None without packing.
    """

    items: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    row_starts: np.ndarray | None = None

    @classmethod
    def cut(cls, items: np.ndarray, starts: np.ndarray, row_starts: np.ndarray | None = None) -> Batches:
        """Batches that follow each other without a gap, to the end of `items`."""
        return cls(items, starts, np.append(starts, np.int64(len(items)))[1:], row_starts)

    @classmethod
    def join(cls, parts: Sequence[Batches]) -> Batches:
        """The batches of these parts, in order. Those of each part must follow each other without a gap."""
        if len(parts) == 1:
            return parts[0]
        nothing = np.zeros(0, dtype=np.int32)
        offsets = np.cumsum([0] + [len(part.items) for part in parts])
        rows = [part.row_starts + offset for part, offset in zip(parts, offsets) if part.row_starts is not None]
        return cls.cut(
            np.concatenate([nothing] + [part.items for part in parts]),
            np.concatenate([nothing] + [part.starts + offset for part, offset in zip(parts, offsets)]),
            np.concatenate(rows) if rows else None,
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.items[self.starts.item(index) : self.stops.item(index)]

    @property
    def sizes(self) -> np.ndarray:
        """The items in each batch."""
        return self.stops - self.starts

    @property
    def size(self) -> int:
        """The items in all the batches."""
        return int(self.sizes.sum())

    @property
    def rows(self) -> np.ndarray:
        """The packed rows in each batch. Without packing, its items."""
        if self.row_starts is None:
            return self.sizes
        return np.searchsorted(self.row_starts, self.stops) - np.searchsorted(self.row_starts, self.starts)

    def take(self, which: np.ndarray | slice) -> Batches:
        """These batches, in this order."""
        return replace(self, starts=self.starts[which], stops=self.stops[which])

    def flat(self) -> np.ndarray:
        """The items, batch after batch."""
        return self.items[ranges(self.starts, self.sizes)]

    def without(self, places: Sequence[int] | np.ndarray) -> Batches:
        """These batches without the items at the ascending `places`, and without those that this leaves empty."""
        starts, stops = (edges - np.searchsorted(places, edges) for edges in (self.starts, self.stops))
        items, rows = np.delete(self.items, places), self.row_starts
        if rows is not None:
            rows = np.setdiff1d(rows - np.searchsorted(places, rows), len(items))
        return Batches(items, starts[starts < stops], stops[starts < stops], rows)

    def reduce(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """`[..., items]` values reduced over each batch, of which none may be empty, as `[..., batches]`."""
        firsts = np.cumsum(self.sizes) - self.sizes
        return np.asarray(operation.reduceat(values.take(self.flat(), axis=-1), firsts, axis=-1, dtype=np.int64))

    def split(self, count: int) -> Batches:
        """Halve the batches with most rows until there are `count`, or each is one item.

        The order of the items is kept, and a packed row is cut only when no batch has two.
        """
        batches = self
        while len(batches) < min(count, batches.size):
            rows, row_starts = batches.rows, batches.row_starts
            if rows.max() == 1:
                pieces = replace(batches, row_starts=None).split(count)
                return replace(pieces, row_starts=np.sort(pieces.starts))
            chosen = np.argsort(-rows, kind="stable")[: count - len(batches)]
            chosen = np.sort(chosen[rows[chosen] > 1])
            starts, half = batches.starts[chosen], (rows[chosen] + 1) // 2
            cuts = starts + half if row_starts is None else row_starts[np.searchsorted(row_starts, starts) + half]
            starts, stops = np.insert(batches.starts, chosen + 1, cuts), np.insert(batches.stops, chosen, cuts)
            batches = replace(batches, starts=starts, stops=stops)
        return batches
