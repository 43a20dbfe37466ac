"""How much one batch may hold, which items pass that alone, and cutting an order of items into batches."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from varlen.errors import RecipeError, SampleError
from varlen.recipe.batching import Batching
from varlen.sampling.batches import Batches
from varlen.sampling.items import Items
from varlen.sampling.sizes import ItemSizes, row_costs

UNLIMITED = 2**62


@dataclass(frozen=True)
class Budget:
    """The limits of a batch.

    Attributes:
        rows: the most items, and unless it `counts_samples`, the most rows of any one field.
        tokens: the most that rows × the costliest row may come to, added up over the fields.
            With packing, the width of one row.
        packed: whether items share rows.
    """

    rows: int = UNLIMITED
    tokens: int = UNLIMITED
    packed: bool = False
    counts_samples: bool = False

    @property
    def field_rows(self) -> int:
        """The most rows of any one field."""
        return UNLIMITED if self.counts_samples else self.rows

    def rows_in(self, cost: int) -> int:
        """How many rows of this cost a batch takes: at least one. An empty row counts as costing 1."""
        return min(self.rows, self.tokens // (cost or 1)) or 1

    def rows_at(self, costs: np.ndarray) -> np.ndarray:
        """`rows_in` for each of `costs`."""
        return (self.tokens // np.maximum(costs, 1, dtype=np.int64)).clip(1, self.rows)

    def fixed_rows(self, sizes: ItemSizes) -> int | None:
        """The items of a full padded batch, if that is the same number whichever of these it holds."""
        if self.packed or sizes.rows is not None or not len(sizes):
            return None
        fewest = self.rows_in(int(sizes.sides.max(axis=2).prod(axis=1).sum()))
        return fewest if fewest == self.rows_in(int(sizes.costs.min(axis=1).sum())) else None

    def batches_for(self, sizes: ItemSizes) -> float:
        """How many batches these items would need without any padding."""
        return max(1, len(sizes) / self.rows, float(sizes.costs.sum(dtype=np.float64)) / self.tokens)

    def holds(self, items: np.ndarray, sizes: ItemSizes) -> bool:
        """Whether one padded batch, or one packed row, can hold these `items`."""
        if self.packed:
            return bool(sizes.widths[0, items].sum() <= self.tokens)
        return len(items) <= self.rows and self._fitting(items, sizes) == len(items)

    def fill(self, items: np.ndarray, sizes: ItemSizes) -> Batches:
        """Cut one or more `items`, in their order, into batches that each take as many as fit."""
        if self.packed:
            return self._fill_packed(items, sizes.widths[0, items])
        if full := self.fixed_rows(sizes.take(items)):
            return Batches.cut(items, np.arange(0, len(items), full))
        starts, start, ahead = [], 0, 16  # it looks ahead twice as far as the last batch reached
        while start < len(items):
            fitting = min(self._fitting(items[start : start + ahead], sizes), self.rows)
            if fitting < ahead:
                starts.append(start)
                start += fitting
            ahead = 2 * fitting + 1
        return Batches.cut(items, np.array(starts, dtype=np.int64))

    def _fitting(self, items: np.ndarray, sizes: ItemSizes) -> int:
        """How many of the first `items` keep a padded batch within `tokens` and `field_rows`."""
        rows = np.arange(1, len(items) + 1)[None] if sizes.rows is None else sizes.rows[:, items].cumsum(axis=1)
        costs = rows * np.maximum.accumulate(sizes.sides[..., items], axis=2).prod(axis=1)
        return int(np.count_nonzero((costs.sum(axis=0) <= self.tokens) & (rows.max(axis=0) <= self.field_rows)))

    def _fill_packed(self, items: np.ndarray, lengths: np.ndarray) -> Batches:
        """A row is opened whenever the next item does not fit, as the collator does it."""
        ends = np.append(0, np.cumsum(lengths, dtype=np.int64))
        starts, start = [], 0
        while start < len(items):
            starts.append(start)
            start = int(ends.searchsorted(ends[start] + self.tokens, side="right")) - 1
        return Batches.cut(items, np.array(starts[:: self.rows]), np.array(starts))


def budget_of(batching: Batching) -> Budget:
    """The recipe's budget, in the units of `row_costs`."""
    size = batching.global_batch
    if not (batching.batch_size or batching.max_tokens or (size and size.micro_batches)):
        keys = "batching.max_tokens" if batching.pack == "flat" else "batching.batch_size, batching.max_tokens or both"
        if size:
            keys += ", to say what fits on a device. Or set batching.global_batch.micro_batches"
        raise RecipeError(f"batching: nothing says how large a batch is. Set {keys}")
    rows, tokens = batching.batch_size or UNLIMITED, batching.max_tokens or UNLIMITED
    if batching.pack is None:
        return Budget(rows, min(tokens * (batching.quadratic or 1), UNLIMITED), False, batching.batch_unit == "samples")
    width = tokens if batching.pack == "flat" else batching.pack
    return Budget(Budget(rows, tokens).rows_in(width), width, packed=True)


