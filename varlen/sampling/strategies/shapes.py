"""`max_padding` for items that are padded along several axes: pictures, and stacks whose planes differ.

The items are cut in two along one axis, where that saves most padding, and so is each part, until a part is within
`max_padding` or fits in one batch. A part is then shuffled and cut into batches. What it leaves over joins the next,
whose items are the smaller. Chance decides among cuts that are about as good, so batch-mates change with the epoch.
"""

from __future__ import annotations

import numpy as np

from varlen.sampling.batches import Batches
from varlen.sampling.budget import Budget
from varlen.sampling.sizes import ItemSizes

# A cut may be chosen if it saves at least this share of what the best one saves.
GOOD_ENOUGH = 0.97


class Shapes:
    """Draws an epoch's batches within `max_padding`, or tight ones if that is out of reach.

    Args:
        full_only: the batch that is short of `budget.rows` will be dropped.
    """

    def __init__(self, sizes: ItemSizes, budget: Budget, max_padding: float, *, full_only: bool, shuffle: bool) -> None:
        assert sizes.shapes is not None
        self._sizes, self._shapes, self._budget = sizes, sizes.shapes.astype(np.int64), budget
        self._volumes = self._shapes.prod(axis=1).sum(axis=0)
        self._max_padding, self._shuffle, self.size = max_padding, shuffle, len(sizes)
        self._spare = self.size % budget.rows if full_only else 0

    def __call__(self, rng: np.random.Generator, epoch: int, count: int) -> Batches:
        rng = rng if self._shuffle else np.random.default_rng(0)
        # The batch to be dropped is drawn from everywhere, or the smallest would never be seen.
        spare, rest = np.split(rng.permutation(self.size), [self._spare])
        parts, drawn, left_over = [rest], [], rest[:0]
        while parts:
            items = np.append(left_over, parts.pop())
            if halves := self._halves(items, rng):
                parts += halves
                left_over = items[:0]
            elif len(items):
                batches = self._budget.fill(rng.permutation(items), self._sizes)
                is_short = parts and len(batches[-1]) < self._rows(self._box(batches[-1]))[0]
                left_over = batches[-1] if is_short else items[:0]
                drawn += [batches[at] for at in range(len(batches) - bool(is_short))]
        drawn += [spare] if len(spare) else []
        return Batches.cut(np.concatenate(drawn), np.cumsum([0, *map(len, drawn[:-1])]))

    def _halves(self, items: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """The smaller items and the larger ones, which make whole batches; nothing if no cut is needed."""
        count = len(items)
        if count < 2 or count <= self._rows(box := self._box(items))[0]:
            return []
        whole = count * _volume(box)[0]
        if self._volumes[items].sum() >= (1 - self._max_padding) * whole:
            return []
        cuts, orders, savings = np.arange(1, count), [], []
        for sides in self._shapes[..., items][np.ptp(self._shapes[..., items], axis=2) > 0]:
            orders.append(order := items[np.argsort(-sides, kind="stable")])
            shapes = self._shapes[..., order]
            larger = np.maximum.accumulate(shapes, axis=2)[..., :-1]
            smaller = np.maximum.accumulate(shapes[..., ::-1], axis=2)[..., -2::-1]
            saved = whole - cuts * _volume(larger) - (count - cuts) * _volume(smaller)
            savings.append(np.where(cuts % self._rows(larger) == 0, saved, -1))
        if not savings or (best := np.max(savings)) < 0:
            return []
        axis, cut = rng.choice(np.argwhere(np.array(savings) >= GOOD_ENOUGH * best))
        return np.split(orders[axis], [cut + 1])[::-1]

    def _box(self, items: np.ndarray) -> np.ndarray:
        return self._shapes[..., items].max(axis=2, keepdims=True)

    def _rows(self, boxes: np.ndarray) -> np.ndarray:
        """How many items a batch of each of these shapes takes, if an item is one row."""
        return self._budget.rows_at(_volume(boxes) if self._sizes.in_pixels else boxes[:, 0].sum(axis=0))


def _volume(boxes: np.ndarray) -> np.ndarray:
    return boxes.prod(axis=1).sum(axis=0)
