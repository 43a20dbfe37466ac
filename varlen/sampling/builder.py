"""Builds an epoch's batches with the recipe's strategy, held to one number of batches in every epoch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from varlen.recipe.batching import Batching
from varlen.sampling import sharing
from varlen.sampling.batches import Batches, members_of, radix_argsort
from varlen.sampling.budget import Budget
from varlen.sampling.order import hash_order
from varlen.sampling.sizes import ItemSizes
from varlen.sampling.strategies.bands import PHASES, Bands, row_bands
from varlen.sampling.strategies.packing import Packer
from varlen.sampling.strategies.shapes import Shapes

# Where chance decides how many batches an epoch needs, these epochs set the number for all.
TRIAL_EPOCHS = (0, 1, 2, 3)
# An epoch that needs more is drawn again this many times, and then takes the batches of a trial epoch.
ATTEMPTS = 16

Strategy = Callable[[np.random.Generator, int, int], Batches]
"""Draws an epoch's batches, given its number and how many batches the ranks will need, which it may aim for."""


class BatchBuilder:
    """Builds each epoch's batches, before they are assigned to ranks.

    Args:
        key: the seed of every random draw.
        trials: the epochs that set `count`, where it depends on chance.
        train: if false, the items come in the order that `batching.evaluate` says.

    Attributes:
        size: the items in an epoch, including those that `drop_last` takes out.
        count: the most batches that an epoch has. With `full_only`, the full batches that every epoch has.
    """

    def __init__(
        self,
        batching: Batching,
        sizes: ItemSizes,
        budget: Budget,
        key: Sequence[int],
        trials: Sequence[int] | None,
        train: bool,
    ) -> None:
        self.batching, self.sizes, self.budget, self.key, self.train = batching, sizes, budget, key, train
        in_order, self.size = not train and batching.evaluate == "in_order", len(sizes)
        self._separates = sizes.values is not None and not in_order
        if in_order or not len(sizes):
            self._strategy: Strategy = self._draw_in_order
        elif sizes.labels is None:
            self._strategy = self._choose(sizes)
        else:
            groups = [(items, self._choose(sizes.take(items))) for items in sharing.groups(sizes)]
            self._strategy = partial(_draw_groups, groups)
        # Groups have bands of their own, whose cuts go through all their phases.
        trials = trials or (TRIAL_EPOCHS if sizes.labels is None and not self._separates else range(len(PHASES)))
        self._first_draw: dict[int, Batches] = {}  # by its epoch, which need not be drawn again
        if isinstance(self._strategy, Bands) and not self._separates:
            counts = self._strategy.counts()
        else:
            self._first_draw[trials[0]] = first = self._draw(trials[0], 0, 0)
            self.size, counts = len(first.items), [len(first)]
            if (batching.shuffle or batching.bucket_shares) and (self._separates or not budget.fixed_rows(sizes)):
                counts += [len(self._draw(epoch, 0, 0)) for epoch in trials[1:]]
        self.count = min(counts) if self.full_only else max(counts)
        self._fallback_epoch = next((epoch for epoch, count in zip(trials, counts) if count == self.count), 0)

    @cached_property
    def full_only(self) -> bool:
        """Whether batches short of the budget's rows are left out."""
        return drops_short_batches(self.batching, self.sizes, self.budget)

    def build(self, epoch: int, count: int, most: int) -> Batches:
        """The epoch's batches, in order. Splitting some (or with `full_only`, dropping some) brings them to `count`.

        A draw is repeated if it has more batches than both `count` and `most`.
        """
        for attempt in range(ATTEMPTS):
            batches = self._draw(epoch, attempt, count)
            if len(batches) >= count if self.full_only else len(batches) <= max(count, most):
                break
        else:
            batches = self._draw(self._fallback_epoch, 0, count)
        if (self.batching.mix or not self.batching.shuffle) and (self.train or self.batching.evaluate == "in_order"):
            batches = batches.take(np.argsort(batches.items[batches.starts]))
        if self.batching.shuffle:
            batches = batches.take(np.random.default_rng([*self.key, epoch, 0, 2]).permutation(len(batches)))
        return batches

    def _draw(self, epoch: int, attempt: int, count: int) -> Batches:
        if attempt == 0 and epoch in self._first_draw:
            return self._first_draw[epoch]
        rng = np.random.default_rng([*self.key, epoch, attempt, 1])
        batches = self._strategy(rng, epoch, 0 if self._separates else count)
        if self._separates:
            seed = int(rng.integers(2**63)) if self.batching.shuffle else 0
            batches = sharing.separate(batches, self.sizes, self.budget, seed)
        return batches.take(batches.rows == self.budget.rows) if self.full_only else batches

    def _choose(self, sizes: ItemSizes) -> Strategy:
        """The strategy for all items, or for those of one label."""
        batching, budget, shuffle = self.batching, self.budget, self.batching.shuffle
        if batching.pack is not None:
            return Packer.best(sizes.widths[0], budget, shuffle)
        one_batch = sizes.labels is not None and budget.holds(np.arange(len(sizes)), sizes)
        if batching.buckets is None and batching.max_padding < 1 and not one_batch:
            if sizes.shapes is None and sizes.rows is not None:
                return row_bands(sizes, budget, batching.max_padding, shuffle=shuffle)
            within_padding = Bands if sizes.shapes is None else Shapes
            return within_padding(sizes, budget, batching.max_padding, full_only=self.full_only, shuffle=shuffle)
        lengths, boundaries = sizes.lengths.sum(axis=0), batching.buckets or ()
        limits = quantile_boundaries(lengths, boundaries) if isinstance(boundaries, int) else boundaries
        return partial(self._draw_buckets, sizes, members_of(np.searchsorted(limits, lengths), len(limits) + 1))

    def _draw_in_order(self, rng: np.random.Generator, epoch: int, count: int) -> Batches:
        return Batches.join([self.budget.fill(run, self.sizes) for run in sharing.runs(self.sizes) if len(run)])

    def _draw_buckets(
        self, sizes: ItemSizes, buckets: list[np.ndarray], rng: np.random.Generator, epoch: int, count: int
    ) -> Batches:
        """Shuffle each bucket and fill batches in that order. With one bucket, this is plain shuffling."""
        shares = self.batching.bucket_shares or [1] * len(buckets)
        drawn = (
            self._from_bucket(items, max(round(len(items) * share), 1), rng, epoch)  # no share is rounded away
            for items, share in zip(buckets, shares)
            if len(items) and share
        )
        return Batches.join([self.budget.fill(items, sizes) for items in drawn])

    def _from_bucket(self, items: np.ndarray, size: int, rng: np.random.Generator, epoch: int) -> np.ndarray:
        if size < len(items):
            items = items[np.sort(hash_order(len(items), *self.key, epoch, items[0])[:size])]
        return rng.permutation(items) if self.batching.shuffle else items


def _draw_groups(groups: list[tuple[np.ndarray, Strategy]], rng: np.random.Generator, epoch: int, _: int) -> Batches:
    drawn = ((items, strategy(rng, epoch, 0)) for items, strategy in groups)
    return Batches.join([replace(batches, items=items[batches.items]) for items, batches in drawn])


def quantile_boundaries(lengths: np.ndarray, count: int) -> np.ndarray:
    """The inclusive upper boundaries of `count` buckets of like size. Equal lengths stay together."""
    lasts = -(-np.arange(1, count) * len(lengths) // count) - 1
    return lengths[radix_argsort(lengths)[lasts]]


def drops_short_batches(batching: Batching, sizes: ItemSizes, budget: Budget) -> bool:
    """A batch counts as short only where `batch_size` alone decides how many items a full one has."""
    is_fixed = budget.packed or budget.fixed_rows(sizes) == budget.rows
    return bool(batching.drop_last and batching.batch_size and is_fixed)
