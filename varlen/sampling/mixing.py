"""`batching.mix`: which items of each group make up an epoch, and the batches built from them.

A group is one of several data sets, or the samples that have one label. Each group is gone through in
cycles, and each cycle is a fresh order of all its members. With a quota of q samples or tokens, epoch e
takes the stretch from e·q up to (e + 1)·q of that endless sequence, so no epoch depends on the ones before it.

    a group of 5, quota 2     c a | e b | d a | c b | e d | ...
                              └── cycle 0 ──┘└── cycle 1 ──┘

Any stretch of a cycle has nearly the same lengths as the whole group, so all epochs need nearly the
same number of batches.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from varlen.errors import VarlenError, nearest
from varlen.recipe.batching import Mix
from varlen.sampling.batches import Batches, positions, radix_argsort, ranges
from varlen.sampling.builder import TRIAL_EPOCHS, BatchBuilder
from varlen.sampling.items import Items
from varlen.sampling.sizes import ItemSizes

# The multiples of this number, modulo 1, are spread more evenly than those of any other.
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Mixer:
    """Selects each epoch's items.

    Args:
        items: the items that can be planned, with their `groups`.
        key: the seed of every random draw.
        same_size: give every epoch the same number of members, even where the shares count tokens.

    Attributes:
        steady: every epoch has the same number of items.
    """

    def __init__(self, mix: Mix, items: Items, key: Sequence[int], *, shuffle: bool, same_size: bool) -> None:
        if items.groups is None:
            raise VarlenError(
                "batching.mix needs to know each sample's data set or label, which these lengths do not say. "
                "Pass what measure gives for this recipe"
            )
        self._key, self._shuffle = key, shuffle
        tokens, groups = items.lengths.sum(axis=0, dtype=np.int64), items.groups
        # A member of a group is an item. Where samples are counted, it is all the pieces of one sample.
        self._first_items: np.ndarray | None = None
        if mix.unit == "samples" and items.samples is not None and len(items):
            firsts = np.flatnonzero(np.diff(items.samples, prepend=-1))
            tokens, groups = np.add.reduceat(tokens, firsts), groups[firsts]
            self._first_items = np.append(firsts, len(items))
        self._counts_tokens = mix.unit == "tokens" and not same_size
        self.steady = len(tokens) == len(items) and not self._counts_tokens
        self._tokens = tokens
        counts = np.bincount(groups, minlength=len(items.group_names))
        self._members = np.split(radix_argsort(groups), np.cumsum(counts)[:-1])
        totals = counts if mix.unit == "samples" else np.bincount(groups, tokens, len(counts))
        quotas = _shares(mix, items.group_names, totals) * totals.sum()
        self._quotas = _round_together(quotas if self._counts_tokens else quotas * counts / np.maximum(totals, 1))

    def select(self, epoch: int) -> np.ndarray:
        """The epoch's items, with the groups evenly interleaved. An item may be there more than once."""
        drawn = [self._draw(group, epoch, quota) for group, quota in enumerate(self._quotas) if quota]
        members = np.concatenate([positions(0), *drawn])
        if not self._shuffle and len(members):
            places = np.concatenate([(np.arange(len(each)) + 0.5) / max(len(each), 1) for each in drawn])
            members = members[np.argsort(places, kind="stable")]
        if self._first_items is None:
            return members
        firsts = self._first_items[members]
        return ranges(firsts, self._first_items[members + 1] - firsts)

    def _draw(self, group: int, epoch: int, quota: int) -> np.ndarray:
        members, order = self._members[group], cache(partial(self._cycle, group))
        start, stop, parts = epoch * quota, (epoch + 1) * quota, [members[:0]]
        if self._counts_tokens:
            start, stop = (self._members_before(token, members, order) for token in (start, stop))
        while start < stop:
            cycle, offset = divmod(start, len(members))
            count = min(len(members) - offset, stop - start)
            # The order matters only where the epoch takes a part of the cycle.
            whole = count == len(members)
            parts.append(members if whole else np.sort(order(cycle)[offset : offset + count]))
            start += count
        return np.concatenate(parts)

    def _members_before(self, token: int, members: np.ndarray, order: Callable[[int], np.ndarray]) -> int:
        """How many members of a group's endless sequence lie before the boundary that is nearest to this token."""
        cycle, within = divmod(token, int(self._tokens[members].sum()))
        tokens = self._tokens[order(cycle)]
        return cycle * len(members) + int(np.searchsorted(np.cumsum(tokens) - tokens / 2, within))

    def _cycle(self, group: int, cycle: int) -> np.ndarray:
        """The group's members in an order in which neighbours in length lie far apart."""
        rng = np.random.default_rng([*self._key, group, cycle, 3] if self._shuffle else 0)
        members = rng.permutation(self._members[group])
        by_length = members[radix_argsort(self._tokens[members])]
        places = (np.arange(len(members)) * GOLDEN_RATIO + rng.random()) % 1
        return by_length[radix_argsort((places * 2**32).astype(np.int64))]


