"""What each item takes up in a batch, in the terms of the recipe's budget, and what it may share one with."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from varlen.recipe.batching import Batching
from varlen.sampling.batches import Batches
from varlen.sampling.items import Items


@dataclass(frozen=True)
class ItemSizes:
    """Arrays of shape `[fields, items]`.

    Where all items have the same rows, those are multiplied into `widths` and `costs`, and an item
    then counts as one row. So preference pairs are planned exactly as single samples are.

    Attributes:
        lengths: the real steps, added up over the item's rows.
        widths: the steps of one row in a batch that holds this item alone, padding included.
            With packing, the room that the item takes in a packed row.
        costs: what that row costs. Without `batching.quadratic` this is the array `widths` itself.
        rows: the item's rows, if items differ in them. Otherwise None.
        shapes: `[fields, 3, items]`, a row's cost in steps, its height and its width, if items differ in the last
            two. A batch is padded to the largest of each.
        in_pixels: the budget counts those padded shapes, and `lengths`, `widths` and `costs` are in pixels.
        labels: `[items]`, for `batching.group_by`.
        values: for `batching.distinct`, each item's values that other items have too, as numbers from 0.
    """

    lengths: np.ndarray
    widths: np.ndarray
    costs: np.ndarray
    rows: np.ndarray | None = None
    shapes: np.ndarray | None = None
    in_pixels: bool = False
    labels: np.ndarray | None = None
    values: Batches | None = None

    @classmethod
    def of(cls, batching: Batching, items: Items) -> ItemSizes:
        costs, planes = row_costs(batching, items), items.planes
        sizes = cls(items.lengths, items.widths, costs, items.rows, labels=items.labels, values=items.shared_values())
        if batching.pack is not None:
            return replace(sizes, widths=costs if batching.pack == "flat" else items.widths, rows=None)
        if planes is None:
            return sizes
        if (planes != planes[..., :1]).any():
            steps = items.widths if batching.max_pixels else costs
            sizes = replace(sizes, shapes=np.concatenate([steps[:, None], planes], axis=1))
        # Where no key counts steps, pixels are the better measure of the work that ranks should share evenly.
        counts_steps = batching.max_tokens or batching.quadratic or batching.buckets
        if not batching.max_pixels and (counts_steps or sizes.shapes is None):
            return sizes
        lengths, pixels = (each * planes.prod(axis=1) for each in (items.lengths, items.widths))
        return replace(sizes, lengths=lengths, widths=pixels, costs=pixels, in_pixels=sizes.shapes is not None)

    def __len__(self) -> int:
        return int(self.lengths.shape[1])

    @property
    def sides(self) -> np.ndarray:
        """`[fields, axes, items]`. Against the budget, a padded row costs the product of its batch's largest sides."""
        return self.shapes if self.in_pixels and self.shapes is not None else self.costs[:, None]

    def batch_costs(self, batches: Batches) -> np.ndarray:
        """The work in each batch: its padded rows, or the items that are packed in it."""
        if batches.row_starts is not None:
            return batches.reduce(np.add, self.costs[0])
        rows = batches.sizes if self.rows is None else batches.reduce(np.add, self.rows)
        sides = self.sides if self.shapes is None else self.shapes
        return (rows * batches.reduce(np.maximum, sides).prod(axis=1)).sum(axis=0)

    def take(self, items: np.ndarray) -> ItemSizes:
        """The sizes of these items, in this order."""
        taken = {name: each.take(items, -1) for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        taken["costs"] = taken["widths" if self.costs is self.widths else "costs"]
        return replace(self, values=self.values and self.values.take(items), **taken)  # type: ignore[arg-type]


def row_costs(batching: Batching, items: Items) -> np.ndarray:
    """What each item's row of width `w` costs: `w`, or with `quadratic: N`, `w + w²/N`; or its pixels.

    To stay a whole number, a padded row's cost is given N times over, and a packed item's is rounded up.
    """
    if batching.max_pixels and items.planes is not None:
        return items.widths * items.planes.prod(axis=1)
    if batching.quadratic is None:
        return items.widths
    widths = items.widths.astype(np.int64)
    scaled = widths * batching.quadratic + (widths * widths if items.squares is None else items.squares)
    return scaled if batching.pack is None else -(-scaled // batching.quadratic)
