"""The way a recipe forms batches, held to one number of batches in every epoch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from varlen.errors import RecipeError
from varlen.recipe.batching import Batching
from varlen.sampling.batches import Batches
from varlen.sampling.budget import UNLIMITED, Budget
from varlen.sampling.strategies.bands import Bands
from varlen.sampling.strategies.buckets import Buckets, quantile_boundaries
from varlen.sampling.strategies.packing import Packs

# Where chance decides how many batches an epoch needs, these epochs set the number for all.
TRIAL_EPOCHS = (0, 1, 2, 3)
# An epoch that needs more is drawn again so many times, and then takes a trial's batches.
ATTEMPTS = 16


def budget_of(batching: Batching) -> Budget:
    """What one batch may hold. Packed, `tokens` is the width of one row."""
    if not (batching.batch_size or batching.max_tokens):
        key = "max_tokens" if batching.pack == "flat" else "batch_size, batching.max_tokens or both"
        raise RecipeError(f"batching: nothing says how large a batch is. Set batching.{key}")
    budget = Budget(batching.batch_size or UNLIMITED, batching.max_tokens or UNLIMITED)
    if batching.pack is None:
        return budget
    width = budget.tokens if batching.pack == "flat" else batching.pack
    return Budget(budget.rows_in(width), width)


class BatchBuilder:
    """Forms each epoch's batches, before they are ordered and dealt to ranks.

    Args:
        lengths, widths: `[fields, samples]`: real steps, and the width in a batch of its own.
        key: the seed of every draw.
        trials: the epochs that set `count`, where it is left to chance.

    Attributes:
        size: the samples in an epoch, those that `drop_last` takes out included.
        count: the batches that no epoch exceeds; with `whole`, the full ones that every epoch has.
        whole: batches short of the budget's rows are left out.
    """

    def __init__(
        self,
        batching: Batching,
        lengths: np.ndarray,
        widths: np.ndarray,
        key: Sequence[int],
        *,
        train: bool,
        trials: Sequence[int] = TRIAL_EPOCHS,
    ) -> None:
        self.whole = bool(batching.drop_last and batching.batch_size)
        self._budget, self._key = budget_of(batching), key
        self._method = method = self._choose(batching, lengths, widths, train)
        self.size = method.size
        if isinstance(method, Bands):
            counts = method.counts()
        else:
            counts = [len(self._draw(epoch, 0, 0)) for epoch in (trials[:1] if method.steady else trials)]
        self.count = min(counts) if self.whole else max(counts)
        self._spare = next((epoch for epoch, count in zip(trials, counts) if count == self.count), 0)

    def form(self, epoch: int, count: int) -> Batches:
        """The epoch's batches, which splitting (or with `whole`, dropping) brings to `count`."""
        for attempt in range(ATTEMPTS):
            batches = self._draw(epoch, attempt, count)
            if len(batches) >= count if self.whole else len(batches) <= max(count, self.count):
                return batches
        return self._draw(self._spare, 0, count)

    def _draw(self, epoch: int, attempt: int, count: int) -> Batches:
        batches = self._method.form(np.random.default_rng([*self._key, epoch, attempt, 1]), epoch, count)
        return batches.take(batches.rows == self._budget.rows) if self.whole else batches

    def _choose(
        self, batching: Batching, lengths: np.ndarray, widths: np.ndarray, train: bool
    ) -> Bands | Buckets | Packs:
        budget, shuffle, named = self._budget, batching.shuffle, batching.buckets
        if not lengths.size:
            return Buckets(lengths[0], widths, budget, (), None, shuffle=False)
        if batching.pack is not None:
            return Packs(lengths[0], budget, tight=train, shuffle=shuffle)
        if named is None and batching.max_padding < 1:
            steps = int(lengths.sum(dtype=np.int64))
            return Bands(widths, steps, budget, batching.max_padding, whole=self.whole, shuffle=shuffle)
        totals = lengths.sum(axis=0)
        boundaries = quantile_boundaries(totals, named) if isinstance(named, int) else named or ()
        return Buckets(totals, widths, budget, boundaries, batching.bucket_shares, shuffle=shuffle)
