"""Packed micro-batches: the items are packed into as few rows as can be, which are then shared out evenly."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import heappop, heapreplace

import numpy as np

from varlen.sampling.batches import Batches
from varlen.sampling.budget import Budget
from varlen.sampling.sharing import groups
from varlen.sampling.sizes import ItemSizes

Row = list[int]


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


class PackedRows:
    """The items of one global batch, in rows of one label each."""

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
