"""How many samples a buffer holds: enough to give every rank several full batches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from varlen.layout.tape import Cutter
from varlen.loading.sources.feeds import Queue
from varlen.recipe.batching import Batching
from varlen.sampling.budget import budget_of
from varlen.sampling.items import Items
from varlen.sampling.rows import rows_per_step

# A round is a batch for each rank. A buffer grows to hold so many, unless that takes `_MOST_GROWTH` times its size.
_ROUNDS = 4
_MOST_GROWTH = 16
# With so many packed rows for each rank, a last one that is part empty does not matter.
_PLENTY_OF_ROWS = 256
# The shares of a buffer's packed rows that are left free, in turn, until the packer needs no more rows than those.
_SLACK = (0.001, 0.003, 0.01, 0.03, 0.1)


class BufferSizer(NamedTuple):
    """Chooses the size of the `queue`'s next buffer, counted in kept samples, or in pieces where samples are split."""

    queue: Queue
    batching: Batching
    size: int  # the size that was asked for, or the default
    follows_budget: bool  # whether a buffer may grow past it
    world_size: int  # how many ranks share a buffer's batches

    def choose(self, count_batches: Callable[[int], int]) -> int:
        """`count_batches(size)` plans a buffer of that size. Under `global_batch`, ranks and budget play no part."""
        batching, global_batch = self.batching, self.batching.global_batch
        if global_batch and (tokens := global_batch.tokens):
            wanted = max(int(_tokens(self.queue.up_to(self.size).items).sum()) // tokens, 1) * tokens
            filled = self._filled(_tokens, wanted)
            return int(np.abs(filled - wanted).argmin()) + 1 if len(filled) else self.size
        # Whole global batches, or rounds of full batches, so that a buffer's end leaves nothing over.
        full_round = (global_batch and global_batch.samples) or (batching.batch_size or 1) * self.world_size
        size = max(self.size // full_round, 1) * full_round
        if global_batch or not (self.follows_budget and (batching.batch_size or batching.max_tokens)):
            return size
        steps = _steps(self.queue.up_to(size).items)
        if len(steps) < size:  # the stream ends in this buffer
            return size
        budget, packed = budget_of(batching), isinstance(batching.pack, int)
        if packed:
            batches = steps.sum() / (budget.rows * budget.tokens)
        else:
            batches = max(steps.sum() / budget.tokens, 0 if batching.pack else len(steps) / budget.rows)
        held = batches / self.world_size
        rounds = max(1, min(_ROUNDS, int(held * _MOST_GROWTH)))
        if packed and (held < rounds or held * budget.rows < _PLENTY_OF_ROWS):
            batches = max(rounds, math.ceil(held)) * self.world_size
            return self._fitted(count_batches, batches, batches * budget.rows * budget.tokens)
        return size if held >= rounds else math.ceil(size * rounds / held / full_round) * full_round

    def global_batches(self, items: Items) -> int | None:
        """The global batches of a buffer that is not the last. It ends with a whole sample, so this rounds."""
        if (size := self.batching.global_batch) is None:
            return None
        amount = np.count_nonzero(items.reasons == 0) if size.samples else _tokens(items).sum()
        return max(1, round(amount / (size.samples or size.tokens or 1)))

    def rows_and_documents(self, cutter: Cutter, offset: int, rows: int | None, train: bool) -> tuple[int, int]:
        """Under `concat`: the `rows`, unless they are known, and the documents up to the one in which they end."""

        def places(items: Items) -> np.ndarray:
            return cutter.places(_tokens(items))

        if rows is None:  # it takes all of its first document, so that each buffer begins at a later sample
            unit = rows_per_step(self.batching, self.world_size, train)
            steps = (self._filled(places, 0) - offset) // (unit * cutter.width)
            rows = unit * int(max(steps[-1], steps[0] + 1)) if len(steps) else unit
        end = offset + rows * cutter.width
        return rows, int(self._filled(places, end + 1).searchsorted(end, "right")) + 1

    def _filled(self, amounts: Callable[[Items], np.ndarray], wanted: int) -> np.ndarray:
        """The running sum of the next kept items' `amounts`: of `size` of them, or enough to reach what is `wanted`."""
        size = self.size
        while len(filled := np.cumsum(amounts(self.queue.up_to(size).items))) >= size and filled[-1] < wanted:
            size = min(math.ceil(len(filled) * wanted / max(filled[-1], 1)) + 16, 2 * len(filled))
        return filled

    def _fitted(self, count_batches: Callable[[int], int], batches: int, room: int) -> int:
        """The size at which the samples just fill so many packed batches, which have `room` steps in all."""
        if (filled := self._filled(_steps, room))[-1] < room:
            return len(filled) + 1  # all that is left
        ends = np.unique(self.queue.up_to(len(filled)).kept.cumsum())  # a buffer can end only after a whole sample
        ends = ends[ends > 0]
        for slack in _SLACK:
            size = int(ends[max(filled[ends - 1].searchsorted(room * (1 - slack), "right"), 1) - 1])
            if count_batches(size) <= batches:
                break
        return size


def _tokens(items: Items) -> np.ndarray:
    return items.lengths.sum(axis=0, dtype=np.int64)[items.reasons == 0]


def _steps(items: Items) -> np.ndarray:
    """What each kept item takes of a budget."""
    widths = items.widths if items.rows is None else np.maximum(items.widths, items.lengths)
    return np.maximum(widths.sum(axis=0, dtype=np.int64)[items.reasons == 0], 1)
