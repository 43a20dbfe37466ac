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

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from varlen.errors import VarlenError, nearest
from varlen.recipe.batching import Batching, Mix
from varlen.sampling.batches import members_of, positions, radix_argsort, ranges
from varlen.sampling.budget import sizes_of
from varlen.sampling.builder import TRIAL_EPOCHS, drops_short_batches
from varlen.sampling.epochs import EpochPlanner
from varlen.sampling.items import Items

# The multiples of this number, modulo 1, are spread more evenly than those of any other.
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Mixer:
    """Selects each epoch's items.

    Args:
        items: all items, with their `groups`.
        key: the seed of every random draw.
        same_size: give every epoch the same number of members, even where the shares count tokens.

    Attributes:
        steady: every epoch has the same number of items.
    """

    def __init__(self, batching: Batching, items: Items, key: Sequence[int], same_size: bool) -> None:
        if items.groups is None or (mix := batching.mix) is None:
            raise VarlenError(
                "batching.mix needs to know each sample's data set or label, which these lengths do not say. "
                "Pass what measure gives for this recipe"
            )
        self._key, self._shuffle = key, batching.shuffle
        self._kept = kept = positions(len(items))[items.reasons == 0]
        tokens, groups = items.lengths.sum(axis=0, dtype=np.int64)[kept], items.groups[kept]
        # A member of a group is an item. Where samples are counted, it is all the pieces of one sample.
        self._first_items: np.ndarray | None = None
        if mix.unit == "samples" and items.samples is not None and len(kept):
            firsts = np.flatnonzero(np.diff(items.samples[kept], prepend=-1))
            tokens, groups = np.add.reduceat(tokens, firsts), groups[firsts]
            self._first_items = np.append(firsts, len(kept))
        self._counts_tokens = mix.unit == "tokens" and not same_size
        self.steady = len(tokens) == len(kept) and not self._counts_tokens
        self._tokens = tokens
        counts = np.bincount(groups, minlength=len(items.group_names))
        self._members = members_of(groups, len(counts))
        totals = counts if mix.unit == "samples" else np.bincount(groups, tokens, len(counts))
        quotas = shares_of(mix, items.group_names, totals) * totals.sum()
        self._quotas = _round_together(quotas if self._counts_tokens else quotas * counts / np.maximum(totals, 1))

    def select(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The epoch's items, and for each a number that tells it from the other copies of the same item."""
        drawn = [self._draw(group, epoch, quota) for group, quota in enumerate(self._quotas) if quota]
        members, copies = np.concatenate([np.zeros((2, 0), np.int32), *drawn], axis=1)
        if not self._shuffle and drawn:  # the groups are evenly interleaved
            places = [(np.arange(size) + 0.5) / size for _, size in map(np.shape, drawn)]
            order = np.argsort(np.concatenate(places), kind="stable")
            members, copies = members[order], copies[order]
        if self._first_items is not None:
            firsts = self._first_items[members]
            pieces = self._first_items[members + 1] - firsts
            members, copies = ranges(firsts, pieces), np.repeat(copies, pieces)
        return self._kept[members], copies

    def _draw(self, group: int, epoch: int, quota: int) -> np.ndarray:
        """`[2, members]`: those that the epoch takes, and from which of its cycles each is."""
        members, order = self._members[group], cache(partial(self._cycle, group))
        start, stop, parts = epoch * quota, (epoch + 1) * quota, []
        if self._counts_tokens:
            start, stop = (self._members_before(token, members, order) for token in (start, stop))
        while start < stop:
            cycle, offset = divmod(start, len(members))
            count = min(len(members) - offset, stop - start)
            # The order matters only where the epoch takes a part of the cycle.
            whole = count == len(members)
            parts.append(members if whole else np.sort(order(cycle)[offset : offset + count]))
            start += count
        cycles = np.repeat(positions(len(parts)), list(map(len, parts)))
        return np.stack([np.concatenate([members[:0], *parts]), cycles])

    def _members_before(self, token: int, members: np.ndarray, order: Callable[[int], np.ndarray]) -> int:
        """How many members of a group's endless sequence lie before the boundary that is nearest to this token."""
        cycle, within = divmod(token, int(self._tokens[members].sum()))
        tokens = self._tokens[order(cycle)]
        return cycle * len(members) + int(np.searchsorted(np.cumsum(tokens) - tokens / 2, within))

    def _cycle(self, group: int, cycle: int) -> np.ndarray:
        """The group's members in an order in which neighbours in length lie far apart."""
        # A state lists places in this order, so it must never change. NumPy promises that of `RandomState` and of
        # `PCG64`, and not of `Generator`.
        rng = np.random.RandomState(np.random.PCG64([*self._key, group, cycle, 3] if self._shuffle else 0))
        members = rng.permutation(self._members[group])
        by_length = members[radix_argsort(self._tokens[members])]
        places = (np.arange(len(members)) * GOLDEN_RATIO + rng.random_sample()) % 1
        return by_length[radix_argsort((places * 2**32).astype(np.int64))]


class MixedEpochs:
    """Selects and plans the epochs of a mix, which all have one number of batches where their items allow it.

    An epoch that needs many batches cannot take other items, because its own are due. So unless every epoch needs
    the same number, that number has a margin, which splitting a few batches takes up.

    Attributes:
        same_size: whether epochs have a fixed number of samples, though the shares count tokens.
    """

    def __init__(self, batching: Batching, items: Items, key: Sequence[int]) -> None:
        self._batching, self.items, self._key = batching, items, key
        self.mixer = cache(partial(Mixer, batching, items, key))
        if batching.global_batch:
            self.same_size = bool(batching.global_batch.samples)
            self._count = self.planner(items.take(self.mixer(self.same_size).select(0)[0]), 0, 1).count
            return
        # With about one item to a batch, a fixed number of batches needs a fixed number of items.
        for self.same_size in (False, True):
            self._count, has_room = self._count_batches(self.mixer(self.same_size))
            if has_room or (batching.mix and batching.mix.unit == "samples"):
                break

    def __reduce__(self) -> tuple[object, ...]:
        return MixedEpochs, (self._batching, self.items, self._key)

    def planner(self, selected: Items, epoch: int, world_size: int) -> EpochPlanner:
        return EpochPlanner(self._batching, selected, self._key, world_size, trials=[epoch])

    def count(self, world_size: int) -> int:
        """The global batches of an epoch."""
        if self._batching.global_batch:
            return self._count
        return self._count // world_size if self._batching.drop_last else -(-self._count // world_size)

    def is_steady(self, mixer: Mixer) -> bool:
        """Whether every epoch is sure to need the same number of batches."""
        batching, items = self._batching, self.items
        sizes, budget = sizes_of(batching, items, np.flatnonzero(items.reasons == 0))
        is_plain = not (batching.buckets or batching.group_by or batching.distinct) and budget.fixed_rows(sizes)
        return mixer.steady and bool(is_plain or not len(sizes))

    def _count_batches(self, mixer: Mixer) -> tuple[int, bool]:
        """The batches of an epoch on one rank, and whether there are enough items to split them up to that."""
        batching, items, steady = self._batching, self.items, self.is_steady(mixer)
        counts, epoch_sizes = [], []
        for epoch in TRIAL_EPOCHS[:1] if steady else TRIAL_EPOCHS:
            selected = items.take(mixer.select(epoch)[0])
            counts.append(self.planner(selected, epoch, 1).count)
            epoch_sizes.append(len(selected))
        margin = 0 if steady else max(counts) - min(counts) + 1 + round(max(counts) ** 0.5 / 8)
        if drops_short_batches(batching, *sizes_of(batching, items, np.flatnonzero(items.reasons == 0))):
            count = max(min(counts) - margin, min(*counts, 1))
        else:
            count = min(max(counts) + margin, epoch_sizes[0]) if mixer.steady else max(counts) + margin
        return count, count + margin <= min(epoch_sizes)


def shares_of(mix: Mix, names: Sequence[str], totals: np.ndarray) -> np.ndarray:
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
