"""Values for image fields, in the forms that their options ask for."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from varlen._util.extras import require
from varlen.recipe.schema import Field
from varlen.testing.making import Maker, Values
from varlen.testing.numbers import to_array
from varlen.testing.stacks import DIRECTIONS


def stack_values(maker: Maker, field: Field, length: int, step: tuple[int, ...]) -> Values:
    """A stack for each of the field's keys. `step` is that of all of them together."""
    if not isinstance(field.key, tuple):
        return {field.sole_key: _stack(maker, field, length, step)}
    more = step[0] - len(field.key) if len(step) == 3 else 0  # the first key brings any further channels
    steps = [(more + 1, *step[-2:])] + [(1, *step[-2:]) if field.axis else step[-2:]] * (len(field.key) - 1)
    return {key: _stack(maker, replace(field, key=key), length, own) for key, own in zip(field.key, steps)}


def line_values(maker: Maker, field: Field, width: int) -> Values:
    """A picture that is `width` wide once it is scaled."""
    scale = maker.pick(1, 1, 2) if field.height else 1
    shape = [(field.height or 3) * scale, width * scale]
    if (channels := maker.pick(None, 1, 3)) is not None:
        shape.insert(2 if field.channels_last else 0, channels)
    return maker.values(field, shape[0], tuple(shape[1:]))


def _stack(maker: Maker, field: Field, length: int, step: tuple[int, ...]) -> object:
    codes = maker.contract.recipe.fields[field.follows or field.name].orient
    if codes is None or not length or not all(step):
        last = field.channels_last and len(step) == 3
        return maker.values(field, length, (*step[1:], step[0]) if last else step)[field.sole_key]
    stack = to_array(maker.values(replace(field, axis=0), length, step)[field.sole_key])
    voxels = np.moveaxis(stack.astype(np.float32) if stack.dtype == np.float16 else stack, (-2, -1), (0, 1))
    affine = np.eye(4)
    affine[:3, :3] = np.transpose([DIRECTIONS[code] for code in codes])
    image = require("nibabel", "image", "Making scans").Nifti1Image(voxels, affine, dtype=voxels.dtype)
    axes, flips = maker.pick(*itertools.permutations(range(3))), [maker.pick(1, -1) for _ in range(3)]
    return image.as_reoriented(np.column_stack([axes, flips]))
