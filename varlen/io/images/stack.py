"""What every stack of slices offers, in a file or in memory: its shape, its geometry and any box of its voxels."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from varlen.errors import SampleError
from varlen.io.images.geometry import NO_TURN, AxisTurn, Geometry
from varlen.io.source import Source, Steps


class Stack(Source):
    """`[S, H, W]` or `[S, C, H, W]`, of which only the shape is known so far.

    Attributes:
        dtype: the type in which the values are stored.
        geometry: where the voxels lie, if the header says.
        from_file: the turn that led from the axes that the format's own library gives to the stack's.
    """

    dtype: np.dtype
    geometry: Geometry | None = None
    from_file: AxisTurn = NO_TURN

    @property
    def size(self) -> tuple[int, ...]:
        """The number of slices, rows and columns."""
        return (self.shape[0], *self.shape[-2:])

    @abstractmethod
    def crop(self, steps: Steps, rows: slice, columns: slice) -> np.ndarray:
        """Read these rows and columns, each `slice(start, stop)` within bounds, of these slices."""

    def take(self, steps: Steps) -> np.ndarray:
        return self.crop(steps, slice(0, self.shape[-2]), slice(0, self.shape[-1]))


class ArrayStack(Stack):
    """An array in memory. One that a transform made of the stack `like` remembers how that one lay."""

    def __init__(self, array: np.ndarray, like: Stack | None = None, from_file: AxisTurn = NO_TURN) -> None:
        self.geometry, self.from_file = (None, from_file) if like is None else (like.geometry, like.from_file)
        self._array = array
        self.shape, self.dtype = array.shape, array.dtype

    def crop(self, steps: Steps, rows: slice, columns: slice) -> np.ndarray:
        return self._array[..., rows, columns][steps]


class SliceList(Stack):
    """Stacks of one slice each, joined. Only the slices that are kept are decoded.

    `names` says how a message calls each of them.
    """

    def __init__(self, slices: Sequence[Stack], names: Sequence[str]) -> None:
        for each, name in zip(slices, names):
            if each.shape != slices[0].shape:
                raise SampleError(
                    f"{name} has shape {each.shape[1:]}, and {names[0]} has {slices[0].shape[1:]}. "
                    "Give slices of one size and colour mode, with no other picture among them",
                    "wrong_shape",
                )
        self._slices = slices
        self.shape = (len(slices), *slices[0].shape[1:])
        self.dtype = np.result_type(*{each.dtype for each in slices})

    def crop(self, steps: Steps, rows: slice, columns: slice) -> np.ndarray:
        kept = [self._slices[at].crop(slice(0, 1), rows, columns) for at in np.arange(len(self))[steps]]
        return np.concatenate(kept) if kept else np.zeros((0, *self.shape[1:]))[..., rows, columns]
