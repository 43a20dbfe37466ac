"""`batching.packing: concat` in the collator: documents are cut into the parts that fill a batch's rows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, compress, count, pairwise
from operator import ne, sub
from typing import Any

import numpy as np

from varlen.collate.fill import ArrayWriter
from varlen.collate.gather import BadSamples, kept_values, within
from varlen.collate.groups import FieldGroup
from varlen.collate.targets import CausalTargets, given_labels
from varlen.collate.work import GroupRows, Work
from varlen.io.ragged import Ragged
from varlen.layout.columns import Column
from varlen.layout.marks import TextMarks
from varlen.layout.place import Placement
from varlen.layout.tape import Cutter
from varlen.layout.truncation import Pieces, Truncation
from varlen.recipe.batching import Batching


class Concatenator:
    """Turns the entries of a `Work` from samples into parts, and without `isolate` from parts into whole rows."""

    def __init__(self, group: FieldGroup, batching: Batching) -> None:
        assert isinstance(batching.pack, int)
        shift = bool(group.leader.targets and group.leader.targets.shift)
        self.group, self.cutter = group, Cutter(batching.pack, batching.isolate, int(shift))

    def cut(self, work: Work, parts: Pieces | None) -> None:
        """By default the samples are laid end to end in their order."""
        are_whole = work.parts is None  # or else only the parts were read
        work.parts = parts = parts or self._all_parts(work)
        if are_whole or work.faults:
            parts = work.select_pieces(parts)
        work.pieces, work.rows = parts.numbers, parts.rows
        truncation, shift = work.groups[self.group.name].truncation, self.cutter.shift
        assert truncation
        if truncation.cuts:
            work.cropped = sum(not parts.numbers[at] for at in truncation.cuts)
        if are_whole:
            slices = list(map(slice, parts.starts or (), parts.stops or ()))
            truncation.lengths = [steps.stop - steps.start for steps in slices]
            truncation.cuts = {at: within(truncation.cuts.get(at), steps) for at, steps in enumerate(slices)}
            truncation.learned = truncation.learned and [own[at] for own, at in zip(truncation.learned, slices)]
        if shift and self.cutter.isolate:
            truncation.lengths = [length - 1 for length in truncation.lengths]

    def _all_parts(self, work: Work) -> Pieces:
        truncation, cutter = work.groups[self.group.name].truncation, self.cutter
        bounds = np.cumsum([0, *cutter.places(np.array(truncation.lengths if truncation else (), np.int64))])
        spans = cutter.spans(bounds, np.arange(cutter.count_rows(int(bounds[-1]))) * cutter.width)
        where = (each.tolist() for each in (spans.numbers, spans.rows, spans.starts, spans.stops))
        return Pieces([work.kept[at] for at in spans.documents], *where)

    def joined(self, work: Work) -> Work | None:
        """The work with an entry for each row, under the sample that it begins with. None if a part is at fault."""
        parts, numbers = work.groups[self.group.name], work.rows
        truncation, leader = parts.truncation, parts.columns[0]
        assert truncation and numbers is not None and work.pieces is not None
        firsts = list(compress(count(), map(ne, numbers, [None, *numbers])))  # the first part of each row
        ends = list(accumulate(truncation.lengths, initial=0))
        bounds = [*map(ends.__getitem__, firsts), ends[-1]]
        lengths = list(map(sub, bounds[1:], bounds))

        def in_rows(values: Sequence[Any], writer: ArrayWriter) -> Sequence[Any]:
            """The parts are written end to end, which finds the document that is at fault, if one can be."""
            if type(values) is Ragged and writer.takes_all(values.dtype):
                return values.regrouped(bounds, lengths)
            flat = writer.as_grid(writer.write(values, Placement.flat(truncation.lengths), all(map(len, values))))[0]
            return [flat[start:stop] for start, stop in pairwise(bounds)]

        columns, member = [], self.group.leader
        try:
            marks = None
            if isinstance(targets := member.target_maker, CausalTargets) and (given := given_labels(leader)):
                marks = [TextMarks(labels=own) for own in in_rows(kept_values(given, truncation.cuts), targets.writer)]
            for member, column in zip(self.group.members, parts.columns):
                values = member.kept(column, leader, truncation)
                columns.append(Column(in_rows(values, member.writer), lengths))
        except BadSamples as bad:
            work.add_faults(member.name, bad.faults)
            return None
        columns[0].marks = marks
        learned = truncation.learned and np.split(np.concatenate(truncation.learned), bounds[1:-1])
        inputs = [length - 1 for length in lengths] if self.cutter.shift else lengths
        whole = Work(work.given, work.indices, work.draws)
        whole.kept, whole.pieces = list(map(work.kept.__getitem__, firsts)), list(map(work.pieces.__getitem__, firsts))
        whole.faults = work.faults
        whole.groups = {self.group.name: GroupRows(columns, Truncation(inputs, {}, {}, learned))}
        return whole
