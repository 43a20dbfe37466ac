"""What the stages hand to one another: a field's column as it was read, and the plan for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from varlen.errors import SampleError
from varlen.io.source import Steps

Faults = dict[int, SampleError]
"""What is wrong with a sample, by its place in the column."""

_T = TypeVar("_T")


@dataclass(slots=True)
class Marks:
    """What a policy or a target must know about one sample's steps. Spans count from its first step."""

    head: int = 0  # special tokens at the start
    tail: int = 0  # and at the end
    seam: range | None = None  # the special tokens between the texts of a pair
    word: np.ndarray | None = None  # for a list of words: each step's word, -1 on special tokens
    words: int = 0
    learned: np.ndarray | None = None  # the steps that may be targets; all, if None
    answer: range | None = None  # the tail is learned only while one of these steps is kept
    spare: range | None = None  # the steps that are cut first
    protected: np.ndarray | None = None
    energy: Callable[[], np.ndarray] | None = None  # each step's loudness, read only for a crop
    repeats: int = 0  # labels that equal the one before, each of which costs CTC a frame

    def content(self, length: int) -> int:
        """How many of `length` steps are not special tokens."""
        return length - self.head - self.tail - len(self.seam or ())

    def units(self, length: int) -> int:
        """How many values a follower must have."""
        return self.content(length) if self.word is None else self.words

    def unit_of_step(self, length: int) -> np.ndarray:
        """For each step the word, or the step of the content, that it belongs to; -1 on special tokens."""
        if self.word is not None:
            return self.word
        unit = np.arange(-self.head, length - self.head)
        if self.seam:
            unit[self.seam.stop :] -= len(self.seam)
            unit[self.seam.start : self.seam.stop] = -1
        unit[: self.head] = unit[length - self.tail :] = -1
        return unit


UNMARKED = Marks()


class Column:
    """One field of a list of samples. A value is a list, an array, a tensor or a `Source`, varying axis first.

    A sample that is absent or at fault has an empty value, so that places agree across fields.
    """

    __slots__ = ("absent", "faults", "lengths", "marks", "values")

    def __init__(
        self,
        values: list[Any],
        lengths: list[int],
        marks: list[Marks] | None = None,
        faults: Faults | None = None,
    ) -> None:
        self.values = values
        self.lengths = lengths
        self.marks = marks
        self.faults = faults or {}
        self.absent: frozenset[int] = frozenset()

    def spread(self, places: list[int], size: int) -> Column:
        """This column's samples at `places` of a longer one, and empty values in between."""

        def spread(items: list[Any], empty: Any) -> list[Any]:
            longer = [empty] * size
            for place, item in zip(places, items):
                longer[place] = item
            return longer

        faults = {places[at]: fault for at, fault in self.faults.items()}
        marks = spread(self.marks, UNMARKED) if self.marks else None
        return Column(spread(self.values, []), spread(self.lengths, 0), marks, faults)

    def select(self, places: list[int]) -> Column:
        marks = [self.marks[at] for at in places] if self.marks else None
        column = Column([self.values[at] for at in places], [self.lengths[at] for at in places], marks)
        column.absent = frozenset(new for new, at in enumerate(places) if at in self.absent)
        return column


class Plan:
    """What becomes of a column: the lengths that come out, and the kept steps of each sample that is cut."""

    __slots__ = ("cuts", "faults", "learned", "lengths")

    def __init__(
        self,
        lengths: list[int],
        cuts: dict[int, Steps],
        faults: Faults,
        learned: list[np.ndarray] | None = None,
    ) -> None:
        self.lengths = lengths
        self.cuts = cuts
        self.faults = faults
        self.learned = learned  # for each kept step, whether it may be a target; all may, if None

    def select(self, places: list[int]) -> Plan:
        cuts = {new: self.cuts[at] for new, at in enumerate(places) if at in self.cuts}
        learned = [self.learned[at] for at in places] if self.learned else None
        return Plan([self.lengths[at] for at in places], cuts, {}, learned)


def each(read: Callable[[Any], _T], values: Sequence[Any], faults: Faults, empty: Any) -> list[_T]:
    """Apply `read` to every value. One that fails, or has failed before, is in `faults` and gives `empty`."""
    results = []
    for at, value in enumerate(values):
        try:
            results.append(empty if at in faults else read(value))
        except SampleError as fault:
            faults[at] = fault
            results.append(empty)
    return results
