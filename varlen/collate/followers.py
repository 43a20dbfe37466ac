"""Where a follower's values lie under its leader's steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from varlen._util.arrays import storage_dtype
from varlen.collate.gather import Gathered, kept_values, map_or_raise, source_or_array, take
from varlen.errors import SampleError
from varlen.io.source import Steps
from varlen.kinds import Kind
from varlen.layout.columns import Column, try_each
from varlen.layout.marks import count_steps, step_numbers
from varlen.layout.place import Placement
from varlen.layout.truncation import Truncation
from varlen.recipe.schema import Field

DEFAULT_TOLERANCE = 2


class ByStep:
    """A value for each step of the leader but its special tokens, or under the first token of each of its words."""

    def __init__(self, kind: Kind, leader: Field) -> None:
        self._field, self._pad = kind.field, storage_dtype(kind.field.dtype).type(kind.pad)
        self._remedy = _other_timing(kind.field, leader)

    def match(self, column: Column, leader: Column) -> None:
        """Note in `column` each value whose length does not suit its leader's."""

        def check(at: int) -> None:
            if at not in column.absent and at not in leader.faults and (cause := self._fit(column, leader, at)):
                raise SampleError(f"has {column.lengths[at]} values, and {cause}", "follower_length")

        if not self._is_plain(leader) or column.lengths != leader.lengths:
            try_each(check, range(len(column.lengths)), column.faults, None)

    def kept(self, column: Column, leader: Column, truncation: Truncation) -> Sequence[Any]:
        """The value under each kept step of the leader, and the pad value where it has none."""
        if self._is_plain(leader):
            return kept_values(column, truncation.cuts)
        pad = self._pad.item()

        def under(at: int) -> object:
            value = column.values[at]
            if not column.lengths[at]:
                return value
            if (places := self._places(column, leader, truncation, at)) is None:
                return take(value, truncation.cuts[at]) if at in truncation.cuts else value
            # In a list, the check for infinities would take an infinite pad for data.
            if isinstance(value, list) and type(value[0]) in (int, float) and math.isfinite(pad):
                return [pad if place < 0 else value[place] for place in places.tolist()]
            return Gathered(source_or_array(value), places, self._pad)

        return map_or_raise(under, range(len(column.lengths)))

    def _is_plain(self, leader: Column) -> bool:
        """Whether each step of the leader has the value of the same number."""
        return not leader.marks

    def _fit(self, column: Column, leader: Column, at: int) -> str | None:
        """Why value `at` does not fit under its leader, or None if it does."""
        marks = leader.marks_at(at)
        if column.lengths[at] == (units := marks.units(leader.lengths[at])):
            return None
        found = f"{units} steps" if marks.word is None else f"{units} words or ids"
        return f"{self._field.follows!r}, which it follows, has {found}. {self._remedy or 'Give one value for each'}"

    def _places(self, column: Column, leader: Column, truncation: Truncation, at: int) -> np.ndarray | None:
        """For each kept step, the place of its value, or -1. None if they are the steps themselves."""
        marks, length = leader.marks_at(at), leader.lengths[at]
        if marks.word is None and marks.content(length) == length:
            return None
        return marks.first_of_unit(step_numbers(truncation.cuts.get(at), length), length)


class ByLearnedToken(ByStep):
    """A value for each token that the leader learns. An added EOS may go without."""

    def _is_plain(self, leader: Column) -> bool:
        return False

    def _fit(self, column: Column, leader: Column, at: int) -> str | None:
        marks, length = leader.text_marks_at(at), leader.lengths[at]
        learned = marks.predicted(length)
        if column.lengths[at] in (learned.sum(), learned[: length - marks.tail].sum()):
            return None
        found = f"{self._field.follows!r}, which it follows, has {learned.sum()} learned tokens"
        return f"{found}. Give one value for each, or a single number for all"

    def _places(self, column: Column, leader: Column, truncation: Truncation, at: int) -> np.ndarray:
        learned = leader.text_marks_at(at).predicted(leader.lengths[at])
        steps = step_numbers(truncation.cuts.get(at), len(learned))
        places = np.cumsum(learned)[steps] - 1
        has_value = learned[steps] & (places < column.lengths[at])
        has_value[:1] = False
        return np.where(has_value & truncation.learned[at] if truncation.learned else has_value, places, -1)


class ByRate(ByStep):
    """A whole multiple or fraction of the leader's steps, such as a waveform under its frames.

    leader, kept steps 2 and 3      0       1       2       3
    follower at rate 2              0   1   2   3  [4   5   6   7]
    follower at rate 1/2            0              [1]
    """

    def __init__(self, kind: Kind, leader: Field) -> None:
        super().__init__(kind, leader)
        self._times, self._span = kind.field.ratio.as_integer_ratio()
        written = kind.field.follow_tolerance
        self._tolerance = self._times * (DEFAULT_TOLERANCE if written is None else written)

    def match(self, column: Column, leader: Column) -> None:
        """A value that is only a few steps off is cut or padded to the length that its leader asks for."""
        column.values, column.lengths, column.form = list(column.values), list(column.lengths), None
        super().match(column, leader)

    def kept(self, column: Column, leader: Column, truncation: Truncation) -> Sequence[Any]:
        return kept_values(column, self.truncation(truncation).cuts)

    def truncation(self, leader: Truncation) -> Truncation:
        cuts = {at: self._steps(steps) for at, steps in leader.cuts.items()}
        repeated = {at: self._count(steps) for at, steps in leader.repeated.items()}
        return Truncation(list(map(self._count, leader.lengths)), cuts, {}, repeated=repeated)

    def placement(self, leader: Placement) -> Placement:
        sizes, filled = list(map(self._count, leader.sizes)), list(map(self._count, leader.filled))
        return replace(leader, sizes=sizes, filled=filled, width=self._count(leader.width))

    def _is_plain(self, leader: Column) -> bool:
        return False

    def _fit(self, column: Column, leader: Column, at: int) -> str | None:
        length, wanted = column.lengths[at], self._count(leader.lengths[at])
        if abs(length - wanted) > (self._tolerance if length else 0):
            return (
                f"the {leader.lengths[at]} steps of {self._field.follows!r}, which it follows at the rate "
                f"{self._field.ratio}, ask for {wanted}, give or take {self._tolerance}. "
                + (self._remedy or "Fix the sample or follow_rate, or raise follow_tolerance")
            )
        if length != wanted:
            resized = Gathered(source_or_array(column.values[at]), slice(0, wanted), self._pad)
            column.values[at], column.lengths[at] = resized, wanted  # type: ignore[index]
        return None

    def _count(self, steps: int) -> int:
        """The follower's steps under so many of the leader's."""
        return -(-steps * self._times // self._span)

    def _steps(self, steps: Steps) -> Steps:
        if isinstance(steps, slice):
            start = steps.start * self._times // self._span
            return slice(start, start + self._count(count_steps(steps)))
        return (steps[:: self._span, None] // self._span * self._times + np.arange(self._times)).ravel()


def _other_timing(follower: Field, leader: Field) -> str | None:
    """What to set where a follower reads another stretch of its file than its leader, or reads it at another rate."""
    for key in ("offset", "duration", "sample_rate", "fps"):
        theirs = getattr(leader.options, key, None)
        if theirs is not None and getattr(follower.options, key, theirs) != theirs:
            return f"{leader.name!r} has {key}: {theirs}, and this field does not. Set it here too"
    return None
