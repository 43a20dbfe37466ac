"""Items sorted so that neighbours have like widths, and the padding to expect from shuffling a stretch of them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import chain

import numpy as np

from varlen.sampling.batches import radix_argsort
from varlen.sampling.sizes import ItemSizes

# Expected widths are worked out to one part in this many.
GRADES = 2048


class WidthRuns:
    """The items sorted into a line, widest first. A run is a stretch of the line with equal widths.

    Attributes:
        order: the items in line.
        edges: where each run starts in the line, and the line's end.
        widths, costs: `[fields, runs]`.
    """

    def __init__(self, sizes: ItemSizes, batches: float) -> None:
        """Sort items that will make about this many batches."""
        self.order = line_up(sizes.widths, batches)
        lined = sizes.widths.take(self.order, axis=1)
        starts = np.flatnonzero(np.append(True, (lined[:, 1:] != lined[:, :-1]).any(axis=0)))
        self.edges = np.append(starts, len(self.order))
        self.widths = lined[:, starts].astype(np.int64)
        self.costs = sizes.costs.take(self.order[starts], axis=1).astype(np.int64)
        self._edges = self.edges.tolist()
        self._coarse = self._coarse_edges()

    def cost(self, start: int, stop: int) -> int:
        """The cost of a row in a batch that holds this whole stretch of the line."""
        first = bisect_right(self._edges, start) - 1
        if len(self.widths) == 1:
            return self.costs.item(first)
        return int(self.costs[:, first : bisect_left(self._edges, stop)].max(axis=1).sum())

    def expected_maxima(self, values: np.ndarray, bounds: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For each stretch between `bounds`, the expected width or cost of a batch of `rows` drawn from it.

        `values` is `widths` or `costs`. The result is computed and not sampled:
        b of m items all lie among the narrowest x with probability C(x, b) / C(m, b).
        Costs a sort of the runs, however many items they hold. Of very many runs, neighbours
        count as wide as their first, which errs a little on the safe side.
        """
        cuts = np.sort(np.concatenate([self._coarse, bounds]))
        cuts = cuts[np.append(True, cuts[1:] != cuts[:-1])]  # several times as fast as `np.union1d`
        stretch = np.searchsorted(bounds, cuts[:-1], side="right") - 1
        run = np.searchsorted(self.edges, cuts[:-1], side="right") - 1
        sizes = np.diff(bounds)
        drawn = np.minimum(rows, sizes)
        all_ways, drawn = _log_ways(sizes, drawn)[stretch], drawn[stretch]
        expected = np.zeros(len(sizes))
        for widths in values[:, run]:
            falling = np.lexsort((-widths, stretch))
            counts = np.diff(cuts)[falling]
            narrower = bounds[stretch + 1] - np.cumsum(counts)
            at_most, below = np.exp(_log_ways(np.array([narrower + counts, narrower]), drawn) - all_ways)
            expected += np.bincount(stretch, (at_most - below) * widths[falling])
        return expected

    def shuffled_ties(self, bounds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The line, with a fresh order inside each run that one of the `bounds` cuts in two."""
        order = self.order.astype(np.intp)  # the size that NumPy shuffles fastest
        after = np.searchsorted(self.edges, bounds)
        for run in np.unique(after[self.edges[after] != bounds]).tolist():
            rng.shuffle(order[self._edges[run - 1] : self._edges[run]])
        return order

    def _coarse_edges(self) -> np.ndarray:
        """Edges so close that no piece between them spans more than 1/GRADES of the runs or of the width."""
        if len(self.widths) > 1:
            return self.edges
        widths = self.widths[0]
        by_count = np.arange(len(widths)) * GRADES // len(widths)
        by_width = widths * GRADES // (widths[0] + 1)
        return self.edges[np.concatenate([[True], (np.diff(by_count) | np.diff(by_width)) != 0, [True]])]


def _log_ways(pool: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """The logarithm of `pool! / (pool - drawn)!`, and minus infinity where the pool is too small."""
    ways = _log_factorial(pool) - _log_factorial(np.maximum(pool - drawn, 0))
    return np.where(pool < drawn, -np.inf, ways)


def _log_factorial(number: np.ndarray) -> np.ndarray:
    """Stirling's series, without its constant. The error is 0.0005 at 0 and falls fast."""
    z = number + 1.0
    return (z - 0.5) * np.log(z) - z + (1 / 12 - 1 / (360 * z * z)) / z


def line_up(widths: np.ndarray, batches: float) -> np.ndarray:
    """Sort by each item's widest field. With several fields, lay the line in strips if that is tighter."""
    by_widest = radix_argsort(widths.max() - widths.max(axis=0))
    if len(widths) == 1:
        return by_widest
    widths = widths[np.argsort(-np.ptp(widths, axis=1), kind="stable")]
    square = batches ** (1 / len(widths))
    orders = chain([by_widest], (_in_strips(widths, round(square * 2**power)) for power in range(3)))
    starts = np.arange(0, widths.shape[1], max(1, int(widths.shape[1] / batches)))
    return min(orders, key=lambda order: np.maximum.reduceat(widths.take(order, axis=1), starts, axis=1).sum())


def _in_strips(widths: np.ndarray, strips: int) -> np.ndarray:
    """Sort by one field, cut that line into strips, sort each by the next field, and so on.

    Strips run down and up in turn, so that the line has no jump.
    """
    size = widths.shape[1]
    order = np.arange(size)
    for depth, field in enumerate(widths):
        strip = np.arange(size) * min(strips**depth, size) // size
        order = order[np.lexsort((np.where(strip % 2, field[order], -field[order]), strip))]
    return order
