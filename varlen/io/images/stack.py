"""A stack of slices, in a file or in memory: its shape, its geometry and any box of its voxels."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from varlen.io.guards import check_volume, corrupt
from varlen.io.images.geometry import NO_TURN, AxisTurn, Geometry
from varlen.io.source import Source, Steps


@dataclass(eq=False)
class Stack(Source):
    """`[S, H, W]` or `[S, C, H, W]`, of which only the header is known. A stack made from it is as lazy.

    Attributes:
        crop: reads a box, given as the `Steps` of its slices, rows and columns. At most one of them is an array.
        alpha: whether the last channel is an opacity; None for an array, which does not say.
        white: the value of a white pixel. Where no header gives it, floats go up to 1, and signed or wide
            integers are taken for widened bytes.
        is_rgb: whether the first three channels are colours, so that a picture is whole without a fourth.
        geometry: where the voxels lie, if the header says.
        from_file: the turn that led from the axes that the format's own library gives to the stack's.
        scaled_from: the height and width that it had, if it was scaled.
        reshaped: a transform has changed its size.
        held: the arrays that it reads, each in a list of one, where whoever keeps the stack can put a copy.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    crop: Callable[..., np.ndarray]
    alpha: bool | None = None
    white: int = 0
    is_rgb: bool = False
    geometry: Geometry | None = None
    from_file: AxisTurn = NO_TURN
    scaled_from: tuple[int, ...] | None = None
    reshaped: bool = False
    is_video: bool = False
    in_memory: bool = False
    held: tuple[list[np.ndarray], ...] = ()

    def __post_init__(self) -> None:
        if not self.white:
            self.white = 1 if self.dtype.kind not in "iu" else 65535 if self.dtype.type is np.uint16 else 255

    @classmethod
    def of(cls, array: np.ndarray, **facts: Any) -> Stack:
        """An array as a stack. `facts` are further attributes."""
        held = [array]
        return cls(array.shape, array.dtype, lambda steps, *plane: held[0][(steps, ..., *plane)], held=(held,), **facts)

    @classmethod
    def of_file(
        cls, origin: object, shape: tuple[int, ...], dtype: np.dtype, decode: Callable[..., Iterable], **facts: Any
    ) -> Stack:
        """A file that is read by whole slices, which `decode` gives for a list of their rising numbers."""

        def crop(steps: Steps, rows: Steps, columns: Steps) -> np.ndarray:
            if not (numbers := np.arange(shape[0])[steps].tolist()):
                return np.empty((0, *shape[1:]), dtype)[..., rows, columns]
            check_volume(origin, (len(numbers), *shape[1:]), dtype)
            slices = list(decode(numbers))
            if others := {each.shape for each in slices} - {shape[1:]}:
                raise corrupt(origin, f"has pixels of shape {others.pop()}, and promises {shape[1:]}")
            kept = [each[..., rows, columns] for each in slices]
            return (np.stack(kept) if len(kept) > 1 else kept[0][None]).astype(dtype, copy=False)

        return cls(shape, dtype, crop, **facts)

    @property
    def size(self) -> tuple[int, ...]:
        """The number of slices, rows and columns."""
        return (self.shape[0], *self.shape[-2:])

    @property
    def channels(self) -> int:
        return self.shape[1] if len(self.shape) == 4 else 1

    @property
    def original_size(self) -> tuple[int, ...]:
        """The height and width before any scaling."""
        return self.scaled_from or self.shape[-2:]

    def take(self, steps: Steps) -> np.ndarray:
        return self.crop(steps, slice(0, self.shape[-2]), slice(0, self.shape[-1]))

    def but(self, **changes: Any) -> Stack:
        """This stack with other values for some attributes. It is not `in_memory` unless they say so."""
        changes.setdefault("in_memory", False)
        return Stack(**vars(self) | changes)

    def map(self, function: Callable[[np.ndarray], np.ndarray], **changes: Any) -> Stack:
        """`function` of whatever box is read. `changes` are the attributes that it changes, such as the dtype."""
        return self.but(crop=lambda *box: function(self.crop(*box)), **changes)

    def with_channel_axis(self) -> Stack:
        if len(self.shape) == 4:
            return self
        return self.map(lambda box: box[:, None], shape=(len(self), 1, *self.shape[1:]), in_memory=self.in_memory)

    def cropped(self, *plane: slice) -> Stack:
        """Only these rows and columns."""

        def crop(steps: Steps, *inner: slice) -> np.ndarray:
            moved = (slice(own.start + part.start, own.start + part.stop) for own, part in zip(plane, inner))
            return self.crop(steps, *moved)

        shape = (*self.shape[:-2], *(side.stop - side.start for side in plane))
        return self.but(shape=shape, crop=crop, geometry=None)

    def turned(self, turn: AxisTurn) -> Stack:
        """The stack with its axes transposed and flipped."""
        if turn == NO_TURN:
            return self
        size = [self.size[axis] for axis in turn.axes]

        def crop(*box: Steps) -> np.ndarray:
            stored = [_mirrored(part, side) if flip else part for part, side, flip in zip(box, size, turn.flips)]
            return turn.apply(self.crop(*(stored[axis] for axis in turn.inverse().axes)))

        shape, geometry = (size[0], *self.shape[1:-2], *size[1:]), self.geometry and self.geometry.turned(turn)
        return self.but(shape=shape, crop=crop, geometry=geometry, from_file=self.from_file.then(turn))

    def aligned(self, geometry: Geometry, name: str, resampled: bool = False) -> Stack:
        """The stack in the axes of another, which has `geometry` and is called `name`. See `Geometry.turn_to`.

        Without a geometry of its own, it is taken to be stored as the other is, and gets the turn that the other got.
        """
        return self.turned(self.geometry.turn_to(geometry, name, resampled) if self.geometry else geometry.turn)


def _mirrored(steps: Steps, size: int) -> Steps:
    return slice(size - steps.stop, size - steps.start) if isinstance(steps, slice) else size - 1 - steps[::-1]
