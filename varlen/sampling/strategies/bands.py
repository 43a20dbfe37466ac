"""`max_padding`: the most random batches whose expected padding is within a given share.

The items are sorted by width into a line, and the line is cut into bands. An epoch shuffles each band and
cuts it into batches, so wide bands give randomness and narrow ones give little padding.

    widths   90 71 60 52 | 48 45 41 40 38 37 | 35 34 34 33 33 32 32 31      one epoch
             90 71 | 60 52 48 45 | 41 40 38 37 35 34 | 34 33 33 32 32 31    the next

A band of m items where widths fall by s an item wastes about s·m²/2 steps, and repeats about
rows²/2 pairs of batch-mates whatever its size. The best trade therefore has m ∝ rows/√s, which
leaves one number to search for: how many bands. The cuts then move from epoch to epoch, which
costs no padding and halves the pairs that can meet again.

Building costs one linear sort and a search over the distinct widths. An epoch costs one shuffle.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from varlen.sampling.batches import Batches, ranges
from varlen.sampling.budget import Budget, with_mean_rows
from varlen.sampling.sizes import ItemSizes
from varlen.sampling.strategies.runs import WidthRuns

# How far the cuts are shifted in successive epochs, as a share of a band.
PHASES = (0.1, 0.5, 0.9, 0.3, 0.7)
# Single epochs scatter around the expected padding, so the search aims a little under the limit.
AIM = 0.98
# A band's widest item sets its rows. Bands are kept narrow enough that this multiplies the batches by at most:
SLACK = 1.06
BISECTIONS = 6
# For items that differ in their rows: how many ever narrower bands are tried, and the `AIM` of a trial draw.
TRIES = 5
TRIAL_AIM = 0.95


@dataclass(frozen=True)
class BandCuts:
    """Where each band starts in the line (and where the last ends), and the rows of its batches."""

    bounds: np.ndarray
    rows: np.ndarray

    @property
    def batches(self) -> np.ndarray:
        return -(-np.diff(self.bounds) // self.rows)

    def starts(self) -> np.ndarray:
        """Where each batch starts in the line."""
        within = ranges(np.zeros_like(self.rows), self.batches) * np.repeat(self.rows, self.batches)
        return np.repeat(self.bounds[:-1], self.batches) + within


class Bands:
    """Draws an epoch's batches within `max_padding`, or the tightest ones if that is out of reach.

    Args:
        full_only: the batch that is short of `budget.rows` will be dropped.

    Attributes:
        count: about how many bands there are. None if `max_padding` is out of reach, so that only items of equal
            width change places.
    """

    def __init__(self, sizes: ItemSizes, budget: Budget, max_padding: float, *, full_only: bool, shuffle: bool) -> None:
        self._budget, self._shuffle, self.size = budget, shuffle, len(sizes)
        real_steps = int(sizes.lengths.sum(dtype=np.int64))
        self._most_steps = real_steps / (1 - AIM * max_padding)
        self._rows = budget.fixed_rows(sizes)
        self._full_only = full_only
        cost = real_steps if sizes.costs is sizes.widths else sizes.costs.sum(dtype=np.float64)
        self._runs = WidthRuns(sizes, max(1, self.size / budget.rows, cost / budget.tokens))
        self._scale = self._band_scale()
        self.count = self._fewest_bands()
        self._cuts = [self._cut(self.count, phase, budget) for phase in PHASES]

    def counts(self) -> list[int]:
        """The numbers of batches that epochs can have; with `full_only`, of full ones."""
        if self._full_only:
            return [int((np.diff(c.bounds) // c.rows)[c.rows == self._budget.rows].sum()) for c in self._cuts]
        return [int(cuts.batches.sum()) for cuts in self._cuts]

    def __call__(self, rng: np.random.Generator, epoch: int, count: int) -> Batches:
        """The epoch's batches. Under a token budget they are thinned evenly to come near `count`."""
        turn = epoch % len(PHASES) if self._shuffle else 0
        rng = rng if self._shuffle else np.random.default_rng(0)
        cuts = self._cuts[turn]
        if not (self._rows or self._full_only) and cuts.batches.sum() < count:
            cuts = self._thinned(cuts, PHASES[turn], count)
        order = self._runs.shuffled_ties(cuts.bounds, rng)
        if self._full_only and self._rows:
            # The batch to be dropped is drawn from everywhere, or the longest would never be seen.
            spare = rng.choice(self.size, self.size % self._rows, replace=False)
            order = np.append(np.delete(order, spare), order[spare])
        mix = rng.shuffle if self._shuffle else np.ndarray.sort
        for start, stop in zip(cuts.bounds.tolist(), cuts.bounds[1:].tolist()):
            mix(order[start:stop])
        return Batches.cut(order, cuts.starts())

    def _band_scale(self) -> np.ndarray:
        """At the start of each run, the share of all bands that should lie before it."""
        widths, counts = self._runs.widths, np.diff(self._runs.edges)
        falls = np.abs(np.diff(widths, axis=1)).sum(axis=0)
        rows = self._budget.rows_at(self._runs.costs[:, :-1].sum(axis=0))
        scale = np.cumsum(np.sqrt(falls * (counts[:-1] + counts[1:])) / rows)
        return np.append(0, scale / scale[-1:])

    def _fewest_bands(self) -> float | None:
        """The smallest count of bands that is acceptable in every phase; None if there is none."""

        verdicts: dict[bytes, bool] = {}  # by their bounds: counts that are close give the same cuts

        def is_acceptable(cuts: BandCuts) -> bool:
            if (key := cuts.bounds.tobytes() + cuts.rows.tobytes()) not in verdicts:
                verdicts[key] = self._within_padding(cuts) and self._nearly_full(cuts)
            return verdicts[key]

        def enough(count: float) -> bool:
            return all(is_acceptable(self._cut(count, phase, self._budget)) for phase in PHASES)

        low, high = 0.0, 0.0
        while not enough(high):
            if high > 16 * len(self._scale):
                return None
            low, high = high, 2 * high + 1
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if enough(middle) else (middle, high)
        return high

    def _within_padding(self, cuts: BandCuts) -> bool:
        widths = self._runs.expected_maxima(self._runs.widths, cuts.bounds, cuts.rows)
        return np.diff(cuts.bounds) @ widths <= self._most_steps

    def _nearly_full(self, cuts: BandCuts) -> bool:
        """Whether the bands make few more batches than their expected costs need."""
        if self._rows:
            return True
        sizes, costs = np.diff(cuts.bounds), self._runs.expected_maxima(self._runs.costs, cuts.bounds, cuts.rows)
        needed = sizes / self._budget.rows_at(costs.round().astype(np.int64))
        return (sizes / cuts.rows).sum() <= SLACK * needed.sum()

    def _cut(self, count: float | None, phase: float, budget: Budget) -> BandCuts:
        """About `count` bands, or for None one at every run, each grown to a whole number of batches."""
        wanted = self._runs.edges[1:]
        if count is not None:
            wanted = wanted[np.diff(np.floor(self._scale * count + phase), append=np.inf) > 0]
        if not self._rows:
            return self._cut_in_turn(wanted.tolist(), budget)
        # The short batch saves most padding among the widest. One that will be dropped goes last.
        spare = self.size % self._rows
        lead, end = (0, self.size - spare) if self._full_only else (spare, self.size)
        grown = np.minimum(wanted + (lead - wanted) % self._rows, end)
        bounds = np.unique(np.append([0, self.size], grown))
        return BandCuts(bounds, np.full(len(bounds) - 1, self._rows))

    def _cut_in_turn(self, wanted: list[int], budget: Budget) -> BandCuts:
        """Cut bands one after another, because each one's rows depend on where it starts."""
        bounds, all_rows = [0], []
        while (start := bounds[-1]) < self.size:
            least = stop = wanted[bisect_right(wanted, start)]
            rows = math.inf
            # With several fields, growing a band can widen it, and then fewer rows fit.
            while (fit := budget.rows_in(self._runs.cost(start, stop))) < rows:
                rows = fit
                stop = min(least + (start - least) % fit, self.size)
            bounds.append(stop)
            all_rows.append(rows)
        return BandCuts(np.array(bounds), np.array(all_rows))

    def _thinned(self, cuts: BandCuts, phase: float, count: int) -> BandCuts:
        """The same bands under the smallest budget that needs no more than `count` batches.

        Halving a few batches would also reach `count`, but leave ranks with unlike costs.
        """
        low, high = self._budget.tokens // 2, self._budget.tokens
        best = cuts
        while high - low > 1 + high // 1024:
            middle = (low + high) // 2
            trial = self._cut(self.count, phase, replace(self._budget, tokens=middle))
            if trial.batches.sum() <= count:
                best, high = trial, middle
            else:
                low = middle
        return best if self.count is None or self._within_padding(best) else cuts


