"""Packing whole samples into rows of one width."""

from __future__ import annotations

import numpy as np

from varlen.batching.batches import Batches, positions, rising
from varlen.batching.budget import Budget

# A large data set repeats each row's pattern of lengths, so that about this many are searched for.
PATTERNS = 2048
# The subset sum chooses from this many samples, drawn at random; from fewer in a row so wide that
# their sums would pass SEARCH_BITS.
CANDIDATES = 1024
SEARCH_BITS = 2**24


class Packs:
    """Forms an epoch's batches of `budget.rows` rows, each `budget.tokens` steps wide.

    Args:
        tight: choose the order that fills rows best. Otherwise samples keep their order.
    """

    def __init__(self, lengths: np.ndarray, budget: Budget, *, tight: bool, shuffle: bool) -> None:
        self._lengths, self._tight = lengths, tight
        self._width, self._rows = budget.tokens, budget.rows
        self.size, self.steady = len(lengths), not shuffle

    def form(self, rng: np.random.Generator, epoch: int, count: int) -> Batches:
        """The batches of one draw."""
        rng = np.random.default_rng(0) if self.steady else rng
        samples, seams = self._tightly(rng) if self._tight else self._in_order()
        return Batches.cut(samples, seams[:: self._rows], seams)

    def _in_order(self) -> tuple[np.ndarray, np.ndarray]:
        """Open a row when the next sample does not fit, as the collator does. Costs one step a row."""
        ends = np.append(0, np.cumsum(self._lengths, dtype=np.int64))
        seams, start = [], 0
        while start < self.size:
            seams.append(start)
            start = int(ends.searchsorted(ends[start] + self._width, side="right")) - 1
        return positions(self.size), np.array(seams)

    def _tightly(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Start each row with the longest sample left, and fill it with a random subset that sums up.

        The search runs on the histogram of lengths, so its cost does not grow with the samples,
        which are handed to their places by linear sorts.

        A row is closed only when no sample left fits in it. Rows go to batches at random, but
        keep their order inside one, so the collator's next fit opens a row exactly at each seam.
        """
        lengths, counts = np.unique(self._lengths, return_counts=True)
        places, sizes = _rows(lengths.astype(np.int64), counts, self._width, rng)
        samples = rng.permutation(positions(self.size))
        packed = np.empty_like(samples)
        packed[rising(places)] = samples[rising(self._lengths[samples])]

        by_batch = rising(rng.permutation(len(sizes)) // self._rows)
        starts, sizes = (np.cumsum(sizes) - sizes)[by_batch], sizes[by_batch]
        seams = np.cumsum(sizes) - sizes
        return packed[np.repeat(starts - seams, sizes) + positions(self.size)], seams


def _rows(
    lengths: np.ndarray, counts: np.ndarray, width: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Pack a histogram. Gives each place's length, as a position in `lengths`, and each row's size."""
    most_copies = 1 + int(lengths @ counts) // (width * PATTERNS)
    places, sizes = [], []
    while len(left := np.flatnonzero(counts)):
        row = _row(left[-1], lengths, counts, width, rng)
        uses = np.bincount(row)[row]
        copies = min(most_copies, 1 + int((counts[row] // uses).min()))
        counts[row] -= (copies - 1) * uses
        places.append(np.tile(row.astype(np.int32), copies))
        sizes.append(np.full(copies, len(row)))
    return np.concatenate(places), np.concatenate(sizes)


def _row(first: int, lengths: np.ndarray, counts: np.ndarray, width: int, rng: np.random.Generator) -> np.ndarray:
    """One row that starts with `first` and has room for no more. It is taken out of `counts`."""
    row = [np.array([first])]
    counts[first] -= 1
    room = width - int(lengths[first])
    while True:
        fitting = np.cumsum(counts[: lengths.searchsorted(room, side="right")])
        if not fitting.any():
            return np.concatenate(row)
        most = min(CANDIDATES, 16 + SEARCH_BITS // (room + 1), fitting[-1])
        drawn = fitting.searchsorted(rng.choice(fitting[-1], most, replace=False), side="right")
        # Only the end of a wide row needs a search.
        outright = np.cumsum(lengths[drawn]) <= max(room - 4 * int(lengths[first]), 0)
        if outright.any():
            taken = drawn[outright]
        else:
            drawn = np.sort(drawn)[::-1]  # long ones first: the short are needed for the last gaps
            taken = drawn[_subset(lengths[drawn].tolist(), room)]
        np.subtract.at(counts, taken, 1)
        room -= int(lengths[taken].sum())
        row.append(taken)


def _subset(lengths: list[int], room: int) -> list[int]:
    """The positions of lengths with the largest sum within `room`, from as early as possible.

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
            chosen.append(position)
            total -= lengths[position]
    return chosen
