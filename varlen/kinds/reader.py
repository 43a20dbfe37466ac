"""The read stage for one field: find its values in the samples, and have its kind read them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, repeat
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from varlen._util.arrays import as_array
from varlen.errors import SampleError, brief
from varlen.io.arrow import Numbers, RowBatch
from varlen.io.ragged import Ragged
from varlen.kinds.base import Kind
from varlen.kinds.lookup import MISSING, Missing, lacks, pick
from varlen.layout.columns import Column, Faults, try_each
from varlen.layout.marks import UNMARKED, Marks
from varlen.recipe.keys import Each, Input, Key
from varlen.recipe.schema import Field

_Read = Callable[[Sequence[Any], set[type]], Column]  # a kind's `read_column`, or a memo's
_NOTHING = frozenset({type(None), Missing})
_USUAL = frozenset({list, np.ndarray, Tensor, str, int})  # no value of these types can be a gap


def slots_of(field: Field) -> int:
    """How many items of a tuple the field takes."""
    return sum(len(each.keys) for each in field.inputs if each.positional) + (field.length.protect is not None)


class ColumnMemo(Protocol):
    """Stands between some fields and their kinds, to keep what they read or to serve what was kept."""

    fields: frozenset[str]

    def read_column(self, kind: Kind, values: Sequence[object], types: set[type]) -> Column:
        """What `kind.read_column(values, types)` gives."""

    def read_rows(self, field: str, rows: RowBatch, read: Callable[[], Column]) -> Column:
        """What `read()` gives for these rows. A table never changes, so what was served for a row still holds."""


class FieldReader:
    """Reads one field. In a tuple its keys are the items from `slot` on. With `bare`, a sample may be the value."""

    def __init__(self, kind: Kind, slot: int, bare: bool) -> None:
        self.kind, self._field, self.inputs = kind, kind.field, kind.field.inputs
        field, slots = kind.field, count(slot)
        self._has_read = type(kind).read is not Kind.read
        numbers = Numbers.WIDE_INTEGERS if kind.audible else Numbers.STORED  # narrow integers would be PCM
        if self._has_read or not field.dtype:
            numbers = Numbers.PYTHON
        elif kind._transform:
            numbers = Numbers.WIDENED
        self._lookups = []  # for each key of each input, the last arguments of `pick`
        for each in self.inputs:
            form = Numbers.PICTURES if each.paths and not self._has_read else numbers
            places = zip(each.keys, slots if each.positional else repeat(None))
            self._lookups.append([(key, place, bare and each.positional, form) for key, place in places])
        self._protect_slot, self._bare = next(slots), bare
        self._has_alternatives = field.alternatives is not None
        self._is_plain = len(self.inputs) == 1 and not (self._has_alternatives or self._has_read or field.follow_only)
        # None is a value like any other where values are not made into arrays.
        self._gaps = _NOTHING if field.dtype or field.optional else {Missing}
        # pandas writes NaN for a missing cell of any type. Only a label of floats can mean it.
        self._nan_is_gap = bool(field.dtype) and (kind.sequence or "float" not in str(field.dtype))

    def read(
        self, samples: Sequence[Any], form: type | None, leader: Column | None = None, memo: ColumnMemo | None = None
    ) -> Column:
        """`form` is the samples' type, if they all have one. A follower may be absent wherever its `leader` is."""
        field, read = self._field, self._read_alternatives if self._has_alternatives else self._read_inputs
        if memo is None or field.name not in memo.fields:
            column = read(samples, form, leader, self.kind.read_column)
        elif type(samples) is RowBatch and not (self._has_read or self._has_alternatives):
            afresh = partial(read, samples, form, leader, partial(memo.read_column, self.kind))
            column = memo.read_rows(field.name, samples, afresh)
        else:
            column = read(samples, form, leader, partial(memo.read_column, self.kind))
        if field.length.protect is not None:
            self._protect(column, samples, form, field.length.protect)
        return self.kind.follow(column, leader) if leader else column

    def given(self, samples: Sequence[Any], form: type | None, which: int = 0, key: int = 0) -> Sequence[Any]:
        """Each sample's value for one of the field's inputs, as it is; of an `each` with keys, for one of those."""
        return pick(samples, form, *self._lookups[which][key])

    def _read_inputs(self, samples: Sequence[Any], form: type | None, leader: Column | None, read: _Read) -> Column:
        values = pick(samples, form, *self._lookups[0][0])
        if self._is_plain:
            # The arrays of a flat column need not be built to tell their type.
            types: set[type] = {np.ndarray} if type(values) is Ragged else set(map(type, values))
            if types <= _USUAL:
                return read(values, types)
        others = [self.given(samples, form, at) for at in range(1, len(self.inputs))]
        return self._read_picked(samples, [values, *others], leader, read)

    def _read_picked(
        self, samples: Sequence[Any], picked: list[Sequence[Any]], leader: Column | None, read: _Read
    ) -> Column:
        """The column of `picked`, which has a list of values for each input. With several, the kind gets tuples."""
        if self._field.follow_only and leader:
            picked[0] = [_for_each_learned(value, leader, at) for at, value in enumerate(picked[0])]
        types = set(map(type, chain(*picked)))
        if self._nan_is_gap and not types <= _USUAL and any(map(_may_be_nan, types)):
            picked = [[None if _is_nan(value) else value for value in values] for values in picked]
            types = set(map(type, chain(*picked)))
        has_gaps = not types.isdisjoint(self._gaps)
        if not (has_gaps or self._has_read):
            return read(picked[0], types) if len(picked) == 1 else read(list(zip(*picked)), {tuple})
        present, absent, values = [], [], []
        faults: Faults = {}
        for at, parts in enumerate(zip(*picked)):
            try:
                if has_gaps:
                    if self._is_absent(parts, samples, at, leader):
                        absent.append(at)
                        continue
                    parts = tuple(None if type(part) is Missing else part for part in parts)
                values.append(self.kind.read(parts if len(parts) > 1 else parts[0]))
                present.append(at)
            except SampleError as fault:
                faults[at] = fault
        column = read(values, set(map(type, values)))
        return column if len(present) == len(samples) else column.scatter(present, len(samples), faults, absent)

    def _is_absent(self, parts: tuple[Any, ...], samples: Sequence[Any], at: int, leader: Column | None) -> bool:
        """Whether sample `at` lacks the field as a whole, where it may. Lacking more than it may is an error."""
        gaps = [(each, part) for each, part in zip(self.inputs, parts) if type(part) in self._gaps]
        for _, part in gaps:
            if part is not None and part.fault:
                raise part.fault
        if not (required := [(each, part) for each, part in gaps if not each.optional]):
            return self._field.optional and len(gaps) == len(parts)
        may_be_absent = self._field.optional or (leader is not None and at in leader.absent)
        if may_be_absent and len(required) == sum(not each.optional for each in self.inputs):
            return True
        wanted, part = required[0]
        raise lacks(samples[at], wanted.keys[0], part, f"or {wanted.remedy}")

    def _read_alternatives(
        self, samples: Sequence[Any], form: type | None, leader: Column | None, read: _Read
    ) -> Column:
        """A value for each alternative, sample after sample. The field's other inputs are repeated for each."""
        lists = {}
        for which, wanted in enumerate(self.inputs):
            if isinstance(each := wanted.key, Each):
                by_sample = enumerate(zip(*(self.given(samples, form, which, key) for key in range(len(wanted.keys)))))
                if each.counted:
                    lists[which] = [self._listed(_joined(own) if each.also else own[0], wanted) for _, own in by_sample]
                else:
                    lists[which] = [self._all_or_none(samples, at, wanted, own) for at, own in by_sample]
        if leader and leader.counts is not None:
            counts, source = leader.counts, f"{self._field.follows!r}, which it follows,"
        else:
            counts, source = [max(map(len, own)) for own in zip(*lists.values())], "another key of the field"
        rows = np.repeat(np.arange(len(samples)), counts).tolist()
        picked: list[Sequence[Any]] = [
            list(chain.from_iterable(map(_matched, lists[at], counts, repeat(source))))
            if at in lists
            else list(map(self.given(samples, form, at).__getitem__, rows))
            for at in range(len(self.inputs))
        ]
        owners = samples.select(rows) if type(samples) is RowBatch else [samples[row] for row in rows]
        column = self._read_picked(owners, picked, leader, read)
        return Column(column.values, column.lengths, column.marks, column.faults, column.absent, counts)

    def _listed(self, value: Any, wanted: Input) -> Sequence[object]:
        """The alternatives that a sample holds in a list. A sample at fault gets one, which carries the fault."""
        field, key = self._field, wanted.keys[0]
        if _is_gap(value):
            return [] if field.optional and not getattr(value, "fault", None) else [value]
        is_list = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
        if isinstance(value, str | bytes | Mapping) or not is_list:
            cause = f"{key!r} is {brief(value)}; each expects a list of alternatives. Put it in a list"
            return [Missing(SampleError(cause, "wrong_type"))]
        if not len(value) and not (field.optional or field.follows):
            cause = f"{key!r} is an empty list, and each needs an alternative. Give it one"
            return [Missing(SampleError(f"{cause}, or set optional: true for a count of 0", "wrong_shape"))]
        gap = next((at for at, each in enumerate(value) if each is None), None)
        if gap is not None and not (field.optional or wanted.optional):
            cause = f"alternative {gap} of {key!r} is None. Give it a value, or take it out of the list"
            return [Missing(SampleError(cause, "missing_key"))]
        return list(value)

    def _all_or_none(self, samples: Sequence[Any], at: int, wanted: Input, values: Sequence[Any]) -> Sequence[object]:
        """The values of a list of keys. A sample that has only some of them is at fault."""
        gaps = list(map(_is_gap, values))
        if not any(gaps) or (all(gaps) and (self._field.optional or wanted.optional or self._field.follows)):
            return values
        first = gaps.index(True)
        value = values[first] if isinstance(values[first], Missing) else None
        return [Missing(lacks(samples[at], wanted.keys[first], value, "since each names it"))] * len(values)

    def _protect(self, column: Column, samples: Sequence[Any], form: type | None, key: Key) -> None:
        picked = pick(samples, form, key, self._protect_slot, self._bare)
        if self._bare and type(samples) is not RowBatch:  # a sample that is the value is not also its own flags
            picked = [MISSING if flags is sample else flags for flags, sample in zip(picked, samples)]

        def protect(at: int) -> Marks:
            marks, length = column.marks_at(at), column.lengths[at]
            if at in column.absent:
                return marks
            if type(picked[at]) in _NOTHING:
                raise lacks(samples[at], key, picked[at], "since length.protect names it")
            flags, units = as_array(picked[at]), marks.units(length)
            if flags.shape != (units,) or (flags.dtype != bool and not np.isin(flags, (0, 1)).all()):
                raise SampleError(
                    f"{key!r} is {brief(flags.tolist())}, of the shape {flags.shape}; length.protect expects "
                    f"one boolean for each of the {units} ids, words or steps",
                    "wrong_shape",
                )
            return replace(marks, protected=np.append(flags != 0, False)[marks.unit_of(np.arange(length), length)])

        column.marks = try_each(protect, range(len(samples)), column.faults, UNMARKED)


