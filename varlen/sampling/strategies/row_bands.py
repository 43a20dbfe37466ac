"""`max_padding` for items that differ in their number of rows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from varlen.sampling.batches import Batches
from varlen.sampling.budget import Budget
from varlen.sampling.sizes import ItemSizes
from varlen.sampling.strategies.bands import Bands

# How often the bands are narrowed before the items are simply sorted.
NARROWINGS = 5


class RowBands:
    """Orders the items as `Bands` would if each had the mean number of rows, and fills batches in that order.

    Such batches reach across the bands' borders and so have more padding than was planned. A trial draw
    measures it, and the bands are narrowed until it is within `max_padding`.
    """

    def __init__(
        self, sizes: ItemSizes, rows: np.ndarray, budget: Budget, max_padding: float, *, shuffle: bool
    ) -> None:
        self._sizes, self._budget = sizes, budget
        self.size, self.steady = len(sizes), not shuffle
        mean_rows = rows.sum(axis=1, dtype=np.int64) / self.size
        mean_sizes = sizes.with_rows(mean_rows)
        mean_budget = replace(budget, rows=max(1, int(budget.rows / max(mean_rows.max(), 1))))
        real, aim = int(sizes.lengths.sum(dtype=np.int64)), max_padding
        for narrowing in range(NARROWINGS + 1):
            self._bands = Bands(mean_sizes, mean_budget, aim, full_only=False, shuffle=shuffle)
            if self._bands.sorted_only or not aim:
                break
            padded = int(self.draw(np.random.default_rng(0), 0, 0).padded_costs(sizes.widths, rows).sum())
            excess = 1 - real / max(padded, 1) - 0.95 * max_padding
            if excess <= 0:
                break
            aim = max(aim - 1.5 * excess, aim / 3) if narrowing + 1 < NARROWINGS else 0

    def draw(self, rng: np.random.Generator, epoch: int, count: int) -> Batches:
        return self._budget.fill(self._bands.draw(rng, epoch, 0).items, self._sizes)
