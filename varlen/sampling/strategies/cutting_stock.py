"""Packing all rows at once, for items that are few to a row and alike in length.

Filling one row after another uses up the short items early, and leaves long ones that do not fit together.
This is the cutting stock problem, and Gilmore and Gomory's method solves it: the items are put into classes
by length, a pattern says how many of each class share a row, and the simplex method finds how many rows of
each pattern cover all items. Patterns are never listed. A knapsack finds the one that helps most.

Every rank must find the same rows, so nothing here calls BLAS, whose rounding depends on the processor.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from varlen.sampling.batches import radix_argsort

# More classes lose less by rounding each item up to the longest in its class, but take more time and leave more
# items over for rows of their own. A class is to have about ITEMS_IN_A_CLASS.
MOST_CLASSES = 128
ITEMS_IN_A_CLASS = 48
# A row wider than this is measured in CELLS equal parts. Every count up to 8 divides that number.
WIDEST = 1024
CELLS = 840
# Items shorter than this share of a row are left over, to keep the knapsack quick.
SHORTEST = 1 / 16
# The search ends when no pattern is worth this much more than the row that it takes, or after this many pivots a class.
TOLERANCE = 5e-4
PIVOTS = 8


def in_cells(lengths: np.ndarray, width: int, cells: int) -> np.ndarray:
    """Lengths rounded up to parts of a row. Items whose cells add up to `cells` or less fit in `width`."""
    return (-(-lengths.astype(np.int64) * cells // width)).astype(np.int32)


@dataclass(frozen=True)
class PatternRows:
    """Rows that are given as classes of items, so that each epoch can put other items into them.

    Attributes:
        item_classes: each item's class.
        slot_classes: the class that each place in the rows takes, row after row. No class has more places than items.
        row_sizes: how many places each row has.
    """

    item_classes: np.ndarray
    slot_classes: np.ndarray
    row_sizes: np.ndarray

    def fill(self, shuffled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Hand out the items in this order. Gives the item in each place, and the items that are left over."""
        by_class = shuffled[radix_argsort(self.item_classes[shuffled])]
        have = np.bincount(self.item_classes)
        places = np.bincount(self.slot_classes, minlength=len(have))
        used = np.repeat(np.tile([True, False], len(have)), np.stack([places, have - places], axis=1).ravel())
        placed = np.empty(len(self.slot_classes), shuffled.dtype)
        placed[radix_argsort(self.slot_classes)] = by_class[used]
        return placed, by_class[~used]


def solve_rows(lengths: np.ndarray, width: int) -> PatternRows:
    """Nearly the fewest rows for `lengths`, each with its longest item first. A few items are left over."""
    if width > WIDEST:
        lengths, width = in_cells(lengths, width, CELLS), CELLS
    long_enough = lengths >= SHORTEST * width
    limits = _class_limits(lengths[long_enough], width)
    item_classes = np.where(long_enough, np.searchsorted(limits, lengths), len(limits))
    counts = np.bincount(item_classes, minlength=len(limits))[: len(limits)]
    slots, row_sizes = [], []
    for pattern, wanted in zip(*_simplex(limits, counts, width)):
        classes = np.flatnonzero(pattern)[::-1]
        copies = int(min(max(wanted + 1e-6, 0), (counts[classes] // pattern[classes]).min()))
        counts -= copies * pattern
        slots.append(np.tile(np.repeat(classes, pattern[classes]), copies))
        row_sizes.append(np.full(copies, pattern.sum()))
    return PatternRows(item_classes, np.concatenate(slots), np.concatenate(row_sizes))


def _class_limits(lengths: np.ndarray, width: int) -> np.ndarray:
    """The longest length of each class, in ascending order. Classes are narrow where there are many items."""
    counts = np.bincount(lengths)
    distinct = np.flatnonzero(counts)
    classes = min(MOST_CLASSES, 16 + len(lengths) // ITEMS_IN_A_CLASS)
    weights = np.cumsum(np.sqrt(counts[distinct]))
    ends = np.searchsorted(weights, np.arange(1, classes) * (weights[-1] / classes))
    # No class may reach across a half, a third and so on of the row: its shorter items would lose a place.
    fractions = np.searchsorted(distinct, width // np.arange(1, 9), side="right") - 1
    return distinct[np.union1d(ends, fractions[fractions >= 0])]


def _simplex(sizes: np.ndarray, counts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """As many patterns as classes, `[patterns, classes]`, and the rows of each, which need not be whole numbers."""
    most = width // sizes
    patterns, inverse, rows = np.diag(most), np.diag(1 / most), counts / most
    for _ in range(PIVOTS * len(sizes)):
        prices = inverse.cumsum(axis=0)[-1]
        entering = _best_patterns(sizes, prices, width)
        if not entering:
            break
        for classes in entering:
            direction = inverse[:, classes].cumsum(axis=1)[:, -1]
            if direction.cumsum()[-1] <= 1 + TOLERANCE:
                continue  # an earlier pivot has changed the prices
            ratios = np.divide(rows, direction, out=np.full(len(rows), np.inf), where=direction > 1e-7)
            leaving = int(ratios.argmin())
            pivot_row = inverse[leaving] / direction[leaving]
            inverse -= direction[:, None] * pivot_row
            rows = np.maximum(rows - direction * ratios[leaving], 0)
            inverse[leaving], rows[leaving] = pivot_row, ratios[leaving]
            patterns[leaving] = np.bincount(classes, minlength=len(sizes))
    return patterns, rows


def _best_patterns(sizes: np.ndarray, prices: np.ndarray, width: int) -> list[list[int]]:
    """The few most valuable rows at these prices, each as a list of classes. None if no row is worth adding."""
    # value[width + room] is the most that fits in `room`. A negative room has the value minus infinity.
    value = np.append(np.full(width, -np.inf), np.zeros(width + 1))
    shortest = int(sizes[0])
    windows = sliding_window_view(value, shortest)
    for start in range(width + shortest, 2 * width + 1 - shortest, shortest):
        value[start : start + shortest] = np.maximum((windows[start - sizes] + prices[:, None]).max(axis=0), 0)
    worth = prices + value[2 * width - sizes]
    found = []
    for first in np.argsort(-worth, kind="stable")[:4].tolist():
        if worth[first] > 1 + TOLERANCE:
            classes, end = [first], 2 * width - sizes[first]
            while value[end] > 0:
                classes.append(int((prices + value[end - sizes]).argmax()))
                end -= sizes[classes[-1]]
            found.append(classes)
    return found