def sizes_of(batching: Batching, items: Items, chosen: np.ndarray | None = None) -> tuple[ItemSizes, Budget]:
    """The sizes of the `chosen` items, which ascend, or else of all; and the budget that goes with them."""
    sizes, budget = ItemSizes.of(batching, items), budget_of(batching)
    if items.spare and budget.tokens < UNLIMITED:
        sizes, budget = _leaving_room(sizes, budget, *items.spare, batching.quadratic or 1)
    if chosen is not None and len(chosen) < len(items):
        sizes = sizes.take(chosen)
    if sizes.rows is None or not len(sizes):
        return sizes, budget
    if (budget.counts_samples and not batching.max_tokens) or not np.ptp(sizes.rows, axis=1).any():
        return with_mean_rows(sizes, budget)
    return sizes, budget


def _leaving_room(sizes: ItemSizes, budget: Budget, steps: int, multiple: int, unit: int) -> tuple[ItemSizes, Budget]:
    """The sizes and the budget under which a batch may grow by `Items.spare`. A padded step costs `unit`."""
    room = max(budget.tokens - (-(-steps // budget.rows) if budget.packed else steps * unit), 1)
    costs = sizes.widths.astype(np.int64) if budget.packed else sizes.costs.astype(np.int64) + multiple * unit
    needs = (costs if sizes.rows is None else costs * sizes.rows).sum(axis=0)
    costs = costs * room // np.maximum(needs, room)  # an item that leaves no such room gets a batch of its own
    return replace(sizes, widths=costs) if budget.packed else replace(sizes, costs=costs), replace(budget, tokens=room)


def with_mean_rows(sizes: ItemSizes, budget: Budget) -> tuple[ItemSizes, Budget]:
    """The sizes and the budget if each item had the mean number of rows, and those counted as one."""
    assert sizes.rows is not None
    rows = sizes.rows.sum(axis=1, keepdims=True, dtype=np.int64) / len(sizes)
    lengths = (sizes.lengths * rows // np.maximum(sizes.rows, 1)).astype(np.int64)
    widths, costs = (np.ceil(each * rows).astype(np.int64) for each in (sizes.widths, sizes.costs))
    costs, shapes = widths if sizes.costs is sizes.widths else costs, sizes.shapes
    if shapes is not None:
        shapes = np.concatenate([np.ceil(shapes[:, :1] * rows[:, None]).astype(np.int64), shapes[:, 1:]], axis=1)
    budget = replace(budget, rows=min(budget.rows, max(1, int(budget.field_rows / max(rows.max(), 1)))))
    return replace(sizes, lengths=lengths, widths=widths, costs=costs, rows=None, shapes=shapes), budget


def refuse_oversized(batching: Batching, items: Items, offset: int) -> None:
    """Raise for the first kept item that passes the budget alone. `offset` is the index of the first sample."""

    def refuse_above(key: str, needs: np.ndarray, found: str, advice: str) -> None:
        limit = getattr(batching, key)
        if limit and len(over := np.flatnonzero((needs > np.int64(limit)) & (items.reasons == 0))):
            cause = (
                f"{found.format(needs[over[0]])}, and batching.{key} is {limit}, so it fits in no batch. "
                f"Raise {key} to {needs[over].max()}, or {advice}"
            )
            if len(over) > 1:
                cause += f". {len(over)} samples have this problem"
            index = offset + items.sample_of(int(over[0]))
            raise SampleError(cause, "too_long", " + ".join(batching.by), index=index)

    truncate, rows = "truncate with length.max and length.policy", items.rows if batching.pack is None else None
    if isinstance(batching.pack, int):
        return refuse_above("pack", items.widths[0], "it is {} steps wide", truncate)
    costs = row_costs(batching, items)
    if rows is not None:
        costs = costs * rows.astype(np.int64)
        if batching.batch_unit == "rows":
            refuse_above("batch_size", rows.max(axis=0), "it takes {} rows", "set batching.batch_unit: samples")
    needs = costs[0] if len(costs) == 1 else costs.sum(axis=0)
    if batching.max_pixels:
        refuse_above("max_pixels", needs, "it takes {} pixels", "set the field's size.max_pixels")
    elif batching.quadratic:
        needs = -(-needs // batching.quadratic) if batching.pack is None else needs
        refuse_above("max_tokens", needs, "it takes {} steps under batching.quadratic", truncate)
    else:
        refuse_above("max_tokens", needs, "it is {} steps wide" if rows is None else "it takes {} steps", truncate)
