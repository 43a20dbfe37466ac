"""An epoch's plan: for each optimizer step, what every rank gets."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from varlen.sampling.batches import Batches
from varlen.sampling.items import Items
from varlen.sampling.micro_batches import MicroPlanner


@dataclass(eq=False)
class EpochPlan:
    """A sequence of global batches. Without `batching.global_batch`, each is one batch for every rank.

    Attributes:
        batches: with `micro`, the global batches, which it cuts when they are due. Otherwise each rank's in turn.
        held: the items that are due, including those that `drop_last` or `uneven` leave out.
        repeated: how many items `uneven: repeat` adds, over all ranks.
        whole: where this plan is the rest of an epoch, the plan for all of it.
    """

    batches: Batches
    _items: Items
    held: np.ndarray
    world_size: int
    repeated: int = 0
    whole: EpochPlan | None = None
    micro: MicroPlanner | None = None

    def __post_init__(self) -> None:
        self._stride = 1 if self.micro else self.world_size  # how many of `batches` make a global batch
        self._latest: tuple[int, list[list[np.ndarray]]] = (-1, [])

    def __len__(self) -> int:
        return len(self.batches) // self._stride

    def items(self, number: int) -> np.ndarray:
        """All ranks' items of one global batch."""
        return self.batches.take(slice(number * self._stride, (number + 1) * self._stride)).flat()

    def before(self, number: int) -> np.ndarray:
        """All ranks' items of the first `number` global batches."""
        return self.batches.take(slice(number * self._stride)).flat()

    def micro_batches(self, number: int, rank: int) -> list[np.ndarray]:
        """One rank's batches of one global batch. All ranks have equally many, of which some may be empty."""
        if self.micro is None:
            return [self.batches[number * self._stride + rank]]
        if (latest := self._latest)[0] != number:
            self._latest = latest = (number, self.micro.plan(self.batches[number]))
        return latest[1][rank]

    def filler(self, number: int) -> int:
        """The cheapest item of a global batch. A rank collates it with weight 0 in place of an empty batch."""
        return int(self._items.best_fillers(self.items(number))[0])

    def terms(self, number: int) -> float:
        """The measured loss terms that a global batch stands for: a batch weighs its terms × ranks over these."""
        return self._items.terms_in(self.batches[number]) if self.micro else (self.whole or self)._mean_terms

    @cached_property
    def _mean_terms(self) -> float:
        delivered = self.before(len(self)) if self.dropped or self.repeated else self.held
        return self._items.terms_in(delivered) / max(len(self), 1)

    @cached_property
    def dropped(self) -> int:
        """How many items `drop_last` or `uneven: drop` leave out, over all ranks."""
        return len(self.held) - self.batches.size + self.repeated

    def digest(self) -> str:
        """The same for two plans only if all their global batches hold the same items, in the same order."""
        digest = hashlib.sha256(f"{self.world_size}/{self._stride}".encode())
        for array in (self.batches.items, self.batches.starts, self.batches.stops):
            digest.update(np.ascontiguousarray(array, "<u4").data)
        return digest.hexdigest()[:32]