def _matched(values: Sequence[object], number: int, source: str) -> Sequence[object]:
    """Exactly `number` alternatives, as many as `source` has. If there are not, each carries the fault."""
    if len(values) == number:
        return values
    if not values or (len(values) == 1 and type(values[0]) in _NOTHING):
        return list(values or [None]) * number
    cause = f"has {len(values)} alternatives, and {source} has {number}. Give both equally many"
    return [Missing(SampleError(cause, "follower_length"))] * number


def _for_each_learned(value: Any, leader: Column, at: int) -> object:
    """A single number stands for each of the tokens that the leader's value `at` learns."""
    if not (isinstance(value, int | float) or getattr(value, "ndim", None) == 0) or _is_nan(value):
        return value
    return np.full(np.count_nonzero(leader.text_marks_at(at).predicted(leader.lengths[at])), as_array(value))


def _joined(values: Sequence[Any]) -> object:
    """The alternatives under the key of `each` and those of `also`, where a text is one and an empty text is none."""
    found = [each for each in values if not (each is None or each is MISSING or _is_nan(each))]
    if not found or (len(found) == 1 and found[0] is values[0]):
        return values[0]
    lists = (each if isinstance(each, list | tuple | np.ndarray) else [each] for each in found)
    return [item for items in lists for item in items if not isinstance(item, str) or item]


def _is_gap(value: object) -> bool:
    return type(value) in _NOTHING or _is_nan(value)


def _may_be_nan(form: type) -> bool:
    return issubclass(form, float | np.floating) or form.__name__ in ("NAType", "MaskedConstant")


def _is_nan(value: Any) -> bool:
    """Whether the value is NaN, pandas' NA or NumPy's `masked`."""
    return _may_be_nan(type(value)) and (not isinstance(value, float | np.floating) or math.isnan(value))
