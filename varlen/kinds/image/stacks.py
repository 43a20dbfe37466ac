"""Stacks of slices or frames, and what pictures share with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from varlen._util.arrays import as_array
from varlen._util.draws import RowKeys, mix
from varlen.errors import SampleError
from varlen.io.audio.segments import Segment
from varlen.io.guards import check_volume
from varlen.io.images.geometry import FROM_NIFTI
from varlen.io.images.photos import on_white
from varlen.io.images.stack import Stack
from varlen.io.images.views import as_channels, scaled
from varlen.io.images.volumes import Opener
from varlen.io.source import Source
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.kinds.classes import Classes
from varlen.kinds.image.options import PixelOptions, PlaneOptions, StackOptions
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.planes import Planes
from varlen.layout.truncation import Truncation
from varlen.recipe.schema import Field

Value = np.ndarray | Stack  # an array is one that is empty, or whose rank only a transform can make a stack's
# Which draw of a row's key decides what. A length policy's draws count up from 1.
_ROW, _COLUMN, _AROUND_FOREGROUND, _VOXEL = range(2**32, 2**32 + 4)


class Pixels(Kind):
    """What all three kinds share: each value is opened by itself, and `normalize` waits for `augment`."""

    options: PixelOptions

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self._takes_as_given = False

    def augmented(self, value: np.ndarray | Source, augment: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        result = super().augmented(value, augment)
        return self.options.normalize.apply(result) if self.options.normalize else result


class Planar(Pixels):
    """What stacks and pictures share. A value is opened, and gets `intensity`, the transform, `size` and `classes`.

    Only the transform reads it. A follower is turned, and so finished, once its leader's geometry is known.
    """

    options: PlaneOptions
    ranks: ClassVar[tuple[int, ...]] = (3, 4)
    spatial_axes = 2
    _opened: Callable[[Any], Value]  # a subclass's

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        options = self.options
        multiple_of = int(np.lcm(options.plane.multiple_of, options.size.multiple_of if options.size else 1))
        overlap = options.plane.overlap if options.plane.policy == "split" else None
        self.planes = Planes(options.crop_or_pad, multiple_of, options.buckets, overlap)
        self.draws = setup.train and bool(options.foreground or options.plane.policy == "window")
        plane: tuple[int, ...] = options.crop_or_pad or (0, 0)
        self.step = (options.channels, *plane) if options.channels else plane
        self._is_mask = options.is_mask(field)
        self._opener = Opener(self.root, options.channels_last, self._is_mask, axis=field.axis)
        self._classes = Classes(options) if options.classes else None

    def follow(self, column: Column, leader: Column) -> Column:
        def finished(at: int) -> Any:
            value, led, name = column.values[at], leader.values[at], repr(self.field.follows)
            if at in column.absent:
                return value
            if (geometry := getattr(led, "geometry", None)) and isinstance(value, Stack):
                # A transform that resamples one of the two is trusted to bring them onto one grid.
                resampled = self._transform is not None or geometry.size != (len(led), *led.original_size)
                value = value.aligned(geometry, name, resampled)
            value = self._finished(value)
            own, theirs = (getattr(each, "scaled_from", None) for each in (value, led))
            if own and theirs and own != theirs:
                cause = f"its height and width are {own}, and those of {name}, which it follows, {theirs}"
                raise SampleError(f"{cause}. Resize it to match", "follower_length")
            return value

        stacks = try_each(finished, range(len(column.values)), column.faults, [])
        return Column(stacks, list(map(len, stacks)), None, column.faults, column.absent, column.counts)

    def draw(self, columns: Mapping[str, Column], truncation: Truncation, keys: RowKeys) -> Truncation:
        """The truncation with a corner for each plane's window, and some windows moved to the foreground.

        These draws change no length and may read values, so they are made just before a batch is written.
        """
        stacks, foreground = columns[self.field.name], self.options.foreground
        cuts, corners = dict(truncation.cuts), {}

        def draw(row: int) -> None:
            key, depth, voxel = keys.one(row), stacks.lengths[row], None
            slices_drawn = self.field.length.chosen == "window" and row in cuts
            if depth and foreground and mix(key, _AROUND_FOREGROUND) < foreground.share * 2**64:
                steps = slice(0, depth) if slices_drawn else cuts.get(row, slice(0, depth))
                if len(mask := columns[foreground.of].values[row]):
                    voxel = _foreground_voxel(mask.take(steps), mix(key, _VOXEL))
            if voxel and slices_drawn:
                start = _start_around(voxel[0], depth, truncation.lengths[row])
                cuts[row] = slice(start, start + truncation.lengths[row])
            if depth and self.options.plane.policy == "window":
                sizes, plane = stacks.values[row].shape[-2:], self.planes.alone(stacks.values[row])
                spares = [max(size - wanted, 0) for size, wanted in zip(sizes, plane)]
                anywhere = (mix(key, _ROW) % (spares[0] + 1), mix(key, _COLUMN) % (spares[1] + 1))
                corners[row] = tuple(map(_start_around, voxel[1:], sizes, plane)) if voxel else anywhere

        faults: Faults = {}
        try_each(draw, range(len(stacks.lengths)), faults, None)
        return replace(truncation, cuts=cuts, faults=faults, corners=corners)

    def _column_value(self, value: Any) -> Any:
        return self._opened(value) if self.field.follows else self._finished(self._opened(value))

    def _finished(self, value: Value) -> Any:
        options, intensity, white = self.options, self.options.intensity, 1
        if self._transform is not None:
            if intensity and len(value):
                value, intensity = options.with_intensity(_as_stack(value), self.field), None
            value = _in_place_of(value, self._transformed(value))
        if not len(value):
            return value
        self._check_shape(stack := _as_stack(value))
        # Without a transform, scaling goes first: it is quickest on bytes, and leaves fewer of them.
        if size := self._scaled_size(*stack.shape[-2:]):
            stack = scaled(stack, size, nearest=self._is_mask)
        if intensity == "full_range" and options.normalize and not self.augment and stack.dtype == np.uint8:
            white = stack.white  # one pass does both
        elif intensity:
            stack = options.with_intensity(stack, self.field)
        if self._classes:
            stack = stack.map(partial(_class_ids, self._classes, self.field.pad.value))
        if options.normalize:
            stack = options.normalize.lazily(stack, bool(self.augment), white)
        return stack.with_channel_axis() if options.channels else stack

    def _scaled_size(self, height: int, width: int) -> tuple[int, int] | None:
        return self.options.size.of(height, width) if self.options.size and height and width else None

    def _check_shape(self, stack: Stack) -> None:
        if self.options.channels not in (None, stack.channels):
            raise SampleError(
                f"found the shape {stack.shape}, with {stack.channels} channels, and the recipe has channels: "
                f"{self.options.channels}. If an array has its channels last, set channels_last: true",
                "wrong_shape",
            )


@register_kind("image")
class Image(Planar):
    """Scans, videos and other stacks of slices, as `[B, S, H, W]` or `[B, S, C, H, W]`.

    >>> import varlen
    >>> varlen.build_collator({"fields": {"x": {"kind": "image"}}})([np.ones((2, 4, 4)), np.ones((3, 4, 5))])["x"].shape
    torch.Size([2, 3, 4, 5])
    """

    Options = StackOptions
    options: StackOptions
    samples_per_read = 8
    stream_buffer = 128

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self._channel_keys = field.key if isinstance(field.key, tuple) else ()
        self._has_several_inputs = len(field.inputs) > 1
        if self._channel_keys and not self.options.channels:
            self.step = (len(self._channel_keys), *self.step)

    def _opened(self, value: Any) -> Value:
        options = self.options
        values = list(value) if self._has_several_inputs else [value]
        duration = None if options.duration is None else values.pop()
        segment = Segment.parse(None if options.offset is None else values.pop(), duration)
        opened, *others = (self._one_value(each, segment) for each in values)
        if self._channel_keys:
            stacks = list(map(_as_stack, (opened, *others)))
            if options.intensity == "full_range" and len({stack.white for stack in stacks}) > 1:
                stacks = [options.with_intensity(stack, self.field) for stack in stacks]  # each by its own white
            opened = as_channels(stacks, list(map(repr, self._channel_keys)))
        if options.orient is None or self.field.follows is not None or not len(opened):
            return opened
        if not isinstance(opened, Stack) or opened.geometry is None:
            raise SampleError(
                f"orient: {options.orient} needs the scan's orientation, and this value has none. Give a NIfTI file "
                "or image with an affine, or DICOM with positions and a pixel spacing; or remove orient",
                "geometry",
            )
        return opened.turned(opened.geometry.turn_to_codes(options.orient))

    def _one_value(self, value: object, segment: Segment) -> Value:
        opener, axis = self._opener._replace(segment=segment, fps=self.options.fps), self.field.axis
        stack = value if isinstance(value, Stack) else opener.stack(value)
        if stack is not None and stack.is_video:
            kept = len(stack) if self._transform else min(len(stack), self.field.length.max or len(stack))
            check_volume("the part of the video that is kept", (kept, *stack.shape[1:]), stack.dtype)
        elif (opener.fps or segment != Segment()) and self.field.follows is None:
            message = "fps, offset and duration need a video file, whose frames have times, and this value is none"
            raise SampleError(f"{message}. Give a video, or choose frames with length.policy", "wrong_type")
        if stack is None:
            array = value.read() if isinstance(value, Source) else as_array(value)
            return opener.array(array) if array.ndim in (3, 4) else np.asarray(self._axis_first(array))
        allowed, own = ((2, -1), "its third axis") if stack.from_file == FROM_NIFTI else ((), "its own order of slices")
        if axis and axis not in allowed and stack.alpha is not None:
            message = f"axis: {axis} applies to arrays and .npy files, and this file is read along {own}"
            raise SampleError(f"{message}. Remove axis; to slice a scan another way, set orient", "wrong_shape")
        colours = stack.channels - 1
        return on_white(stack, colours) if stack.alpha and self.options.channels == colours in (1, 3) else stack

    def _check_shape(self, stack: Stack) -> None:
        super()._check_shape(stack)
        options, shape, out_axis = self.options, stack.shape, self.field.out_axis
        if len(shape) == 3 and out_axis == 2 and options.channels is None:
            message = f"found the shape {shape}, without channels, so out_axis: 2 would put the slices between"
            raise SampleError(f"{message} the height and the width. Set channels: 1", "wrong_shape")
        is_told = options.channels_last is not None or options.channels or stack.alpha is not None
        pads_width = (options.crop_or_pad or (0, options.plane.multiple_of))[1] > 4
        needs_channels = out_axis != 1 or options.size or options.normalize or options.intensity == "standardize"
        if not is_told and stack.channels > 4 >= shape[-1] and (pads_width or needs_channels):
            raise SampleError(
                f"found the shape {shape}, whose last axis looks like channels and would be taken for the width. "
                "Set channels_last: true if they are channels, and channels_last: false if not",
                "wrong_shape",
            )


def _as_stack(value: Value) -> Stack:
    if not isinstance(value, Stack):
        raise SampleError(
            f"found the shape {value.shape}; expected [slices, height, width] or [slices, channels, height, width]. "
            "For single pictures, use kind: picture, or kind: line_image if only their width varies",
            "wrong_shape",
        )
    return value


def _in_place_of(given: Value, result: np.ndarray) -> Value:
    """What a transform made of a value, lying as that did."""
    if result.ndim not in (3, 4):
        return result
    stack = Stack.of(result, in_memory=True)
    stack.reshaped = stack.size != (len(given), *given.shape[-2:])
    if isinstance(given, Stack):
        stack.geometry, stack.from_file = given.geometry, given.from_file
    return stack


def _class_ids(classes: Classes, ignored: float | None, stored: np.ndarray) -> np.ndarray:
    """A mask's numbers as class ids. The number `ignored` stays as it is."""
    flat = stored.ravel("K")
    # A mask is long runs of one number, so the numbers at which runs start are few, and quick to sort.
    numbers, ids = np.unique(np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]])), []
    for number in numbers.tolist():
        try:
            ids.append(number if number == ignored else classes.id(number))
        except SampleError as error:
            if error.reason != "out_of_range":
                raise
            raise SampleError(
                f"the mask holds {number}, which is not among its classes. If it is a class, list the stored numbers, "
                f"as in classes: [0, {number}]. If it marks pixels to ignore, set pad.value: {number}",
                "out_of_range",
            ) from None
    return stored if ids == numbers.tolist() else np.array(ids)[np.searchsorted(numbers, stored)]


def _foreground_voxel(mask: np.ndarray, draw: int) -> tuple[int, int, int] | None:
    """The slice, row and column of one voxel above zero, each equally likely; None if there is none."""
    found = np.asarray((mask > 0).any(axis=1)) if mask.ndim == 4 else mask > 0
    totals = np.cumsum([np.count_nonzero(each) for each in found])
    if not len(totals) or not totals[-1]:
        return None
    number = draw % int(totals[-1])
    depth = int(np.searchsorted(totals, number, side="right"))
    row, column = np.argwhere(found[depth])[number - totals[depth]].tolist()
    return depth, row, column


def _start_around(centre: int, size: int, window: int) -> int:
    """The start of a window that is centred on `centre`, as far as it fits."""
    return max(min(centre - window // 2, size - window), 0)
