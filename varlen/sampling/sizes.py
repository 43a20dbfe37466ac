"""What each item takes up in a batch, in the terms of the recipe's budget."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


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
    """

    lengths: np.ndarray
    widths: np.ndarray
    costs: np.ndarray
    rows: np.ndarray | None = None

    def __len__(self) -> int:
        return int(self.lengths.shape[1])

    def take(self, items: np.ndarray) -> ItemSizes:
        """The sizes of these items, in this order."""
        widths = self.widths.take(items, axis=1)
        costs = widths if self.costs is self.widths else self.costs.take(items, axis=1)
        rows = None if self.rows is None else self.rows.take(items, axis=1)
        return ItemSizes(self.lengths.take(items, axis=1), widths, costs, rows)

    def with_rows(self, rows: np.ndarray) -> ItemSizes:
        """The sizes if every item had `rows[field]` rows like its own. That number may be a mean."""
        assert self.rows is not None
        lengths = (self.lengths * rows[:, None].astype(np.float64) // np.maximum(self.rows, 1)).astype(np.int64)
        widths, costs = (np.ceil(each * rows[:, None]).astype(np.int64) for each in (self.widths, self.costs))
        return ItemSizes(lengths, widths, widths if self.costs is self.widths else costs)
