"""What may share a batch: items that have the same label (`batching.group_by`) and no value in common (`distinct`)."""

from __future__ import annotations

import random
from collections import Counter, defaultdict, deque
from dataclasses import replace
from functools import cache

import numpy as np

from varlen.errors import RecipeError
from varlen.recipe.batching import Batching
from varlen.sampling.batches import Batches, members_of, positions
from varlen.sampling.budget import UNLIMITED, Budget
from varlen.sampling.sizes import ItemSizes

# An item looks for a partner to change places with this many times, ever further from its own width.
TRIES = 48
# A batch gives up after this many searches that found no partner.
FAILURES = 8


def groups(sizes: ItemSizes) -> list[np.ndarray]:
    """The items of each label."""
    if sizes.labels is None:
        return [positions(len(sizes))]
    return members_of(np.unique(sizes.labels, return_inverse=True)[1], 0)


def runs(sizes: ItemSizes) -> list[np.ndarray]:
    """All items in their order, cut wherever the next may not share a batch with those before it."""
    cuts = set() if sizes.labels is None else set((np.flatnonzero(np.diff(sizes.labels)) + 1).tolist())
    if sizes.values is not None:
        seen = set[int]()
        for item in range(len(sizes)):
            own = sizes.values[item].tolist()
            if item in cuts or not seen.isdisjoint(own):
                cuts.add(item)
                seen.clear()
            seen.update(own)
    return np.split(positions(len(sizes)), sorted(cuts))


def most_common(sizes: ItemSizes) -> int:
    """How many items have the commonest value. They need as many batches."""
    return 1 if sizes.values is None else int(np.unique(sizes.values.flat(), return_counts=True)[1].max(initial=1))


