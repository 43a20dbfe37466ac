"""The sizes of one step, and how a stack's plane is brought to the batch's."""

from __future__ import annotations

from typing import Any

import numpy as np

from varlen.recipe.schema import Field
from varlen.testing.clips import step_shape
from varlen.testing.contract import has_features, is_line, is_sequence

Shape = tuple[int, ...]


def step_shape_of(field: Field, value: np.ndarray | None) -> Shape | None:
    """The sizes of the value's step, or of a label. None if it is absent, or as bare as `[]`."""
    if value is None or field.dtype is None or (field.follows and not field.traits.sequence):
        return None
    if not is_sequence(field):
        return value.shape
    return None if value.shape == (0,) else value.shape[1:]


def binding(field: Field, step: Shape) -> Shape:
    """The sizes that all samples of a batch must share."""
    return step[:-2] if field.traits.spatial_axes > 0 else step


def step_sizes(field: Field, values: list[Any], found: Shape) -> Shape:
    """The sizes of a step in the batch. `found` settles only the rank of a field that nothing describes."""
    steps = [step for value in values if (step := step_shape_of(field, value)) is not None]
    if field.traits.spatial_axes > 0 and (field.shape or any(value is not None and len(value) for value in values)):
        steps = [value.shape[1:] for value in values if value is not None and len(value)]  # no slice, no plane
    if steps:
        step = tuple(map(max, zip(*steps)))
    elif getattr(field.options, "multi", False) and field.classes:
        step = (len(field.classes),)
    elif has_features(field):
        step = step_shape(field)
    elif field.shape is not None:
        step = field.shape
    elif is_line(field):
        step = (field.channels or 1, field.height or 0)
    elif field.traits.spatial_axes and (field.channels or isinstance(field.key, tuple)):
        step = (field.channels or len(field.key), 0, 0)  # type: ignore[arg-type]
    else:
        traits = field.traits
        allowed = [0] if traits.tokenized or not traits.sequence else [1, 0] if traits.audible else [len(found)]
        allowed = [2] if traits.spatial_axes else allowed
        step = (0,) * (len(found) if len(found) in allowed else allowed[0])
    if field.plane.multiple_of > 1 and any(value is not None and len(value) for value in values):
        step = (*step[:-2], *(side + -side % field.plane.multiple_of for side in step[-2:]))
    return (*step[:-2], *field.crop_or_pad) if field.crop_or_pad else step


def plane_boxes(
    field: Field, own: Shape, plane: Shape, corner: Shape | None = None
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Indices of what is taken from a stack with the plane `own`, and of where it goes in `plane`.

    `corner` is the first row and column of a window.
    """
    source: list[Any] = [...]
    target: list[Any] = [...]
    for axis, (have, want) in enumerate(zip(own, plane)):
        start = abs(have - want) // 2 if field.crop_or_pad else 0
        start = corner[axis] if corner and have > want else start
        inner = slice(start, start + min(have, want))
        source.append(inner if have > want else slice(None))
        target.append(slice(None) if have > want else inner)
    return tuple(source), tuple(target)


def in_plane(field: Field, steps: np.ndarray, onto: np.ndarray, corner: Shape | None) -> np.ndarray:
    """Write `steps` onto as many steps of the batch's sizes."""
    if not len(steps):
        return onto
    source, target = (...,), (...,)
    if field.traits.spatial_axes > 0:
        source, target = plane_boxes(field, steps.shape[-2:], onto.shape[-2:], corner)  # type: ignore[assignment]
    with np.errstate(invalid="ignore"):  # a value that no integer holds has been judged already
        onto[target] = steps[source]
    return onto
