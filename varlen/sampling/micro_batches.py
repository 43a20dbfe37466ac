"""Cutting one global batch into micro-batches, padded or packed, and dealing them to the ranks."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from heapq import heappop, heapreplace

import numpy as np

from varlen.errors import RecipeError
from varlen.recipe.batching import Batching
from varlen.sampling.batches import Batches
from varlen.sampling.budget import Budget, sizes_of
from varlen.sampling.items import Items
from varlen.sampling.sharing import groups, most_common, separate
from varlen.sampling.sizes import ItemSizes
from varlen.sampling.strategies.runs import line_up

# The search for the cheapest cut takes batches × candidate cuts² operations. It gets about this many on one rank, and
# fewer on several, where evenness matters more.
SEARCH_OPERATIONS = 600_000

Row = list[int]


class MicroPlanner:
    """Plans any set of the `items`, as a pure function, so that all ranks find the same plan.

    Attributes:
        fixed: `global_batch.micro_batches`.
    """

    def __init__(self, batching: Batching, items: Items, world_size: int) -> None:
        self.sizes, self._budget = sizes_of(batching, items)
        self.fixed = batching.global_batch.micro_batches if batching.global_batch else None
        self._batching, self._world_size = batching, world_size
        self._cutter = PaddedLine if batching.pack is None else PackedRows

    def plan(self, chosen: np.ndarray) -> list[list[np.ndarray]]:
        """For each rank, equally many micro-batches of one or more `chosen` items, the costliest first.

        A micro-batch is empty only where there are fewer items than micro-batches.
        """
        ranks = self._plan(chosen)
        if self.fixed and len(ranks[0]) > self.fixed:
            raise self.too_few(len(ranks[0]))
        return ranks

    def needed(self, chosen: np.ndarray) -> int:
        """The micro-batches that each rank needs for these items."""
        if most_common(sizes := self.sizes.take(chosen)) > 1:
            return len(self._plan(chosen)[0])
        return -(-self._cutter(sizes, self._budget).fewest() // self._world_size) if len(chosen) else 0

    def too_few(self, needed: int) -> RecipeError:
        limits = [key for key in ("max_tokens", "batch_size", "group_by", "distinct") if getattr(self._batching, key)]
        return RecipeError(
            f"batching.global_batch.micro_batches: a global batch does not fit into {self.fixed} on each rank, under "
            f"batching.{' and batching.'.join(limits)}. Set micro_batches to {needed}, or remove it and let varlen "
            "use as few as fit"
        )

    def _plan(self, chosen: np.ndarray) -> list[list[np.ndarray]]:
        """The plan with the `fixed` number of micro-batches for a rank, or with as few more as it takes."""
        sizes, world_size = self.sizes.take(chosen), self._world_size
        cutter = self._cutter(sizes, self._budget)
        each = max(self.fixed or 1, -(-max(cutter.fewest(), most_common(sizes)) // world_size))
        while True:
            cuts = [separate(cut, sizes, self._budget, seed=0) for cut in cutter.cuts(each, world_size)]
            if cuts := [cut for cut in cuts if len(cut) <= each * world_size]:
                break
            each += 1
        plans = []
        for batches in cuts:
            costs = sizes.batch_costs(batches).tolist()
            in_turn = [[*range(len(costs))[rank * each : (rank + 1) * each]] for rank in range(world_size)]
            for hands in deal(costs, world_size, each), in_turn:
                hands = [sorted(hand, key=costs.__getitem__, reverse=True) for hand in hands]
                plans.append((max(sum(costs[at] for at in hand) for hand in hands), batches, hands))
        _, batches, hands = min(plans, key=lambda plan: plan[0])
        return [[chosen[batches[at]] for at in hand] + [chosen[:0]] * (each - len(hand)) for hand in hands]


def deal(costs: Sequence[float], hands: int, least: int) -> list[list[int]]:
    """Give the costliest to the hand that has the least so far, and so on. Each gets `least`, if there are enough.

    Returns:
        For each hand, its places in `costs`, the costliest first.

    >>> deal([3, 9, 4, 1], hands=2, least=1)
    [[1], [2, 0, 3]]
    >>> deal([3, 9, 4, 1], hands=2, least=2)
    [[1, 3], [2, 0]]
    """
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads: list[tuple[float, int]] = [(0, hand) for hand in range(hands)]
    spare = len(costs) - hands * least  # how many can go to hands that have their `least` already
    for place in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        while spare <= 0 and len(dealt[loads[0][1]]) >= least:
            heappop(loads)
        load, hand = loads[0]
        spare -= len(dealt[hand]) >= least
        dealt[hand].append(place)
        heapreplace(loads, (load + costs[place], hand))
    return dealt


class PaddedLine:
    """The items of one global batch, in a line that is then cut: label after label, and each one's widest first."""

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


