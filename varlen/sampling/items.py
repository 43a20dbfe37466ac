"""What the planner is given: the sizes of the items that it puts into batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from varlen.sampling.batches import Batches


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
        samples: `[items]`, the item's sample. None if item `i` is sample `i`.
        groups: `[items]`, for `batching.mix`: the item's data set or label, as an index into `group_names`.
        group_names: the names of the data sets, or the label's values.
        terms: `[items]`, the item's loss terms. None if each item is one.
        squares: `[items]`, for packed alternatives under `batching.quadratic`: the sum of their squared lengths.
        labels: `[items]`, a hash of the item's value of `batching.group_by`.
        planes: `[fields, 2, items]`, the height and width of a batch that holds this item alone; 1 in a field without
            a plane. None where they do not matter.
        values: hashes of the values of the `batching.distinct` fields, item after item.
        value_counts: `[items]`, how many of `values` the item has.
        spare: the steps of padding that any batch may need, and the multiple of columns in which it then widens.
    """

    lengths: np.ndarray
    widths: np.ndarray
    reasons: np.ndarray
    rows: np.ndarray | None = None
    samples: np.ndarray | None = None
    groups: np.ndarray | None = None
    group_names: tuple[str, ...] = ()
    terms: np.ndarray | None = None
    squares: np.ndarray | None = None
    labels: np.ndarray | None = None
    planes: np.ndarray | None = None
    values: np.ndarray | None = None
    value_counts: np.ndarray | None = None
    spare: tuple[int, int] | None = None

    @classmethod
    def join(cls, parts: Sequence[Items]) -> Items:
        """The items of one or more parts, end to end. The numbers in `samples` stay as they are."""
        joined = {name: np.concatenate([getattr(part, name) for part in parts], -1) for name in parts[0]._arrays()}
        return replace(parts[0], **joined)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.reasons)

    def sample_of(self, item: int) -> int:
        return item if self.samples is None else int(self.samples[item])

    def terms_in(self, items: np.ndarray) -> float:
        """The loss terms of these items together."""
        return float(len(items) if self.terms is None else self.terms[items].sum(dtype=np.float64))

    def best_fillers(self, items: np.ndarray) -> np.ndarray:
        """These items, the narrowest first. Those without loss terms come last, because their mean loss is NaN."""
        idle = () if self.terms is None else (self.terms[items] == 0,)
        return items[np.lexsort((self.widths[:, items].sum(axis=0), *idle))]

    def take(self, items: np.ndarray) -> Items:
        """These items, in any order and any number of times. Each still knows its sample."""
        taken = {name: array.take(items, axis=-1) for name, array in self._arrays().items() if name != "values"}
        if (values := self._values_by_item()) is not None:
            taken["values"] = values.take(items).flat()
        return replace(self, **{"samples": items, **taken})  # type: ignore[arg-type]

    def shared_values(self) -> Batches | None:
        """Each item's `values` that other items have too, as numbers from 0. None if there are no such."""
        if (values := self._values_by_item()) is None:
            return None
        _, numbers, times = np.unique(values.items, return_inverse=True, return_counts=True)
        shared = times[numbers] > 1
        return Batches.cut(numbers[shared], np.append(0, np.cumsum(shared))[values.starts]) if shared.any() else None

    def _values_by_item(self) -> Batches | None:
        if self.values is None or (counts := self.value_counts) is None:
            return None
        return Batches.cut(self.values, np.cumsum(counts, dtype=np.int64) - counts)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
