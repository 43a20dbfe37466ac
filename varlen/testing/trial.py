"""Collating for a check: with chosen draws, raising nothing, and keeping what was read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from varlen._util.arrays import as_array
from varlen.batch import Batch, contents_of, layout_of
from varlen.collate.groups import FieldGroup
from varlen.collate.pipeline import Pipeline
from varlen.collate.work import GroupRows
from varlen.errors import SampleError
from varlen.io.source import Source
from varlen.layout.truncation import Pieces


class Trial:
    """One call of the collator. `ids` stand for the samples in every draw, as their indices do under a loader.

    Attributes:
        batch: what it gave, and `faults` what was wrong with the samples that it left out.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        samples: Sequence[object],
        ids: Sequence[int] | None = None,
        epoch: int = 0,
        pieces: Pieces | None = None,
    ) -> None:
        ids = ids or range(len(samples))
        self.pipeline, self.samples, self.ids, self.epoch, self.pieces = pipeline, samples, ids, epoch, pieces
        self.faults: list[SampleError] = []
        self.work = pipeline.read(samples, ids, epoch)
        self.batch: Batch = pipeline.finish(self.work, pieces, report=self.faults)
        self.contents = contents_of(self.batch, "check_batch")

    def again(self) -> Trial:
        return Trial(self.pipeline, self.samples, self.ids, self.epoch, self.pieces)

    def alone(self, position: int) -> Trial:
        """The same call with only one of its samples."""
        pieces = self.pieces and Pieces([0], [self.pieces.numbers[position]])
        return Trial(self.pipeline, [self.samples[position]], [self.ids[position]], self.epoch, pieces)

    def rows(self, group: FieldGroup) -> GroupRows:
        """What was read for a field group, in the order in which its values lie in the batch."""
        rows = self.work.groups[group.name]
        return rows.key_by_key() if group.rows_by_key else rows

    def positions(self, group: FieldGroup) -> list[int]:
        """The sample that each of a group's values belongs to."""
        kept, owners = self.batch.kept, self.rows(group).owners
        return kept if owners is None else [kept[owner] for owner in owners]

    def keys_with_steps(self, group: FieldGroup) -> list[str]:
        names = [member.name for member in group.members]
        return [key for key, axis in self.contents.axes.items() if axis.field in names and key in self.batch]


def with_steps(batch: Batch, key: str) -> list[Tensor]:
    """`batch.unpad(key)`, in which a picture is a stack of one slice, as it is in a column."""
    return [value[None] for value in batch.unpad(key)] if layout_of(batch, key).one_step else batch.unpad(key)


class Input(NamedTuple):
    """One value as it was read, before any cut.

    Attributes:
        values: its array, with the varying axis first.
        at_step: for each of the leader's steps, the place of its value in `values`; -1 where it has none.
    """

    values: np.ndarray
    at_step: np.ndarray


def read_input(group: FieldGroup, rows: GroupRows, member: int, at: int) -> Input | None:
    """Value `at` of the group's field number `member`, or None if a step that was cut away cannot be read."""
    value, leader = rows.columns[member].values[at], rows.columns[0]
    steps = np.arange(leader.lengths[at])
    at_step = leader.marks_at(at).first_of_unit(steps, len(steps)) if member else steps
    if group.members[member].field.follow_only:
        learned = leader.text_marks_at(at).predicted(len(steps))
        at_step = np.where(learned & (np.cumsum(learned) <= len(value)), np.cumsum(learned) - 1, -1)
    try:
        return Input(value.read() if isinstance(value, Source) else as_array(value), at_step)
    except SampleError:
        return None
