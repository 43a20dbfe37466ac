"""Buckets that the recipe names, by count or by boundaries."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from varlen.sampling.batches import Batches, radix_argsort
from varlen.sampling.budget import Budget


def quantile_boundaries(lengths: np.ndarray, count: int) -> np.ndarray:
    """The inclusive upper boundaries of `count` buckets of like size. Equal lengths stay together."""
    lasts = -(-np.arange(1, count) * len(lengths) // count) - 1
    return lengths[radix_argsort(lengths)[lasts]]


class Buckets:
    """Forms an epoch's batches by shuffling each bucket and filling batches in that order.

    With no boundary this is plain shuffling, or data set order. An epoch costs one shuffle.

    Args:
        lengths: what the boundaries are compared with, for each sample.
        widths: `[fields, samples]`, each sample's width in a batch of its own.
        shares: for each bucket, the share of its samples in an epoch; None for all.

    Attributes:
        size: the samples in an epoch.
        steady: every epoch has the same number of batches.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        widths: np.ndarray,
        budget: Budget,
        boundaries: Sequence[int] | np.ndarray,
        shares: Sequence[float] | None,
        *,
        shuffle: bool,
    ) -> None:
        self._widths, self._budget, self._shuffle = widths, budget, shuffle
        bucket = np.searchsorted(boundaries, lengths)
        sizes = np.bincount(bucket, minlength=len(boundaries) + 1)
        # A bucket with any share at all is never rounded away.
        drawn = sizes if shares is None else np.maximum(np.rint(sizes * shares), (sizes * shares) > 0)
        members = np.split(radix_argsort(bucket), np.cumsum(sizes)[:-1])
        self._buckets = [(samples, int(count)) for samples, count in zip(members, drawn) if count]
        self.size = int(drawn.sum())
        self.steady = not self.size or bool(budget.fixed_rows(widths)) or not (shuffle or shares)

    def form(self, rng: np.random.Generator, epoch: int, count: int) -> Batches:
        """The batches of one draw."""
        parts = []
        for samples, size in self._buckets:
            drawn = rng.permutation(samples)[:size] if self._shuffle or size < len(samples) else samples
            parts.append(self._budget.fill(drawn if self._shuffle else np.sort(drawn), self._widths))
        return Batches.join(parts)
