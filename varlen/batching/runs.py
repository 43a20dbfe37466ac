"""Samples lined up so that neighbours have like widths, and what shuffling a stretch of them costs."""

from __future__ import annotations

from bisect import bisect_left, bisect_right

import numpy as np

from varlen.batching.batches import rising


class Runs:
    """The samples in line, widest first, as runs of equal widths.

    Attributes:
        order: the samples in line.
        edges: where each run starts in the line, and the line's end.
        widths: `[fields, runs]`.
    """

    def __init__(self, widths: np.ndarray, batches: float) -> None:
        """Line up `[fields, samples]` widths that will make about this many batches."""
        self.order = _line_up(widths, batches)
        lined = widths.take(self.order, axis=1)
        starts = np.flatnonzero(np.append(True, (lined[:, 1:] != lined[:, :-1]).any(axis=0)))
        self.edges = np.append(starts, len(self.order))
        self.widths = lined[:, starts].astype(np.int64)
        self._edges = self.edges.tolist()

    def width(self, start: int, stop: int) -> int:
        """The width of a batch that holds this whole stretch of the line."""
        first = bisect_right(self._edges, start) - 1
        if len(self.widths) == 1:
            return self.widths.item(first)
        return int(self.widths[:, first : bisect_left(self._edges, stop)].max(axis=1).sum())

    def expected_widths(self, bounds: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For each stretch between `bounds`, the mean width of a batch of `rows` drawn from it.

        It takes no draw: b of m samples all lie among the narrowest x with probability C(x, b) / C(m, b).
        Costs a sort of the runs, however many samples they hold.
        """
        cuts = np.union1d(self.edges, bounds)
        stretch = np.searchsorted(bounds, cuts[:-1], side="right") - 1
        run = np.searchsorted(self.edges, cuts[:-1], side="right") - 1
        sizes = np.diff(bounds)
        drawn = np.minimum(rows, sizes)
        all_ways, drawn = _log_ways(sizes, drawn)[stretch], drawn[stretch]
        expected = np.zeros(len(sizes))
        for widths in self.widths[:, run]:
            falling = np.lexsort((-widths, stretch))
            counts = np.diff(cuts)[falling]
            narrower = bounds[stretch + 1] - np.cumsum(counts)
            at_most = np.exp(_log_ways(narrower + counts, drawn) - all_ways)
            below = np.exp(_log_ways(narrower, drawn) - all_ways)
            expected += np.bincount(stretch, (at_most - below) * widths[falling])
        return expected

    def shuffled_ties(self, bounds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The line, with a fresh order inside each run that one of the `bounds` cuts in two."""
        order = self.order.astype(np.intp)  # the size that NumPy shuffles fastest
        after = np.searchsorted(self.edges, bounds)
        for run in np.unique(after[self.edges[after] != bounds]).tolist():
            rng.shuffle(order[self._edges[run - 1] : self._edges[run]])
        return order


def _log_ways(pool: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """The logarithm of `pool! / (pool - drawn)!`, and minus infinity where the pool is too small."""
    ways = _log_factorial(pool) - _log_factorial(np.maximum(pool - drawn, 0))
    return np.where(pool < drawn, -np.inf, ways)


def _log_factorial(number: np.ndarray) -> np.ndarray:
    """Stirling's series, without its constant. The error is 0.0005 at 0 and falls fast."""
    z = number + 1.0
    return (z - 0.5) * np.log(z) - z + (1 / 12 - 1 / (360 * z * z)) / z


def _line_up(widths: np.ndarray, batches: float) -> np.ndarray:
    """Sort by one field. With several, cut that line into strips and sort each by the next field.

    Strips run in turn down and up, so that the line has no jump. There are as many as make a
    batch about equally wide in every field, by each field's spread once those before it are known.
    """
    if len(widths) == 1:
        return rising(widths.max() - widths[0])
    widths = widths[np.argsort(-np.ptp(widths, axis=1), kind="stable")]
    spreads = np.diag(np.linalg.cholesky(np.cov(widths, bias=True) + np.eye(len(widths))))
    side = (spreads.prod() / batches) ** (1 / len(widths))
    strip = np.zeros(widths.shape[1], dtype=np.int64)
    order = np.arange(len(strip))
    strips = 1
    for field, spread in zip(widths, spreads):
        key = np.where(strip % 2, field[order], -field[order])
        order = order[np.lexsort((key, strip))]
        strips *= max(1, round(spread / side))
        strip = np.arange(len(order)) * strips // len(order)
    return order
