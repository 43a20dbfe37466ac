"""How much one batch may hold, and cutting a given order of samples into such batches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from varlen.sampling.batches import Batches

UNLIMITED = 2**62


@dataclass(frozen=True)
class Budget:
    """The most rows, and the most rows × width, in a batch."""

    rows: int = UNLIMITED
    tokens: int = UNLIMITED

    def rows_in(self, width: int) -> int:
        """How many rows of this width a batch takes. One always does; an empty one counts as a step."""
        return min(self.rows, self.tokens // (width or 1)) or 1

    def rows_at(self, widths: np.ndarray) -> np.ndarray:
        """`rows_in` for each of `widths`."""
        return (self.tokens // np.maximum(widths, 1, dtype=np.int64)).clip(1, self.rows)

    def fixed_rows(self, widths: np.ndarray) -> int | None:
        """The rows in every full batch of these `[fields, samples]` widths, if their mix does not matter."""
        fewest = self.rows_in(int(widths.max(axis=1).sum()))
        return fewest if fewest == self.rows_in(int(widths.min(axis=1).sum())) else None

    def fill(self, samples: np.ndarray, widths: np.ndarray) -> Batches:
        """Cut one or more `samples`, in their order, into batches that each take as many as fit.

        Costs one step a batch, and none where the number of rows is fixed.
        """
        ordered = widths.take(samples, axis=1)
        if rows := self.fixed_rows(ordered):
            return Batches.cut(samples, np.arange(0, len(samples), rows))
        alone = self.rows_at(ordered.sum(axis=0))
        starts, start = [], 0
        while start < len(samples):
            starts.append(start)
            width = np.maximum.accumulate(ordered[:, start : start + alone[start]], axis=1).sum(axis=0)
            start += int(np.count_nonzero(width * np.arange(1, len(width) + 1) <= self.tokens))
        return Batches.cut(samples, np.array(starts, dtype=np.int64))
