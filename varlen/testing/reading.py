"""What one field of one sample holds, before any cut."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np

from varlen.errors import SampleError
from varlen.io.npy import open_npy
from varlen.io.paths import resolve
from varlen.io.source import Source
from varlen.recipe.schema import Field
from varlen.testing.clips import as_frames, overflows_as_nan, read_clip
from varlen.testing.contract import Contract, has_features, is_label, is_line
from varlen.testing.numbers import to_array
from varlen.testing.stacks import finish_stack, read_line, read_stack
from varlen.testing.tokens import Reading, class_ids, read_tokens


def read_sequence(contract: Contract, field: Field, sample: object) -> Reading:
    """The field's steps and marks. A `SampleError` says why the collator must refuse the sample."""
    if field.traits.tokenized:
        reading = read_tokens(contract, field, sample)
    elif field.traits.audible:
        frames = as_frames(field, value := contract.value(sample, field))
        if frames is not None:
            reading = Reading(_steps(frames, field))
        elif (masked := overflows_as_nan(value)) is not None:
            reading = replace(read_clip(contract, field, sample, masked), overflows=True)
        else:
            reading = read_clip(contract, field, sample, value)
    elif field.traits.spatial_axes or is_line(field):
        reading = Reading((read_line if is_line(field) else read_stack)(contract, field, sample))
    else:
        reading = Reading(_steps(_opened(contract, field, contract.value(sample, field)), field))
    if field.name in contract.transforms:
        reading = replace(reading, steps=_transformed(contract, field, reading.steps), waveform=None)
    if field.traits.spatial_axes:
        reading = replace(reading, steps=finish_stack(field, reading.steps))
    steps = reading.steps
    ranks = field.traits.ranks
    if steps.ndim == 0 or (ranks and steps.ndim not in ranks and steps.shape != (0,)):
        raise SampleError(f"its shape, {steps.shape}, is not one of {field.kind}")
    if any(marks is not None and len(marks) != len(steps) for marks in (reading.learned, reading.words)):
        raise SampleError("the transform changed its length, so its words or parts no longer fit")
    if field.length.anchor == "energy" and not has_features(field):
        with np.errstate(over="ignore"):
            energy = np.square(steps.astype(np.float64)).sum(axis=tuple(range(1, steps.ndim)))
        reading = replace(reading, energies=[energy])
    return reading


def read_label(contract: Contract, field: Field, sample: object) -> np.ndarray:
    value = contract.value(sample, field)
    label = to_array(class_ids(value, field) if is_label(field) else _opened(contract, field, value))
    return _transformed(contract, field, label) if field.name in contract.transforms else label


def _transformed(contract: Contract, field: Field, array: np.ndarray) -> np.ndarray:
    return to_array(contract.transforms[field.name](array.copy()))


def is_slices(value: object, field: Field) -> bool:
    """Whether the value is a list of slices, to which `axis` does not apply."""
    return field.traits.spatial_axes > 0 and isinstance(value, list | tuple) and hasattr(value[0], "shape")


def _is_path(value: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike)


def _opened(contract: Contract, field: Field, value: object) -> Any:
    return open_npy(resolve(value, contract.root)) if _is_path(value) else value


def _steps(value: object, field: Field) -> np.ndarray:
    """The value with its varying axis first."""
    if isinstance(value, Source):
        return to_array(value.read())
    array = to_array(value)
    if array.shape == (0,):
        return array
    if not -array.ndim <= field.axis < array.ndim:
        raise SampleError(f"its shape, {array.shape}, has no axis {field.axis}")
    return np.moveaxis(array, field.axis, 0)
