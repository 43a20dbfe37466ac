"""Gathering the kept steps of each value, as views where they can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from varlen._util.arrays import as_array, cast_exactly
from varlen.io.ragged import Ragged
from varlen.io.source import Source, Steps, is_in_memory
from varlen.layout.columns import CONTAINERS, Column, Faults, try_each
from varlen.layout.marks import count_steps

_Given = TypeVar("_Given")
_Result = TypeVar("_Result")


class BadSamples(Exception):
    """Some values of a column cannot be written."""

    def __init__(self, faults: Faults) -> None:
        self.faults = faults


def map_or_raise(function: Callable[[_Given], _Result], values: Iterable[_Given]) -> list[_Result]:
    """`function` of each value. Raises `BadSamples` for all those on which it raises a `SampleError`."""
    faults: Faults = {}
    results = try_each(function, values, faults, None)
    if faults:
        raise BadSamples(faults)
    return results


class Gathered(Source):
    """Some steps of a source, an array or a tensor, which are read only when they are written.

    With a `pad`, it may also have steps that the value lacks, which are -1 or past its end.
    """

    def __init__(self, value: Any, steps: Steps, pad: np.generic | None = None) -> None:
        self.value, self.steps, self.pad = value, steps, pad
        self.shape, self.in_memory = (count_steps(steps), *value.shape[1:]), is_in_memory(value)

    def real(self) -> tuple[Steps, Steps]:
        """Which of its steps the value has, and which steps of the value those are."""
        steps, size = self.steps, len(self.value)
        if isinstance(steps, slice):
            own = slice(min(steps.start, size), min(steps.stop, size))
            return slice(count_steps(own)), own
        places = np.flatnonzero((steps >= 0) & (steps < size))
        return places, steps[places]

    def take(self, steps: Steps) -> np.ndarray:
        return take(self, steps).read()

    def read(self) -> np.ndarray:
        places, own = (None, self.steps) if self.pad is None else self.real()
        found = self.value.take(own) if isinstance(self.value, Source) else as_array(self.value)[own]
        if self.pad is None:
            return found
        padded = np.full(self.shape, self.pad)
        padded[places] = cast_exactly(found, padded.dtype)
        return padded


def source_or_array(value: object) -> Source | np.ndarray:
    return value if isinstance(value, Source) else as_array(value)


def read(value: object) -> np.ndarray:
    return value.read() if isinstance(value, Source) else as_array(value)


def within(outer: Steps | None, steps: Steps) -> Steps:
    """`steps` among the `outer` steps of a value, as steps of the whole value."""
    if not isinstance(outer, slice):
        return steps if outer is None else outer[steps]
    if isinstance(steps, slice):
        return slice(outer.start + steps.start, outer.start + steps.stop)
    return outer.start + steps


def take(value: Any, steps: Steps) -> Any:
    if isinstance(value, list):
        return value[steps] if isinstance(steps, slice) else list(map(value.__getitem__, steps.tolist()))
    if isinstance(value, Gathered):
        return Gathered(value.value, within(value.steps, steps), value.pad)
    if isinstance(value, Source) or (not isinstance(steps, slice) and (value.ndim > 1 or isinstance(value, Tensor))):
        return Gathered(value, steps)  # which NumPy gathers: older torch cannot, from unsigned tensors
    return value[steps]


def kept_values(column: Column, cuts: Mapping[int, Steps]) -> Sequence[Any]:
    if not cuts:
        return column.values
    values = list(column.values)
    for at, steps in cuts.items():
        if column.lengths[at]:
            value = values[at]
            values[at] = value[steps] if type(steps) is slice and type(value) in CONTAINERS else take(value, steps)
    return values


def shifted(values: Sequence[Any], by: int) -> Sequence[Any]:
    """Each value without its last step, or `by` one step, without its first."""
    if type(values) is Ragged:
        return values.shifted(by)
    return [take(value, slice(by, len(value) - 1 + by)) if len(value) else value for value in values]
