"""Padded micro-batches: the items are sorted by width into a line, and the line is cut."""

from __future__ import annotations

import math
from bisect import bisect_right

import numpy as np

from varlen.sampling.batches import Batches
from varlen.sampling.budget import Budget
from varlen.sampling.sharing import groups
from varlen.sampling.sizes import ItemSizes
from varlen.sampling.strategies.runs import line_up

# The search for the cheapest cut takes batches × candidate cuts² operations. It gets about this many on one rank, and
# fewer on several, where evenness matters more.
SEARCH_OPERATIONS = 600_000


class PaddedLine:
    """The items of one global batch, label after label, and within each the widest first."""

    def __init__(self, sizes: ItemSizes, budget: Budget) -> None:
        self._budget, members, widths = budget, groups(sizes), sizes.widths
        if sizes.shapes is not None:  # the line keeps sums small, and a shape costs the product of its sides
            widths = (256 * np.log1p(sizes.shapes.reshape(-1, len(sizes)))).astype(np.int64)
            widths = widths[np.ptp(widths, axis=1) > 0] if np.ptp(widths, axis=1).any() else widths[:1]
        batches = max(budget.batches_for(sizes) / len(members), 4)
        self._order = np.concatenate([group[line_up(widths[:, group], batches)] for group in members])
        self._sides = sizes.sides[..., self._order].astype(np.int64)
        rows = np.ones_like(sizes.costs) if sizes.rows is None else sizes.rows[:, self._order]
        self._rows_before = np.insert(rows.cumsum(axis=1), 0, 0, axis=1)
        self._fields = list(zip(self._sides.tolist(), self._rows_before.tolist()))
        self._is_plain = self._sides.size == len(sizes) and sizes.rows is None
        # For a batch that starts at each place, the furthest stop that its label and its rows allow.
        stops = [np.searchsorted(each, each[:-1] + budget.field_rows, side="right") - 1 for each in self._rows_before]
        counts = list(map(len, members))
        stops += [np.repeat(np.cumsum(counts), counts), np.arange(len(sizes)) + budget.rows]
        self._furthest: list[int] = np.min(stops, axis=0).tolist()
        self._fullest = self._cut_under(budget.tokens, len(sizes))

    def fewest(self) -> int:
        """The fewest batches that the budget allows."""
        return len(self._fullest) - 1

    def cuts(self, each: int, world_size: int) -> list[Batches]:
        """Ways to make `each` batches for every rank: the most even, which is best with one each, and the cheapest."""
        even = self._most_even(each * world_size)
        candidates = int((SEARCH_OPERATIONS / world_size / len(even)) ** 0.5)
        if each == 1 or candidates <= len(even):
            return [even]
        return [even, self._cheapest(even, candidates, squared=world_size > 1)]

    def _cost(self, start: int, stop: int) -> int:
        return sum(
            (before[stop] - before[start]) * math.prod(max(side[start:stop]) for side in sides)
            for sides, before in self._fields
        )

    def _cut_under(self, cap: int, most: int) -> list[int]:
        """The bounds of batches that each take all that costs at most `cap`. It stops after `most` of them."""
        bounds, start, costs = [0], 0, self._fields[0][0][0]
        while start < len(costs) and len(bounds) <= most:
            if self._is_plain:  # a batch's first item is its costliest
                fitting = cap // (costs[start] or 1)
            else:
                stops = range(start + 1, self._furthest[start] + 1)
                fitting = bisect_right(stops, cap, key=lambda stop: self._cost(bounds[-1], stop))
            bounds.append(start := min(start + (fitting or 1), self._furthest[start]))
        return bounds

    def _most_even(self, count: int) -> Batches:
        """`count` batches of which the costliest is as cheap as can be."""
        bounds, size = self._fullest, len(self._order)
        low, high = 0, min(self._budget.tokens, max(self._cost(0, size), size))
        while high - low > 1 + high // 4096:
            middle = (low + high) // 2
            if (trial := self._cut_under(middle, count))[-1] == size:
                high, bounds = middle, trial
            else:
                low = middle
        return Batches.cut(self._order, np.array(bounds[:-1])).split(count)

    def _cheapest(self, allowed: Batches, candidates: int, squared: bool) -> Batches:
        """As many batches as are `allowed`, with the least cost in all, by dynamic programming.

        Costs that are `squared` give batches that are more alike, and so easier to deal evenly.
        """
        places = np.arange(len(self._order) + 1)
        if len(self._order) > candidates:  # costly items need cuts closer together
            weight = np.sqrt(self._sides.prod(axis=1).sum(axis=0) + 1).cumsum()
            spread = np.searchsorted(weight, np.linspace(0, weight[-1], candidates))
            places = np.union1d(allowed.stops, spread)
        # costs[i, j] is that of the batch from places[j] to places[i + 1].
        starts, stops = places[:-1], places[1:, None]
        widest = np.maximum.reduceat(self._sides, starts, axis=2)[..., None] * (stops > starts)
        rows = self._rows_before[:, stops] - self._rows_before[:, None, starts]
        costs = (rows * np.maximum.accumulate(widest, axis=2).prod(axis=1)).sum(axis=0, dtype=np.float64)
        costs[(stops <= starts) | (stops > np.array(self._furthest)[starts]) | (costs > self._budget.tokens)] = np.inf
        costs = costs * costs if squared else costs
        # best[k, p] is the least cost of k batches that end at places[p].
        best = np.full((len(allowed) + 1, len(places)), np.inf)
        best[0, 0] = 0
        for number in range(len(allowed)):
            np.min(costs + best[number, :-1], axis=1, out=best[number + 1, 1:])
        chosen = [len(places) - 1]
        for earlier in best[-2::-1]:
            chosen.append(int((costs[chosen[-1] - 1] + earlier[:-1]).argmin()))
        return Batches.cut(self._order, places[chosen[:0:-1]])
