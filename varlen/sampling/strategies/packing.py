"""Packing whole items into rows of one width."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

import numpy as np

from varlen.sampling.batches import Batches, positions, radix_argsort
from varlen.sampling.budget import Budget
from varlen.sampling.strategies.cutting_stock import PatternRows, in_cells, solve_rows
from varlen.sampling.strategies.subset_sum import search_rows

# The search takes time in proportion to the row's width and the distinct lengths. So a row wider than WIDE_ROW is
# measured in cells: CELLS, which every count up to 10 divides, for each ten items that it holds on average.
# Rounding the items up to whole cells wastes about 0.2% of the row at most.
WIDE_ROW = 16384
CELLS = 2520
FEW_LENGTHS = 64

# All rows are solved at once where there are enough items, hardly any are short, and the search fills rows poorly.
ENOUGH_ITEMS = 500
SHORT_ITEM, SHORT_SHARE = 1 / 8, 0.02
POOR_FILL = 0.995


@dataclass(frozen=True)
class Packer:
    """Draws an epoch's batches of so many `rows`, each `width` wide. Items that are not in `solved` rows are searched.

    The collator opens a new row whenever the next item does not fit. No other way of cutting that order
    needs fewer rows, so a batch never has more rows than were planned.
    """

    lengths: np.ndarray
    width: int
    rows: int
    shuffle: bool
    solved: PatternRows | None = None

    @classmethod
    def best(cls, lengths: np.ndarray, budget: Budget, shuffle: bool) -> Packer:
        """The packer that suits these lengths."""
        width, steps = budget.tokens, int(lengths.sum(dtype=np.int64))
        if width > WIDE_ROW and steps:
            cells = CELLS * -(-width * len(lengths) // (10 * steps))
            if 4 * cells <= width and len(np.unique(lengths)) > FEW_LENGTHS:
                lengths, width = in_cells(lengths, width, cells), cells
        searching, partial = cls(lengths, width, budget.rows, shuffle), lengths[lengths < width]
        short = partial[partial < SHORT_ITEM * width].sum(dtype=np.int64)
        if len(partial) < ENOUGH_ITEMS or short >= SHORT_SHARE * partial.sum(dtype=np.int64):
            return searching
        searched = len(search_rows(lengths, width, random.Random(0).random)[1])
        if lengths.sum(dtype=np.int64) >= POOR_FILL * searched * width:
            return searching
        solving = replace(searching, solved=solve_rows(lengths, width))
        return searching if len(solving._pack(np.random.default_rng(0))[1]) > 0.999 * searched else solving

    def __call__(self, rng: np.random.Generator, epoch: int, count: int) -> Batches:
        rng = rng if self.shuffle else np.random.default_rng(0)
        items, sizes = self._pack(rng)
        # Rows go to batches at random, but keep their order inside one: no item fits into an earlier searched row.
        by_batch = radix_argsort(rng.permutation(len(sizes)) // self.rows)
        rows = Batches.cut(items, np.cumsum(sizes) - sizes).take(by_batch)
        row_starts = np.cumsum(rows.sizes) - rows.sizes
        return Batches.cut(rows.flat(), row_starts[:: self.rows], row_starts)

    def _pack(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The items row after row, and how many each row has."""
        draw = random.Random(int(rng.integers(2**63))).random
        items = rng.permutation(positions(len(self.lengths)))
        solved_items, solved_sizes = positions(0), positions(0)
        if self.solved is not None:
            (solved_items, items), solved_sizes = self.solved.fill(items), self.solved.row_sizes
        lengths = self.lengths[items]
        places, sizes = search_rows(lengths, self.width, draw)
        packed = np.empty_like(items)
        packed[radix_argsort(places)] = items[radix_argsort(lengths)]
        return np.append(solved_items, packed), np.append(solved_sizes, sizes)
