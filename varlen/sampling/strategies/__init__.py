"""The ways to group items into batches: within a padding rate, by buckets, or packed into rows."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from varlen.sampling.batches import Batches


class Strategy(Protocol):
    """Draws the batches of one epoch.

    Attributes:
        size: the items in an epoch.
        steady: every draw gives the same number of batches.
    """

    size: int
    steady: bool

    def draw(self, rng: np.random.Generator, epoch: int, count: int) -> Batches:
        """`count` is the number of batches that the ranks will need. A strategy may use it to come closer."""