class MixedBatchBuilder:
    """Stands in for a `BatchBuilder` where each epoch has other items, and builds one for each epoch.

    An epoch that needs too many batches cannot take other items, because its own are due. So unless
    every epoch needs the same number, `count` has a margin, which splitting a few batches takes up.

    Args:
        builder_for: makes the builder of these sizes, with these trial epochs.
        steady: the same number of items always makes the same number of batches.

    Attributes:
        has_room: there are enough items to split the batches up to `count`.
    """

    def __init__(
        self,
        mixer: Mixer,
        sizes: ItemSizes,
        builder_for: Callable[[ItemSizes, Sequence[int]], BatchBuilder],
        *,
        steady: bool,
    ) -> None:
        self._mixer, self._sizes, self._builder_for = mixer, sizes, builder_for
        steady = steady and mixer.steady
        counts, epoch_sizes, full_only = [], [], False
        for epoch in TRIAL_EPOCHS[:1] if steady else TRIAL_EPOCHS:
            builder = builder_for(sizes.take(mixer.select(epoch)), [epoch])
            counts.append(builder.count)
            epoch_sizes.append(builder.size)
            full_only = builder.full_only
        margin = 0 if steady else max(counts) - min(counts) + 1 + round(max(counts) ** 0.5 / 8)
        if full_only:
            self.count = max(min(counts) - margin, min(*counts, 1))
        else:
            self.count = min(max(counts) + margin, epoch_sizes[0]) if mixer.steady else max(counts) + margin
        self.size = max(*epoch_sizes, self.count)
        self.has_room = self.count + margin <= min(epoch_sizes)

    def size_in(self, epoch: int) -> int:
        return self.size if self._mixer.steady else len(self._mixer.select(epoch))

    def build(self, epoch: int, count: int) -> Batches:
        selected = self._mixer.select(epoch)
        builder = self._builder_for(self._sizes.take(selected), [epoch])
        batches = builder.build(epoch, min(count, builder.count) if builder.full_only else count, self.count)
        if len(batches) > max(count, self.count) and not builder.full_only:
            warnings.warn(
                f"batching.mix: the samples of epoch {epoch} need {len(batches)} batches, and every epoch has "
                f"{count}, so the rest are dropped. Larger data sets, or a lower length.max, make epochs more alike",
                stacklevel=2,
            )
        in_order = batches.take(np.argsort(batches.items[batches.starts]))
        return replace(in_order, items=selected[batches.items])


def _shares(mix: Mix, names: Sequence[str], totals: np.ndarray) -> np.ndarray:
    """Each group's share of an epoch, given the tokens or samples that each has. They add up to 1."""
    what = "data set" if mix.by is None else f"value of {mix.by}"
    if isinstance(mix.shares, str):
        # A label that only rejected samples have is not among those to balance.
        weights = np.ones(len(names)) if mix.by is None else (totals > 0).astype(float)
    else:
        for name in mix.shares:
            if name not in names:
                raise VarlenError(
                    f"batching.mix.shares.{name}: there is no such {what}; there are {list(names[:20])}."
                    f"{nearest(name, names)}"
                )
        for name, total in zip(names, totals):
            if total and name not in mix.shares:
                raise VarlenError(
                    f"batching.mix.shares: the {what} {name!r} has no share. Give it one, or 0 to leave it out"
                )
        weights = np.array([mix.shares.get(name, 0) for name in names], dtype=float)
    for name, weight, total in zip(names, weights, totals):
        if weight and not total:
            raise VarlenError(
                f"batching.mix: the {what} {name!r} has no {mix.unit} that the recipe keeps, so it cannot have "
                "a share. Give it the share 0"
            )
    return weights / (weights.sum() or 1)


def _round_together(wanted: np.ndarray) -> list[int]:
    """Whole numbers near `wanted` with the same total. Only a zero stays zero, even if that raises the total."""
    quotas = np.maximum(np.floor(wanted), wanted > 0).astype(np.int64)
    missing = max(0, round(wanted.sum()) - int(quotas.sum()))
    quotas[np.argsort(quotas - wanted, kind="stable")[:missing]] += 1
    return list(map(int, quotas))
