"""Values for image fields, in the forms that their options ask for."""

from __future__ import annotations

import io
import itertools
from dataclasses import replace
from fractions import Fraction

import numpy as np

from varlen._util.arrays import as_array
from varlen._util.extras import require
from varlen.kinds.image.options import PlaneOptions
from varlen.recipe.schema import Field
from varlen.testing.making import Maker, Values

_DIRECTIONS = {"R": (1, 0, 0), "L": (-1, 0, 0), "A": (0, 1, 0), "P": (0, -1, 0), "S": (0, 0, 1), "I": (0, 0, -1)}


def is_picture(field: Field) -> bool:
    return hasattr(field.options, "patches")


def side_choices(field: Field, axis: int) -> list[int]:
    """The heights, or the widths, that are worth trying."""
    if sizes := field.option("crop_or_pad"):
        return [2, 3, sizes[axis], sizes[axis] + 1, sizes[axis] + 2, max(sizes[axis] - 1, 1)]
    if field.traits.spatial_axes and field.shape:
        return [field.shape[axis - 2]]
    rounding = field.option("patches") or getattr(field.option("plane"), "multiple_of", 1)
    return [2, 1, 3, 4, *((rounding, rounding + 1, 3 * rounding) if rounding > 3 else ())]


def image_values(maker: Maker, field: Field, length: int, step: tuple[int, ...], plane: tuple[int, ...]) -> Values:
    """The values of a picture, a line image or a stack."""
    if is_picture(field):
        return {field.sole_key: _picture(maker, field, plane)}
    if any(field.option(name) is not None for name in ("fps", "offset", "duration")):
        return {field.sole_key: _video(maker, field.option("fps") or 25, max(length, 1), plane)}
    if field.traits.spatial_axes:
        return _stacks(maker, field, length, (*step, *plane))
    return _line(maker, field, length)


def _picture(maker: Maker, field: Field, plane: tuple[int, ...]) -> object:
    classes = field.option("classes")
    if PlaneOptions.is_mask(field) or field.option("channels") == 1:
        return maker.numbers.integers(len(classes) if classes else 256, size=plane, dtype=np.uint8)
    pixels = maker.numbers.integers(256, size=(*plane, 3), dtype=np.uint8)
    return require("PIL.Image", "image", "Making pictures").fromarray(pixels)


def _video(maker: Maker, fps: float, frames: int, plane: tuple[int, ...]) -> bytes:
    av, content = require("av", "video", "Making videos"), io.BytesIO()
    with av.open(content, "w", "matroska") as file:
        stream = file.add_stream("ffv1", rate=Fraction(fps).limit_denominator(1001))
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *plane, "bgr0"
        for pixels in maker.numbers.integers(256, size=(frames, *plane, 3), dtype=np.uint8):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())
    return content.getvalue()


def _stacks(maker: Maker, field: Field, length: int, step: tuple[int, ...]) -> Values:
    """A stack for each of the field's keys. `step` is that of all of them together."""
    if not isinstance(field.key, tuple):
        return {field.sole_key: _stack(maker, field, length, step)}
    more = step[0] - len(field.key) if len(step) == 3 else 0  # the first key brings any further channels
    steps = [(more + 1, *step[-2:])] + [(1, *step[-2:]) if field.axis else step[-2:]] * (len(field.key) - 1)
    return {key: _stack(maker, replace(field, key=key), length, own) for key, own in zip(field.key, steps)}


def _line(maker: Maker, field: Field, width: int) -> Values:
    """A picture that is `width` wide once it is scaled."""
    scale = maker.pick(1, 1, 2) if field.option("height") else 1
    shape = [(field.option("height") or 3) * scale, width * scale]
    if (channels := maker.pick(None, 1, 3)) is not None:
        shape.insert(2 if field.option("channels_last") else 0, channels)
    return maker.values(field, shape[0], tuple(shape[1:]))


def _stack(maker: Maker, field: Field, length: int, step: tuple[int, ...]) -> object:
    codes = maker.pipeline.recipe.fields[field.follows or field.name].option("orient")
    if codes is None or not length or not all(step):
        last = field.option("channels_last") and len(step) == 3
        return maker.values(field, length, (*step[1:], step[0]) if last else step)[field.sole_key]
    stack = as_array(maker.values(replace(field, axis=0), length, step)[field.sole_key])
    voxels = np.moveaxis(stack.astype(np.float32) if stack.dtype.char == "e" else stack, (-2, -1), (0, 1))
    affine = np.eye(4)
    affine[:3, :3] = np.transpose([_DIRECTIONS[code] for code in codes])
    image = require("nibabel", "image", "Making scans").Nifti1Image(voxels, affine, dtype=voxels.dtype)
    axes, flips = maker.pick(*itertools.permutations(range(3))), [maker.pick(1, -1) for _ in range(3)]
    return image.as_reoriented(np.column_stack([axes, flips]))
