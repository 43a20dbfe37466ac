"""The plane, a stack's height and width: which part of each stack is kept, and where it goes in the batch's plane."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple

from varlen._util.arrays import as_array
from varlen.errors import SampleError, VarlenError
from varlen.io.images.geometry import NO_TURN, AxisTurn
from varlen.io.images.stack import Stack
from varlen.io.source import Source
from varlen.layout.columns import Column, Faults
from varlen.layout.truncation import Split, Tiling
from varlen.recipe.schema import Length


class Box(NamedTuple):
    """One stack's part of the batch's plane.

    Attributes:
        size: the stack's own height and width.
        source: the index of the part that is kept, and `target` of where that goes in the batch's plane.
        from_file: the turn that led from the axes of the stack's file to the batch's.
        scaled_from: its height and width before they were scaled to `size`, if they were.
        reshaped: a transform changed its size, so nothing tells where its voxels lie in the file.
        is_tile: other pieces hold the rest of its plane.
    """

    size: tuple[int, ...]
    source: tuple[EllipsisType, slice, slice]
    target: tuple[EllipsisType, slice, slice]
    from_file: AxisTurn = NO_TURN
    scaled_from: tuple[int, ...] | None = None
    reshaped: bool = False
    is_tile: bool = False

    @property
    def kept(self) -> tuple[int, ...]:
        """The height and width of the part that is kept."""
        return tuple(side.stop - side.start for side in self.source[1:])

    @property
    def is_cut(self) -> bool:
        return self.kept != self.size


class BatchPlane(NamedTuple):
    """The height and width of a batch, and each stack's box. The size is None where no stack has a slice to tell it."""

    size: tuple[int, ...] | None
    boxes: list[Box]


class Planes(NamedTuple):
    """How a field's planes are brought to one size.

    Attributes:
        fixed: the size to crop and pad to, around the centre. Without it, planes are padded at the end to the
            batch's largest, rounded up to `multiple_of`.
        buckets: the sizes of which each stack is cropped to the one of the nearest proportions.
        tile_overlap: where planes are split into tiles of the `fixed` size, the rows and columns that neighbours share.
    """

    fixed: tuple[int, ...] | None = None
    multiple_of: int = 1
    buckets: tuple[tuple[int, ...], ...] = ()
    tile_overlap: int | None = None

    def tilings(self, column: Column, length: Length) -> dict[int, Split | Tiling]:
        """The tiles of each stack that has any voxel."""
        assert self.fixed and length.max and self.tile_overlap is not None
        tile, overlaps = (length.max, *self.fixed), (length.overlap, self.tile_overlap, self.tile_overlap)
        return {
            at: Tiling.of((depth, *plane_of(stack)), tile, overlaps)
            for at, (stack, depth) in enumerate(zip(column.values, column.lengths))
            if depth
        }

    def alone(self, stack: object) -> tuple[int, ...]:
        """The height and width of a batch that holds this stack alone."""
        size = plane_of(stack)
        if self.buckets and all(size):
            return nearest_bucket(self.buckets, *(stack.original_size if isinstance(stack, Stack) else size))
        return self.fixed or tuple(math.ceil(side / self.multiple_of) * self.multiple_of for side in size)

    def fit(self, stacks: Sequence[object], corners: Mapping[int, tuple[int, ...]]) -> BatchPlane:
        """`corners` has the first kept row and column of each tile, and of the stacks whose window was drawn."""
        sizes, wanted = list(map(plane_of, stacks)), set(map(self.alone, stacks)) - {(0, 0)}
        if self.buckets and len(wanted) > 1:
            raise VarlenError(
                f"a batch has one of size.buckets, and these samples belong to {len(wanted)}: {sorted(wanted)}. Use "
                "build_loader or build_sampler, which batch each bucket by itself"
            )
        plane = self.fixed or tuple(max(sides) for sides in zip((0, 0), *wanted))
        boxes = [self._box(stack, size, plane, corners.get(at)) for at, (stack, size) in enumerate(zip(stacks, sizes))]
        return BatchPlane(plane if any(plane) else None, boxes)

    def _box(self, stack: object, size: tuple[int, ...], plane: tuple[int, ...], corner: tuple[int, ...] | None) -> Box:
        source, target = [], []
        for axis, (own, wanted) in enumerate(zip(size, plane)):
            kept = min(own, wanted)
            start = corner[axis] if corner else (own - kept) // 2
            margin = (wanted - kept) // 2 if self.fixed else 0
            source.append(slice(start, start + kept))
            target.append(slice(margin, margin + kept))
        box = Box(size, (..., source[0], source[1]), (..., target[0], target[1]), is_tile=self.tile_overlap is not None)
        if isinstance(stack, Stack):
            return box._replace(from_file=stack.from_file, scaled_from=stack.scaled_from, reshaped=stack.reshaped)
        return box


def nearest_bucket(buckets: Sequence[tuple[int, ...]], height: int, width: int) -> tuple[int, ...]:
    """The bucket of the nearest proportions; of several that have them, the one of the nearest area."""

    def distance(bucket: tuple[int, ...]) -> tuple[float, float]:
        rows, columns = bucket
        return abs(math.log(rows * width / (columns * height))), abs(math.log(rows * columns / (height * width)))

    return min(buckets, key=distance)


def plane_of(stack: object) -> tuple[int, ...]:
    """A stack's height and width; zeros if it has no slice."""
    shape = stack.shape if isinstance(stack, Source) else as_array(stack).shape
    return tuple(shape[-2:]) if len(shape) > 2 and shape[0] else (0, 0)


def cropped(column: Column, boxes: Sequence[Box]) -> Column:
    """The column with only the kept part of each plane. Nothing is read, and a file will give only that part."""
    values = list(column.values)
    for at, (value, box) in enumerate(zip(values, boxes)):
        if box.is_cut and column.lengths[at]:
            if isinstance(value, Source):
                values[at] = (value if isinstance(value, Stack) else Stack.of(value.read())).cropped(*box.source[1:])
            else:
                values[at] = as_array(value)[box.source]
    return Column(values, column.lengths, column.marks)


def check_planes(column: Column, leader: Column, name: str) -> Faults:
    """The values whose slices are not the size of those of the field `name`, which they follow."""
    faults: Faults = {}
    for at, (own, theirs) in enumerate(zip(map(plane_of, column.values), map(plane_of, leader.values))):
        if own != theirs and column.lengths[at] and leader.lengths[at]:
            cause = f"its height and width are {own}, and those of {name!r}, which it follows, {theirs}"
            faults[at] = SampleError(f"{cause}. Resize it to match", "follower_length")
    return faults