def refuse_unreachable(batching: Batching, sizes: ItemSizes, budget: Budget) -> None:
    """Raise if one value is so common that batches of `batch_size` cannot be filled, or most would be single."""
    common, count = most_common(sizes), len(sizes)
    # Samples with several rows, such as hard negatives, share values by nature. They get smaller batches first.
    slack = 4 if budget.counts_samples else 1
    if common <= (slack * -(-count // budget.rows) if batching.batch_size else 8) or common == 1:
        return
    found = f"batching.distinct: {common} of the {count} samples have the same value in {list(batching.distinct)}"
    if budget.fixed_rows(sizes) == budget.rows <= count:
        rows = (batching.batch_size or 1) // budget.rows * (count // common)
        raise RecipeError(
            f"{found}, so batches of {batching.batch_size} cannot keep them apart. "
            f"Set batching.batch_size to {rows} or less, or remove the repeated samples"
        )
    if common > max(8, count // 2):
        raise RecipeError(
            f"{found}, so most batches would hold a single sample. Take the field with that value out of "
            "batching.distinct, remove the repeated samples, or set batching.batch_size to 1"
        )


def separate(batches: Batches, sizes: ItemSizes, budget: Budget, seed: int) -> Batches:
    """The `batches`, which follow each other without a gap and have one label each, with no value twice in any.

    Items change places with others of like width, which keeps every batch's size. The few for which
    that fails get new batches.
    """
    if not sizes.values:
        return batches
    batches = replace(batches, items=batches.items.copy())
    stuck = _Swaps(batches, sizes, sizes.values, budget, random.Random(seed)).run()
    # Each goes into the first pool of its label that comes after all those with one of its values.
    pools, next_pool = defaultdict(list), Counter[tuple[int, int]]()
    for item in batches.items[stuck].tolist():
        label = 0 if sizes.labels is None else sizes.labels.item(item)
        own = [(label, value) for value in sizes.values[item].tolist()]
        number = max(next_pool[value] for value in own)
        pools[label, number].append(item)
        for value in own:
            next_pool[value] = number + 1
    filled = [budget.fill(np.array(pool), sizes) for pool in pools.values()]
    return Batches.join([batches.without(stuck), *filled]) if stuck else batches


class _Swaps:
    """Moves items between `batches` until no value comes twice in one. A place is an index into their items."""

    def __init__(self, batches: Batches, sizes: ItemSizes, values: Batches, budget: Budget, rng: random.Random) -> None:
        self._items, self._sizes, self._values, self._budget, self._rng = batches.items, sizes, values, budget, rng
        self._batch_at = np.repeat(np.arange(len(batches)), batches.sizes)
        self._held = cache(lambda batch: Counter(values.take(batches[batch]).flat().tolist()))
        labels = () if sizes.labels is None else (sizes.labels[self._items],)
        self._by_width = np.lexsort((sizes.widths[:, self._items].sum(axis=0), *labels))
        self._rank, self._nearest = np.argsort(self._by_width), 2 * len(self._items) / len(batches)
        # The budget holds for each padded batch, or each packed row.
        self._limited = batches if batches.row_starts is None else Batches.cut(self._items, batches.row_starts)
        # Where a padded batch's budget comes down to one number, that is the most that the item at each place may cost.
        is_plain = sizes.sides.size == len(sizes) or budget.tokens == UNLIMITED
        most_cost = np.int64(budget.tokens) // batches.sizes[self._batch_at]
        self._most_cost = most_cost if is_plain and sizes.rows is None and not budget.packed else None

    def run(self) -> list[int]:
        """Returns the places whose items must leave their batches, because no partner was found."""
        waiting = deque(self._clashing_places())
        searches, failures = 4 * len(waiting) + 256, Counter[int]()
        while waiting and searches:
            batch = self._batch_at.item(place := waiting.popleft())
            if failures[batch] < FAILURES and any(self._held(batch)[value] > 1 for value in self._values_at(place)):
                searches -= 1
                if (partner := self._partner(place)) is None:
                    failures[batch] += 1
                else:
                    self._swap(place, partner)
                waiting.append(place)  # without a partner it tries again, and a partner may clash in its turn
        return self._clashing_places()

    def _clashing_places(self) -> list[int]:
        """The places whose items have a value that came earlier in their batch."""
        values = self._values.take(self._items)
        places = np.repeat(np.arange(len(values)), values.sizes)
        pairs = values.flat() * len(values) + self._batch_at[places]
        return np.unique(np.delete(places, np.unique(pairs, return_index=True)[1])).tolist()

    def _values_at(self, place: int) -> list[int]:
        return self._values[self._items.item(place)].tolist()

    def _partner(self, place: int) -> int | None:
        """A place in a batch that can take this item: if possible one whose own item can come here without a clash."""
        own, here, count = self._values_at(place), self._held(self._batch_at.item(place)), len(self._items)
        second_best = None
        for attempt in range(TRIES):
            reach = self._nearest * (count / self._nearest) ** ((attempt / TRIES) ** 2)
            rank = self._rank.item(place) + int(reach * (2 * self._rng.random() - 1))
            other = self._by_width.item(min(abs(rank), 2 * count - 2 - abs(rank)) % count)
            if any(map(self._held(self._batch_at.item(other)).get, own)):
                continue
            clashes = any(map(here.get, self._values_at(other)))
            if (not clashes or second_best is None) and self._takes(place, other) and self._takes(other, place):
                if not clashes:
                    return other
                second_best = other
        return second_best

    def _takes(self, place: int, source: int) -> bool:
        """Whether the label and the budget allow the item at `source` to take this `place`."""
        labels, limited, newcomer = self._sizes.labels, self._limited, self._items.item(source)
        if labels is not None and labels[newcomer] != labels[self._items[place]]:
            return False
        if self._most_cost is not None:
            return bool(self._sizes.costs.item(newcomer) <= self._most_cost.item(place))
        number = int(limited.stops.searchsorted(place, side="right"))
        items = limited[number].copy()
        items[place - limited.starts[number]] = newcomer
        return self._budget.holds(items, self._sizes)

    def _swap(self, place: int, other: int) -> None:
        for target, source in ((place, other), (other, place)):
            held = self._held(self._batch_at.item(target))
            held.subtract(self._values_at(target))
            held.update(self._values_at(source))
        self._items[[place, other]] = self._items[[other, place]]
