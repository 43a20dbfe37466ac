"""Builds an epoch's batches with the recipe's strategy, held to one number of batches in every epoch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from varlen.recipe.batching import Batching
from varlen.sampling.batches import Batches
from varlen.sampling.budget import Budget
from varlen.sampling.sizes import ItemSizes
from varlen.sampling.strategies import Strategy
from varlen.sampling.strategies.bands import Bands
from varlen.sampling.strategies.buckets import Buckets, quantile_boundaries
from varlen.sampling.strategies.packing import Packer
from varlen.sampling.strategies.row_bands import RowBands

# Where chance decides how many batches an epoch needs, these epochs set the number for all.
TRIAL_EPOCHS = (0, 1, 2, 3)
# An epoch that needs more is drawn again this many times, and then takes the batches of a trial epoch.
ATTEMPTS = 16


class BatchBuilder:
    """Builds each epoch's batches, before they are assigned to ranks.

    Args:
        key: the seed of every random draw.
        keep_order, version: as for `Packer`.
        trials: the epochs that set `count`, where it depends on chance.

    Attributes:
        size: the items in an epoch, including those that `drop_last` takes out.
        count: the most batches that an epoch has. With `full_only`, the full batches that every epoch has.
        full_only: batches short of the budget's rows are left out.
        version: the earliest version of a state whose plan this is.
    """

    def __init__(
        self,
        batching: Batching,
        sizes: ItemSizes,
        budget: Budget,
        key: Sequence[int],
        *,
        keep_order: bool,
        version: int,
        trials: Sequence[int] = TRIAL_EPOCHS,
    ) -> None:
        self.full_only = drops_short_batches(batching, sizes)
        self._budget, self._key = budget, key
        self._strategy = strategy = _strategy(batching, sizes, budget, keep_order, version)
        self.version = strategy.version if isinstance(strategy, Packer) else 1
        self.size = strategy.size
        if isinstance(strategy, Bands):
            counts = strategy.counts()
        else:
            counts = [len(self._draw(epoch, 0, 0)) for epoch in (trials[:1] if strategy.steady else trials)]
        self.count = min(counts) if self.full_only else max(counts)
        self._fallback_epoch = next((epoch for epoch, count in zip(trials, counts) if count == self.count), 0)

    def size_in(self, epoch: int) -> int:
        return self.size

    def build(self, epoch: int, count: int, most: int | None = None) -> Batches:
        """The epoch's batches. Splitting some (or with `full_only`, dropping some) brings them to `count`.

        A draw is repeated if it has more batches than both `count` and `most`, which is by default `self.count`.
        """
        most = max(count, self.count if most is None else most)
        for attempt in range(ATTEMPTS):
            batches = self._draw(epoch, attempt, count)
            if len(batches) >= count if self.full_only else len(batches) <= most:
                return batches
        return self._draw(self._fallback_epoch, 0, count)

    def _draw(self, epoch: int, attempt: int, count: int) -> Batches:
        batches = self._strategy.draw(np.random.default_rng([*self._key, epoch, attempt, 1]), epoch, count)
        return batches.take(batches.rows == self._budget.rows) if self.full_only else batches


def drops_short_batches(batching: Batching, sizes: ItemSizes) -> bool:
    """Items that differ in rows seldom add up to `batch_size` exactly, so none of their batches counts as short."""
    return bool(batching.drop_last and batching.batch_size) and sizes.rows is None


def _strategy(batching: Batching, sizes: ItemSizes, budget: Budget, keep_order: bool, version: int) -> Strategy:
    shuffle, buckets = batching.shuffle, batching.buckets
    if not len(sizes):
        return Buckets(sizes, budget, (), None, shuffle=False)
    if batching.pack is not None:
        return Packer(sizes.widths[0], budget, keep_order=keep_order, shuffle=shuffle, version=version)
    if buckets is None and batching.max_padding < 1:
        if sizes.rows is not None:
            return RowBands(sizes, sizes.rows, budget, batching.max_padding, shuffle=shuffle)
        full_only = drops_short_batches(batching, sizes)
        return Bands(sizes, budget, batching.max_padding, full_only=full_only, shuffle=shuffle)
    boundaries = quantile_boundaries(sizes.lengths.sum(axis=0), buckets) if isinstance(buckets, int) else buckets or ()
    return Buckets(sizes, budget, boundaries, batching.bucket_shares, shuffle=shuffle)