def row_bands(sizes: ItemSizes, budget: Budget, max_padding: float, *, shuffle: bool) -> Callable[..., Batches]:
    """For items that differ in their rows: order them as if each had the mean, and fill batches in that order.

    Such batches reach across the bands' borders and so have more padding than was planned. A trial draw
    measures it, and the bands are narrowed until it is within `max_padding`. If none are, the items are sorted.
    """
    mean_sizes, mean_budget = with_mean_rows(sizes, budget)
    real, aim = int(sizes.lengths.sum(dtype=np.int64)), max_padding

    def in_bands(rng: np.random.Generator, epoch: int, count: int) -> Batches:
        return budget.fill(bands(rng, epoch, 0).items, sizes)

    def in_line(rng: np.random.Generator, epoch: int, count: int) -> Batches:
        return budget.fill(runs.shuffled_ties(np.arange(len(sizes)), rng) if shuffle else runs.order, sizes)

    for _ in range(TRIES if max_padding else 0):
        bands = Bands(mean_sizes, mean_budget, aim, full_only=False, shuffle=shuffle)
        padded = replace(sizes, costs=sizes.widths).batch_costs(in_bands(np.random.default_rng(0), 0, 0)).sum()
        if (excess := 1 - real / max(int(padded), 1) - TRIAL_AIM * max_padding) <= 0:
            return in_bands
        if bands.count is None:
            break
        aim = max(aim - 1.5 * excess, aim / 3)
    runs = WidthRuns(mean_sizes, mean_budget.batches_for(mean_sizes))
    return in_line
