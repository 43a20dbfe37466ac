"""What the planner is given: the sizes of the items that it puts into batches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Items:
    """An item is a sample, or one piece of a split sample. It always stays whole in one batch.

    `fields` below are those of `batching.by`, in that order. A rejected sample is one item.

    Attributes:
        lengths: `[fields, items]`, the real steps, added up over the item's rows.
        widths: `[fields, items]`, the width of the field in a batch that holds this item alone.
            With packing these are the `lengths`.
        reasons: `[items]`, the code of the reason why the item is rejected, or 0 if it is kept.
        rows: `[fields, items]`, the item's rows in each field. None if it has one in each.
        samples: `[items]`, the item's sample, in ascending order. None if item `i` is sample `i`.
        groups: `[items]`, for `batching.mix`: the item's data set or label, as an index into `group_names`.
        group_names: the names of the data sets, or the label's values.
    """

    lengths: np.ndarray
    widths: np.ndarray
    reasons: np.ndarray
    rows: np.ndarray | None = None
    samples: np.ndarray | None = None
    groups: np.ndarray | None = None
    group_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.reasons)

    def sample_of(self, item: int) -> int:
        return item if self.samples is None else int(self.samples[item])

    def take(self, items: np.ndarray) -> Items:
        """These items, which must be in ascending order. Each still knows its sample."""
        rows = None if self.rows is None else self.rows[:, items]
        samples = items if self.samples is None else self.samples[items]
        groups = None if self.groups is None else self.groups[items]
        return Items(
            self.lengths[:, items], self.widths[:, items], self.reasons[items], rows, samples, groups, self.group_names
        )
