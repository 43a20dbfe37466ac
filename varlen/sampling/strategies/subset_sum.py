"""Packing one row at a time: start with the longest item left, and fill the row by a random subset sum."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from itertools import chain
from operator import mul

import numpy as np

# A large data set repeats each row's pattern of lengths, so that only about this many items are searched through.
POOL = 4096
# The subset sum chooses among this many items, evenly spaced from a random start, and the longest that fits.
# It takes fewer where the row is so wide that their sums would pass SEARCH_BITS.
CANDIDATES = 128
SEARCH_BITS = 2**24


def search_rows(lengths: np.ndarray, width: int, draw: Callable[[], float]) -> tuple[np.ndarray, np.ndarray]:
    """Pack `lengths`. A row is closed only when no item that is left fits in it.

    The search runs on the histogram of lengths, so its time grows with the distinct lengths and not with the items.

    Returns:
        The lengths row after row, and how many each row has.
    """
    pool, patterns, copies = _LengthPool(*np.unique(lengths, return_counts=True)), [], []
    while pool.entries:
        patterns.append(row := _row(pool, width, draw))
        uses = Counter(row).items() if pool.unit > 1 else ()
        more = min([pool.unit - 1] + [pool.counts[length] // times for length, times in uses])
        for length, times in uses if more else ():
            pool.take(length, more * times)
        copies.append(1 + more)
    rows = chain.from_iterable(map(mul, patterns, copies))
    return np.fromiter(rows, lengths.dtype, len(lengths)), np.repeat(np.fromiter(map(len, patterns), np.int64), copies)


class _LengthPool:
    """The lengths still to pack. `entries` lists them in ascending order, once for each `unit` items or part of it."""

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


def _row(pool: _LengthPool, width: int, draw: Callable[[], float]) -> list[int]:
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
