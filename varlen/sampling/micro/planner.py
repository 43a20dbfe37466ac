"""From the items of one global batch to every rank's micro-batches."""

from __future__ import annotations

import numpy as np

from varlen.errors import RecipeError
from varlen.recipe.batching import Batching
from varlen.sampling.budget import sizes_of
from varlen.sampling.items import Items
from varlen.sampling.micro.packed import PackedRows, deal
from varlen.sampling.micro.padded import PaddedLine
from varlen.sampling.sharing import most_common, separate


class MicroPlanner:
    """Plans any set of the `items`, as a pure function, so that all ranks find the same plan.

    Attributes:
        fixed: `global_batch.micro_batches`.
    """

    def __init__(self, batching: Batching, items: Items, world_size: int) -> None:
        self.sizes, self._budget = sizes_of(batching, items)
        self.fixed = batching.global_batch.micro_batches if batching.global_batch else None
        self._batching, self._world_size = batching, world_size
        self._cutter = PaddedLine if batching.pack is None else PackedRows

    def plan(self, chosen: np.ndarray) -> list[list[np.ndarray]]:
        """For each rank, equally many micro-batches of one or more `chosen` items, the costliest first.

        A micro-batch is empty only where there are fewer items than micro-batches.
        """
        ranks = self._plan(chosen)
        if self.fixed and len(ranks[0]) > self.fixed:
            raise self.too_few(len(ranks[0]))
        return ranks

    def needed(self, chosen: np.ndarray) -> int:
        """The micro-batches that each rank needs for these items."""
        if most_common(sizes := self.sizes.take(chosen)) > 1:
            return len(self._plan(chosen)[0])
        return -(-self._cutter(sizes, self._budget).fewest() // self._world_size) if len(chosen) else 0

    def too_few(self, needed: int) -> RecipeError:
        limits = [key for key in ("max_tokens", "batch_size", "group_by", "distinct") if getattr(self._batching, key)]
        return RecipeError(
            f"batching.global_batch.micro_batches: a global batch does not fit into {self.fixed} on each rank, under "
            f"batching.{' and batching.'.join(limits)}. Set micro_batches to {needed}, or remove it and let varlen "
            "use as few as fit"
        )

    def _plan(self, chosen: np.ndarray) -> list[list[np.ndarray]]:
        """The plan with the `fixed` number of micro-batches for a rank, or with as few more as it takes."""
        sizes, world_size = self.sizes.take(chosen), self._world_size
        cutter = self._cutter(sizes, self._budget)
        each = max(self.fixed or 1, -(-max(cutter.fewest(), most_common(sizes)) // world_size))
        while True:
            cuts = [separate(cut, sizes, self._budget, seed=0) for cut in cutter.cuts(each, world_size)]
            if cuts := [cut for cut in cuts if len(cut) <= each * world_size]:
                break
            each += 1
        plans = []
        for batches in cuts:
            costs = sizes.batch_costs(batches).tolist()
            in_turn = [[*range(len(costs))[rank * each : (rank + 1) * each]] for rank in range(world_size)]
            for hands in deal(costs, world_size, each), in_turn:
                hands = [sorted(hand, key=costs.__getitem__, reverse=True) for hand in hands]
                plans.append((max(sum(costs[at] for at in hand) for hand in hands), batches, hands))
        _, batches, hands = min(plans, key=lambda plan: plan[0])
        return [[chosen[batches[at]] for at in hand] + [chosen[:0]] * (each - len(hand)) for hand in hands]
