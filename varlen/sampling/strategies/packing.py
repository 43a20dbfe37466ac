"""Packing whole items into rows of one width."""

from __future__ import annotations

import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from itertools import chain
from operator import mul

import numpy as np

from varlen.sampling.batches import Batches, positions, radix_argsort
from varlen.sampling.budget import Budget

# A large data set repeats each row's pattern of lengths, so that about this many items are searched through.
POOL = 4096
# The subset sum chooses from this many items, evenly spaced from a random start, and the longest that fits;
# from fewer in a row so wide that their sums would pass SEARCH_BITS.
CANDIDATES = 128
SEARCH_BITS = 2**24


class Packer:
    """Forms an epoch's batches of `budget.rows` rows, each `budget.tokens` steps wide.

    Args:
        keep_order: leave the items in their order, instead of choosing one that fills the rows.
    """

    def __init__(self, lengths: np.ndarray, budget: Budget, *, keep_order: bool, shuffle: bool) -> None:
        self._lengths, self._keep_order = lengths, keep_order
        self._width, self._rows = budget.tokens, budget.rows
        self.size, self.steady = len(lengths), not shuffle

    def draw(self, rng: np.random.Generator, epoch: int, count: int) -> Batches:
        """The batches of one draw."""
        rng = np.random.default_rng(0) if self.steady else rng
        items, row_starts = self._in_order() if self._keep_order else self._tightly(rng)
        return Batches.cut(items, row_starts[:: self._rows], row_starts)

    def _in_order(self) -> tuple[np.ndarray, np.ndarray]:
        """Open a row when the next item does not fit, as the collator does. Costs one step a row."""
        ends = np.append(0, np.cumsum(self._lengths, dtype=np.int64))
        row_starts, start = [], 0
        while start < self.size:
            row_starts.append(start)
            start = int(ends.searchsorted(ends[start] + self._width, side="right")) - 1
        return positions(self.size), np.array(row_starts)

    def _tightly(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Start each row with the longest item left, and fill it with a random subset that sums up.

        The search runs on the histogram of lengths, so its cost does not grow with the items,
        which are handed to their places by linear sorts.

        A row is closed only when no item left fits in it. Rows go to batches at random, but
        keep their order inside one, so the collator's next fit opens a row exactly at each seam.
        """
        pool = _Pool(*np.unique(self._lengths, return_counts=True))
        patterns, copies = _rows(pool, self._width, random.Random(int(rng.integers(2**63))).random)
        sizes = np.repeat(list(map(len, patterns)), copies)
        rows = chain.from_iterable(map(mul, patterns, copies))
        places = np.fromiter(rows, self._lengths.dtype, self.size)
        items = rng.permutation(positions(self.size))
        packed = np.empty_like(items)
        packed[radix_argsort(places)] = items[radix_argsort(self._lengths[items])]

        by_batch = radix_argsort(rng.permutation(len(sizes)) // self._rows)
        starts, sizes = (np.cumsum(sizes) - sizes)[by_batch], sizes[by_batch]
        row_starts = np.cumsum(sizes) - sizes
        return packed[np.repeat(starts - row_starts, sizes) + positions(self.size)], row_starts


class _Pool:
    """The lengths still to pack. `entries` lists them in rising order, once for each `unit` items or part of it."""

    def __init__(self, lengths: np.ndarray, counts: np.ndarray) -> None:
        self.unit = 1 + int(counts.sum()) // POOL
        self.counts: dict[int, int] = dict(zip(lengths.tolist(), counts.tolist()))
        self.entries: list[int] = np.repeat(lengths, -(-counts // self.unit)).tolist()

    def take(self, length: int, items: int = 1) -> int:
        before = self.counts[length]
        self.counts[length] = after = before - items
        if fewer := (before - 1) // self.unit - (after - 1) // self.unit:
            end = bisect_right(self.entries, length)
            del self.entries[end - fewer : end]
        return length


def _rows(pool: _Pool, width: int, draw: Callable[[], float]) -> tuple[list[list[int]], list[int]]:
    """Empty the pool. Gives the patterns of lengths, and how many rows have each."""
    patterns, copies = [], []
    while pool.entries:
        row = _row(pool, width, draw)
        uses = Counter(row).items()
        more = min(pool.unit - 1, *(pool.counts[length] // times for length, times in uses))
        for length, times in uses if more else ():
            pool.take(length, more * times)
        patterns.append(row)
        copies.append(1 + more)
    return patterns, copies


def _row(pool: _Pool, width: int, draw: Callable[[], float]) -> list[int]:
    """Take the lengths of one row, which starts with the longest and has room for no more."""
    entries = pool.entries
    row = [pool.take(entries[-1])]
    room = width - row[0]
    while entries and room > 5 * row[0]:  # only the end of a wide row needs a search
        row.append(pool.take(entries[int(draw() * len(entries))]))
        room -= row[-1]
    while fitting := bisect_right(entries, room):
        most = CANDIDATES * (16 if 3 * entries[0] > row[0] else 1)  # lengths that are all alike leave less choice
        stride = -(-fitting // min(most, 16 + SEARCH_BITS // (room + 1)))
        # Long ones first: the short are needed for the last gaps.
        drawn = [entries[fitting - 1], *entries[int(draw() * stride) : fitting - 1 : stride][::-1]]
        for length in _subset(drawn, room) or drawn:  # only empty items make no sum
            row.append(pool.take(length))
            room -= length
    return row


def _subset(lengths: list[int], room: int) -> list[int]:
    """The lengths with the largest sum within `room`, from as early as possible.

    Bit s of `sums[i]` says whether some of the first i lengths add up to s.
    """
    within = (2 << room) - 1
    sums = [1]
    for length in lengths:
        sums.append((sums[-1] | sums[-1] << length) & within)
        if sums[-1] >> room:
            break
    total, chosen = sums[-1].bit_length() - 1, []
    for position in reversed(range(len(sums) - 1)):
        if not sums[position] >> total & 1:
            chosen.append(lengths[position])
            total -= lengths[position]
    return chosen
