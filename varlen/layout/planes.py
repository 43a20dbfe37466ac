"""Heights and widths that differ between the stacks of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from varlen.errors import SampleError
from varlen.io.source import Source
from varlen.layout.columns import Faults


class Box(NamedTuple):
    """A stack's plane: its own size, the part that is kept, and where that goes in the batch's."""

    size: tuple[int, ...]
    source: tuple[EllipsisType | slice, ...]
    target: tuple[EllipsisType | slice, ...]


class Planes:
    """Pads planes at the end to the batch's largest, or crops and pads them around the centre to `fixed`."""

    def __init__(self, fixed: tuple[int, ...] | None) -> None:
        self._fixed = fixed

    def fit(self, stacks: Sequence[np.ndarray | Source], least: tuple[int, ...]) -> tuple[tuple[int, ...], list[Box]]:
        """The batch's plane, which is at least `least` unless it is fixed, and each stack's box."""
        sizes = [tuple(stack.shape[-2:]) if len(stack) else (0, 0) for stack in stacks]
        plane = self._fixed or tuple(max(side) for side in zip(least, *sizes))
        return plane, [self._box(size, plane) for size in sizes]

    def _box(self, size: tuple[int, ...], plane: tuple[int, ...]) -> Box:
        source: list[EllipsisType | slice] = [...]
        target: list[EllipsisType | slice] = [...]
        for own, wanted in zip(size, plane):
            kept = min(own, wanted)
            for index, room in ((source, own), (target, wanted)):
                start = (room - kept) // 2 if self._fixed else 0
                index.append(slice(start, start + kept))
        return Box(size, tuple(source), tuple(target))


def check_planes(stacks: Sequence[np.ndarray | Source], leaders: list[Box], faults: Faults) -> None:
    """Note each follower whose slices are not the size of its leader's."""
    for at, (stack, leader) in enumerate(zip(stacks, leaders)):
        if len(stack) and stack.shape[-2:] != leader.size:
            cause = f"its slices are {stack.shape[-2:]}, and those it follows {leader.size}; resample it to match"
            faults.setdefault(at, SampleError(cause, "follower_length"))
