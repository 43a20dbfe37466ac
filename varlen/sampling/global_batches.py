"""`batching.global_batch`: an epoch as plain random draws, each cut into micro-batches only when it is due."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from varlen.errors import RecipeError
from varlen.recipe.batching import Batching
from varlen.sampling.batches import Batches
from varlen.sampling.epoch_plan import EpochPlan
from varlen.sampling.items import Items
from varlen.sampling.micro_batches import MicroPlanner
from varlen.sampling.order import hash_order

# A fixed number of micro-batches is tried on this many of an epoch's costliest global batches before it begins.
CHECKED = 256


class GlobalBatcher:
    """Draws the global batches of each epoch. Only the last can depend on the ranks or the budget.

    Attributes:
        count: the global batches in every epoch.
    """

    def __init__(self, batching: Batching, items: Items, key: Sequence[int], world_size: int, buffer: bool) -> None:
        assert batching.global_batch is not None
        self._batching, self._items, self._key, self._world_size = batching, items, key, world_size
        self._micro = MicroPlanner(batching, items, world_size)
        self._kept = items.reasons == 0
        self._size = batching.global_batch.samples or batching.global_batch.tokens or 0
        self._tokens = items.lengths.sum(axis=0, dtype=np.int64) if batching.global_batch.tokens else None
        kept = int(self._kept.sum())
        total = kept if self._tokens is None else int(self._tokens.sum(where=self._kept))
        one_each = -(-total * world_size // max(kept, 1)) if world_size > 1 else 1
        self._check_size(one_each, buffer)
        full, rest = divmod(total, self._size)
        joins = full and rest < one_each and self._always_fits(self._size + rest)
        self.count = full if batching.drop_last or not rest or joins else full + 1
        if kept and not total and not batching.drop_last:  # all samples are empty
            self.count = 1
        if self._may_not_fit:
            self.plan(0, None, None)

    def plan(self, epoch: int, remaining: np.ndarray | None, count: int | None) -> EpochPlan:
        shuffle = self._batching.shuffle
        order = hash_order(len(self._items), *self._key, epoch) if shuffle else np.arange(len(self._items))
        if not self._kept.all():
            order = order[self._kept[order]]
        batches = self._cut(order, self.count if count is None else count)
        if remaining is not None:
            batches, order = self._rest_of(batches, remaining), order[remaining[order]]
        if self._may_not_fit and len(batches):
            costliest = np.argsort(-batches.reduce(np.add, self._micro.sizes.costs).sum(axis=0))[:CHECKED]
            needed = max(self._micro.needed(batches[number]) for number in costliest)
            if needed > (self._micro.fixed or 0):
                raise self._micro.too_few(max(needed, self._most_needed(self._size)))
        return EpochPlan(batches, self._items, order, self._world_size, micro=self._micro)

    def _cut(self, order: np.ndarray, count: int | None) -> Batches:
        """`count` global batches, of which the last takes the rest unless that is dropped; by default all there are."""
        if self._tokens is None:
            bounds = np.arange(0, len(order) + 1, self._size)
        else:
            ends = np.cumsum(self._tokens[order])
            multiples = np.arange(self._size, ends[-1:].sum() + 1, self._size)
            bounds = np.append(0, np.searchsorted(ends, multiples, side="right"))
        if self._batching.drop_last:
            bounds = bounds[: None if count is None else count + 1]
        else:
            bounds = np.unique(np.append(bounds[:count], len(order)))
        return Batches(order, bounds[:-1], bounds[1:])

    def _rest_of(self, batches: Batches, remaining: np.ndarray) -> Batches:
        """The same global batches without the items that were delivered, or new ones if that left several short."""
        left = remaining[batches.items]
        rest = batches.without(np.flatnonzero(~left))
        before = np.append(0, np.cumsum(left))
        sizes = before[batches.stops] - before[batches.starts]
        return rest if np.count_nonzero((sizes > 0) & (sizes < batches.sizes)) <= 1 else self._cut(rest.items, None)

    def _check_size(self, one_each: int, buffer: bool) -> None:
        """A stream's buffer says little about its other samples, so there only the counts are checked."""
        world_size, fixed = self._world_size, self._micro.fixed or 1
        if self._tokens is None:
            if self._size < world_size:
                raise RecipeError(
                    f"batching.global_batch.samples: {self._size} is too few for {world_size} ranks to get a sample "
                    f"each. Set it to {world_size * fixed} or more"
                )
            if fixed > (most := -(-self._size // world_size)):
                raise RecipeError(
                    f"batching.global_batch.micro_batches: a rank gets too few samples for {fixed} micro-batches. "
                    f"Set it to {most} or less, or set global_batch.samples to {world_size * fixed}"
                )
        elif not buffer and self._size < (least := max(one_each, int(self._tokens.max(initial=0, where=self._kept)))):
            cause = f"for {world_size} ranks to get a sample each" if least == one_each else "for the longest sample"
            raise RecipeError(
                f"batching.global_batch.tokens: {self._size} is too few {cause}. Set it to {least} or more"
            )

    @cached_property
    def _may_not_fit(self) -> bool:
        sizes = self._micro.sizes  # with shapes, the costliest items together need not pad most
        is_irregular = any(each is not None for each in (sizes.labels, sizes.values, sizes.shapes))
        return bool(self._micro.fixed and is_irregular) or not self._always_fits(self._size)

    def _always_fits(self, size: int) -> bool:
        """Whether any global batch of this size fits the budget in the fixed number of micro-batches."""
        limited = self._batching.batch_size or self._batching.max_tokens
        return not (self._micro.fixed and limited) or self._most_needed(size) <= self._micro.fixed

    def _most_needed(self, size: int) -> int:
        """The micro-batches for a global batch of the costliest items, or, counted in tokens, of the cheapest."""
        sizes, kept = self._micro.sizes, np.flatnonzero(self._kept)
        costs = (sizes.costs if sizes.rows is None else sizes.costs * sizes.rows.astype(np.int64)).sum(axis=0)[kept]
        if self._tokens is None:
            return self._micro.needed(kept[np.argpartition(-costs, min(size, len(kept)) - 1)[:size]])
        rising = kept[np.argsort(costs, kind="stable")]
        extremes = (
            order[: np.searchsorted(self._tokens[order].cumsum(), size) + 1] for order in (rising, rising[::-1])
        )
        return max(map(self._micro.needed, extremes))