class PackedRows:
    """The items of one global batch, packed into as few rows as can be, which are then shared out evenly."""

    def __init__(self, sizes: ItemSizes, budget: Budget) -> None:
        self._budget = budget
        self._widths: list[int] = sizes.widths[0].tolist()
        self._costs: list[int] = sizes.costs[0].tolist()
        self._groups = [self._pack(group.tolist()) for group in groups(sizes)]

    def fewest(self) -> int:
        """The fewest batches that the budget allows."""
        return sum(-(-len(rows) // self._budget.rows) for rows in self._groups)

    def cuts(self, each: int, world_size: int) -> list[Batches]:
        """The one way to make `each` batches for every rank. Where it can, it gives them rank after rank."""
        parts, counts = self._groups, [-(-len(rows) // self._budget.rows) for rows in self._groups]
        if len(parts) == 1 and world_size > 1:  # each rank packs an even share, unless that gives one more rows
            shares = [self._pack(share) for share in deal(self._costs, world_size, each) if share]
            if max(map(len, shares)) <= max(each, -(-len(parts[0]) // world_size)):
                parts, counts = shares, [each] * len(shares)
        members = [[item for row in rows for item in row] for rows in parts]
        costs = [sum(self._costs[item] for item in items) for items in members]
        # The batches beyond the fewest go to the parts whose batches cost most.
        for _ in range(each * world_size - sum(counts)):
            counts[max(range(len(counts)), key=lambda at: (counts[at] < len(members[at]), costs[at] / counts[at]))] += 1
        batches = [batch for part in zip(parts, members, counts) for batch in self._cut(*part)]
        rows = [row for batch in batches for row in batch]
        row_starts = np.cumsum([0, *map(len, rows[:-1])])
        starts = row_starts[np.cumsum([0, *map(len, batches[:-1])])]
        return [Batches.cut(np.array([item for row in rows for item in row]), starts, row_starts).split(sum(counts))]

    def _pack(self, items: list[int]) -> list[Row]:
        """Put the widest item into the fullest row that has room for it, and so on."""
        rows: list[Row] = []
        rooms: list[tuple[int, int]] = []  # the room left in each row, and its number, in ascending order
        for item in sorted(items, key=self._widths.__getitem__, reverse=True):
            width = self._widths[item]
            if (at := bisect_left(rooms, (width, 0))) < len(rooms):
                room, number = rooms.pop(at)
            else:
                room, number = self._budget.tokens, len(rows)
                rows.append([])
            rows[number].append(item)
            insort(rooms, (room - width, number))
        return rows

    def _cut(self, rows: list[Row], items: list[int], count: int) -> list[list[Row]]:
        """At most `count` batches of like cost. With a row for each, the items are dealt afresh, if they then fit."""
        if len(rows) <= count:
            even = [[items[at] for at in hand] for hand in deal([self._costs[at] for at in items], count, 1) if hand]
            if all(sum(self._widths[item] for item in row) <= self._budget.tokens for row in even):
                rows = even
        return [rows[first::count] for first in range(min(count, len(rows)))]
