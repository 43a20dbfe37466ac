"""Finds a field's values in the samples, and has its kind read them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Number
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor

from varlen._util.arrays import as_array
from varlen.errors import SampleError, brief, nearest
from varlen.io.tables.rows import Row
from varlen.kinds.base import Kind
from varlen.layout.columns import UNMARKED, Column, Faults, Marks, each
from varlen.recipe.schema import Key

_ALWAYS_BARE = (str, bytes, list, np.ndarray, Tensor, Number, os.PathLike)


class _Missing:
    """Stands for a key that a sample lacks, or with a `fault`, that it could not give."""

    def __init__(self, fault: SampleError | None = None) -> None:
        self.fault = fault


_MISSING = _Missing()
_NOTHING = frozenset({type(None), _Missing})


def _find(sample: Any, key: Key, slot: int, bare: bool) -> Any:
    if isinstance(sample, Mapping):
        try:  # asked first, since a defaultdict would grow
            return sample[key] if key in sample else _MISSING  # noqa: SIM401
        except SampleError as fault:
            return _Missing(fault)
    if isinstance(sample, tuple) or (isinstance(sample, list) and not bare):
        if key in getattr(sample, "_fields", ()):
            return getattr(sample, str(key))
        at = key if isinstance(key, int) else slot
        return sample[at] if at < len(sample) else _MISSING
    if isinstance(sample, _ALWAYS_BARE):
        return sample if bare else _MISSING
    return getattr(sample, str(key), sample if bare else _MISSING)


def common_type(samples: Sequence[Any]) -> type | None:
    types = set(map(type, samples))
    return types.pop() if len(types) == 1 else None


class Reader:
    """Reads one field. In a tuple its keys are the items from `slot` on. With `bare`, a sample may be the value."""

    def __init__(self, kind: Kind, slot: int, bare: bool) -> None:
        self.kind = kind
        self._slot = slot
        self._bare = bare
        self._field = kind.field
        # None is a value like any other where values are not made into arrays.
        self._gaps = _NOTHING if kind.field.dtype or kind.field.optional else {_Missing}

    def read(self, samples: Sequence[Any], form: type | None, excused: frozenset[int] = frozenset()) -> Column:
        """`form` is the samples' type, if they all have one. The samples `excused` may lack the field."""
        keys = self.kind.keys
        if len(keys) == 1:
            values = self._pick(samples, form, keys[0], self._slot)
            types = found = set(map(type, values))
        else:
            picked = [self.given(samples, form, part) for part in range(len(keys))]
            values, types = list(zip(*picked)), {tuple}
            found = {type(value) for part in picked for value in part}
        if found.isdisjoint(self._gaps):
            column = self.kind.read_column(values, types)
        else:
            column = self._read_with_gaps(samples, values, excused)
        if self._field.length.protect is not None:
            self._protect(column, samples, form, self._field.length.protect)
        return column

    def given(self, samples: Sequence[Any], form: type | None, part: int = 0) -> list[Any]:
        """Each sample's value for one of the field's keys, as it is."""
        return self._pick(samples, form, self.kind.keys[part], self._slot + part)

    def _pick(self, samples: Sequence[Any], form: type | None, key: Key, slot: int) -> list[Any]:
        """`_find` for each sample, in one go where all are plain dicts, tuples or bare values."""
        try:
            if form is dict or form is Row:
                return list(map(itemgetter(key), samples))
            if form is tuple:
                return list(map(itemgetter(key if isinstance(key, int) else slot), samples))
        except LookupError:
            pass
        if self._bare and form in _ALWAYS_BARE:
            return list(samples)
        return [_find(sample, key, slot, self._bare) for sample in samples]

    def _read_with_gaps(self, samples: Sequence[Any], values: list[Any], excused: frozenset[int]) -> Column:
        keys = self.kind.keys
        present, absent = [], []
        faults: Faults = {}
        for at, value in enumerate(values):
            parts = value if len(keys) > 1 else (value,)
            gaps = [(key, part) for key, part in zip(keys, parts) if type(part) in self._gaps]
            if not gaps:
                present.append(at)
            elif fault := getattr(gaps[0][1], "fault", None):
                faults[at] = fault
            elif len(gaps) == len(keys) and (self._field.optional or at in excused):
                absent.append(at)
            else:
                faults[at] = _lacks(samples[at], *gaps[0], "or say optional: true")
        values = [values[at] for at in present]
        column = self.kind.read_column(values, set(map(type, values))).spread(present, len(samples))
        column.faults.update(faults)
        column.absent = frozenset(absent)
        return column

    def _protect(self, column: Column, samples: Sequence[Any], form: type | None, key: Key) -> None:
        picked = self._pick(samples, form, key, self._slot + len(self.kind.keys))

        def protect(at: int) -> Marks:
            marks, length = column.marks[at] if column.marks else UNMARKED, column.lengths[at]
            if at in column.absent:
                return marks
            if type(picked[at]) in _NOTHING:
                raise _lacks(samples[at], key, picked[at], "since length.protect names it")
            flags, units = as_array(picked[at]), marks.units(length)
            if flags.shape != (units,) or (flags.dtype != bool and not np.isin(flags, (0, 1)).all()):
                raise SampleError(
                    f"{key!r} is {brief(flags.tolist())}, of the shape {flags.shape}; length.protect expects "
                    f"one boolean for each of the {units} ids, words or steps",
                    "wrong_shape",
                )
            return replace(marks, protected=np.append(flags != 0, False)[marks.unit_of_step(length)])

        column.marks = each(protect, range(len(samples)), column.faults, UNMARKED)


def _lacks(sample: Any, key: Key, value: Any, otherwise: str) -> SampleError:
    if value is None:
        return SampleError(f"the value of {key!r} is None. Give it one, {otherwise}", "missing_key")
    if isinstance(sample, Mapping):
        has = f"it has {brief(list(sample), 200)}.{nearest(key, sample)}"
    elif isinstance(sample, tuple | list):
        has = f"it is a {type(sample).__name__} of {len(sample)}."
    else:
        has = f"it is of the type {type(sample).__name__}."
    return SampleError(f"the key {key!r} is missing: {has} Name the right key, {otherwise}", "missing_key")
