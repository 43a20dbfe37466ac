"""What one field of one sample holds, before any cut."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from typing import Any

import numpy as np

from varlen.errors import SampleError
from varlen.features.audio.spectral import build_mfcc
from varlen.io.audio.clips import open_clip
from varlen.io.npy import open_npy
from varlen.io.paths import resolve
from varlen.io.source import Source
from varlen.recipe.schema import Field
from varlen.testing.contract import Contract, is_label, is_line
from varlen.testing.numbers import to_array
from varlen.testing.stacks import finish_stack, read_line, read_stack
from varlen.testing.tokens import Reading, class_ids, read_tokens

_mfcc = functools.lru_cache(maxsize=16)(build_mfcc)


def read_sequence(contract: Contract, field: Field, sample: Any) -> Reading:
    """The field's steps and marks. A `SampleError` says why the collator must refuse the sample."""
    if field.traits.tokenized:
        reading = read_tokens(contract, field, sample)
    elif field.traits.audible:
        reading = _audio(contract, field, contract.value(sample, field))
    elif field.traits.spatial_axes or is_line(field):
        reading = Reading((read_line if is_line(field) else read_stack)(contract, field, sample))
    else:
        reading = Reading(_steps(_opened(contract, field, contract.value(sample, field)), field))
    if field.name in contract.transforms:
        reading = replace(reading, steps=_transformed(contract, field, reading.steps))
    if field.traits.spatial_axes:
        reading = replace(reading, steps=finish_stack(field, reading.steps))
    steps = reading.steps
    ranks = field.traits.ranks
    if steps.ndim == 0 or (ranks and steps.ndim not in ranks and steps.shape != (0,)):
        raise SampleError(f"its shape, {steps.shape}, is not one of {field.kind}")
    if any(marks is not None and len(marks) != len(steps) for marks in (reading.learned, reading.words)):
        raise SampleError("the transform changed its length, so its words or parts no longer fit")
    if field.length.anchor == "energy" and not field.mfcc:
        with np.errstate(over="ignore"):
            energy = np.square(steps.astype(np.float64)).sum(axis=tuple(range(1, steps.ndim)))
        reading = replace(reading, energies=[energy])
    return reading


def read_label(contract: Contract, field: Field, sample: Any) -> np.ndarray:
    value = contract.value(sample, field)
    label = to_array(class_ids(value, field) if is_label(field) else _opened(contract, field, value))
    return _transformed(contract, field, label) if field.name in contract.transforms else label


def _transformed(contract: Contract, field: Field, array: np.ndarray) -> np.ndarray:
    return to_array(contract.transforms[field.name](array.copy()))


def is_slices(value: Any, field: Field) -> bool:
    """Whether the value is a list of slices, to which `axis` does not apply."""
    return field.traits.spatial_axes > 0 and isinstance(value, list | tuple) and hasattr(value[0], "shape")


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _opened(contract: Contract, field: Field, value: Any) -> Any:
    return open_npy(resolve(value, contract.root)) if _is_path(value) else value


def _steps(value: Any, field: Field) -> np.ndarray:
    """The value with its varying axis first."""
    if isinstance(value, Source):
        return to_array(value.read())
    array = to_array(value)
    if array.shape == (0,):
        return array
    if not -array.ndim <= field.axis < array.ndim:
        raise SampleError(f"its shape, {array.shape}, has no axis {field.axis}")
    return np.moveaxis(array, field.axis, 0)


def _audio(contract: Contract, field: Field, value: Any) -> Reading:
    if field.mfcc is None:
        try:
            plain = to_array(value)
        except SampleError:
            plain = None  # a file, or a waveform with its rate
        if plain is not None and (plain.ndim != 1 or not plain.size):
            return Reading(_steps(plain, field))
    clip = open_clip(value, root=contract.root, sample_rate=field.sample_rate, input_rate=field.input_rate)
    if field.mfcc is None:
        return Reading(to_array(clip.read()))
    frames = _mfcc(field.mfcc, field.sample_rate, f"fields.{field.name}.mfcc").steps(clip).read()
    if field.length.anchor != "energy":
        return Reading(frames)
    # "Around a frame" is its hop or its window; the loudest stretch by either is right.
    total = np.concatenate([[0], np.cumsum(np.square(clip.read().astype(np.float64)))])
    centres = np.arange(len(frames)) * field.mfcc.hop_length
    energies = []
    for size in (field.mfcc.hop_length, field.mfcc.n_fft):
        starts = centres - size // 2
        energies.append(total.take(starts + size, mode="clip") - total.take(starts, mode="clip"))
    return Reading(frames, energies=energies)
