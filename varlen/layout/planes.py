"""Heights and widths that differ between the stacks of a batch."""

from __future__ import annotations

from typing import Any, NamedTuple

from varlen.columns import Faults
from varlen.errors import SampleError


class Box(NamedTuple):
    """A stack's plane: its own size, the part that is kept, and where that goes in the batch's."""

    size: tuple[int, ...]
    source: tuple[Any, ...]
    target: tuple[Any, ...]


class Planes:
    """Pads planes at the end to the batch's largest, or crops and pads them around the centre to `fixed`."""

    def __init__(self, fixed: tuple[int, ...] | None) -> None:
        self._fixed = fixed

    def fit(
        self,
        stacks: list[Any],
        step: tuple[int, ...],
        leaders: list[Box] | None,
        leader_shape: tuple[int, ...] | None,
        faults: Faults,
    ) -> tuple[tuple[int, ...], list[Box]]:
        """The step with the batch's plane in it, and each stack's box. A follower has its leader's boxes."""
        sizes = [tuple(stack.shape[-2:]) if len(stack) else (0, 0) for stack in stacks]
        if leaders is not None and leader_shape:
            for at, (size, leader) in enumerate(zip(sizes, leaders)):
                if len(stacks[at]) and size != leader.size:
                    cause = (
                        f"its slices are {size}, and those it follows {leader.size}; they must be of one size"
                    )
                    faults.setdefault(at, SampleError(cause, "follower_length"))
            return (*step[:-2], *leader_shape[-2:]), leaders
        plane = self._fixed or tuple(map(max, zip(step[-2:], *sizes, (0, 0))))
        return (*step[:-2], *plane), [self._box(size, plane) for size in sizes]

    def _box(self, size: tuple[int, ...], plane: tuple[int, ...]) -> Box:
        source: list[Any] = [...]
        target: list[Any] = [...]
        for own, wanted in zip(size, plane):
            kept = min(own, wanted)
            for index, room in ((source, own), (target, wanted)):
                start = (room - kept) // 2 if self._fixed else 0
                index.append(slice(start, start + kept))
        return Box(size, tuple(source), tuple(target))
