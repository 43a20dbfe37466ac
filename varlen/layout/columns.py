"""A column: one field's values for a list of samples, as its kind has read them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from varlen._util.internals import tensor_length
from varlen.errors import SampleError
from varlen.io.ragged import Ragged, picked
from varlen.layout.marks import UNMARKED, Marks, TextMarks, of_text

CONTAINERS = frozenset({np.ndarray, Tensor, list})

Faults = dict[int, SampleError]
"""What is wrong with a value, by its place in the column."""

_Given = TypeVar("_Given")
_Result = TypeVar("_Result")


@dataclass(slots=True, eq=False)
class Column:
    """One field's values. Each is a list, an array, a tensor or a `Source`, with the varying axis first.

    A value that is absent or at fault is empty, so that places agree across fields.

    Attributes:
        absent: the places of the values that an optional field lacks.
        counts: with `each`, how many values each sample has, one after another; None where each has one.
        form: the type of every value, where the kind took them as they were given.
    """

    values: Sequence[Any]
    lengths: list[int]
    marks: Sequence[Marks] | None = None
    faults: Faults = field(default_factory=dict)
    absent: frozenset[int] = frozenset()
    counts: list[int] | None = None
    form: type | None = None

    @classmethod
    def concatenate(cls, columns: Sequence[Column]) -> Column:
        """One or more columns of a field, end to end. Flat values stay flat, which spares fill an array for each."""
        starts = list(accumulate((len(column.lengths) for column in columns), initial=0))
        flat = [column.values for column in columns if type(column.values) is Ragged]
        marks = None
        if any(column.marks for column in columns):
            marks = [each for column in columns for each in column.marks or [UNMARKED] * len(column.lengths)]
        return cls(
            (len(flat) == len(columns) and Ragged.join(flat)) or [each for column in columns for each in column.values],
            [length for column in columns for length in column.lengths],
            marks,
            {start + at: fault for start, column in zip(starts, columns) for at, fault in column.faults.items()},
            frozenset(start + at for start, column in zip(starts, columns) for at in column.absent),
            None if columns[0].counts is None else [count for column in columns for count in column.counts or ()],
        )

    def marks_at(self, place: int) -> Marks:
        return self.marks[place] if self.marks else UNMARKED

    def text_marks_at(self, place: int) -> TextMarks:
        return of_text(self.marks_at(place))

    def scatter(self, places: list[int], size: int, faults: Faults, absent: Iterable[int] = ()) -> Column:
        """This column's values at `places` of a longer one. The other places have `faults`, or are `absent`."""

        def scatter(items: Iterable[_Given], empty: _Given) -> list[_Given]:
            longer = [empty] * size
            for place, item in zip(places, items):
                longer[place] = item
            return longer

        faults = {places[at]: fault for at, fault in self.faults.items()} | faults
        marks = scatter(self.marks, UNMARKED) if self.marks else None
        return Column(scatter(self.values, []), scatter(self.lengths, 0), marks, faults, frozenset(absent))

    def select(self, places: Sequence[int], counts: list[int] | None = None) -> Column:
        """The values at `places`, which may repeat."""
        values, lengths = self.values, picked(self.lengths, places)
        return Column(
            values.take(places, lengths) if type(values) is Ragged else picked(values, places),
            lengths,
            self.marks and picked(self.marks, places),
            selected(self.faults, places),
            self.absent and frozenset(new for new, at in enumerate(places) if at in self.absent),
            counts,
        )


def selected(by_place: dict[int, _Given] | None, places: Sequence[int]) -> dict[int, _Given]:
    """What is known of some values, by their new places after `select`."""
    return {new: by_place[at] for new, at in enumerate(places) if at in by_place} if by_place else {}


def plain_column(values: Sequence[Any], types: set[type]) -> Column | None:
    """A column of containers of one type, as they are; None if they are not, or if one has no axis."""
    if type(values) is Ragged:
        return Column(values, values.lengths)
    if len(types) != 1 or not types <= CONTAINERS:
        return None
    [form] = types
    try:
        lengths = list(map(tensor_length if form is Tensor else len, values))
    except (TypeError, RuntimeError):
        return None
    if form is Tensor and not all(lengths) and not all(value.ndim for value in values):
        return None
    return Column(values, lengths, form=form)


def try_each(read: Callable[[_Given], _Result], values: Iterable[_Given], faults: Faults, empty: Any) -> list[_Result]:
    """Apply `read` to every value. One that fails, or has failed before, is in `faults` and gives `empty`."""
    results = []
    for at, value in enumerate(values):
        try:
            results.append(empty if at in faults else read(value))
        except SampleError as fault:
            faults[at] = fault
            results.append(empty)
    return results
