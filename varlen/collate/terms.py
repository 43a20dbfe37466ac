"""A batch's loss terms: what its mean loss is a mean over."""

from __future__ import annotations

import copy
import math
from dataclasses import replace

import numpy as np

from varlen._util.arrays import as_array
from varlen.batch import Batch, contents_of
from varlen.collate.derive import FieldResult, learned
from varlen.collate.field import CompiledField
from varlen.collate.gather import BadSamples
from varlen.collate.groups import FieldGroup
from varlen.collate.pipeline import Pipeline
from varlen.collate.work import GroupRows, Work
from varlen.kinds.classes import IGNORED_ID
from varlen.layout.columns import Column
from varlen.layout.place import Placement
from varlen.layout.planes import plane_of
from varlen.layout.tape import Cutter
from varlen.layout.truncation import Split, Truncation
from varlen.recipe.registry import POLICIES
from varlen.recipe.schema import Field, Recipe


class LossTerms:
    """Counts the samples of a batch, or what one field gives a model to predict.

    That is its language-model targets; its labels, but those that a loss ignores; the pixels of a mask that do not
    hold its pad value; or else its steps, and where it has the output `learned`, only those that this marks.

    Attributes:
        field: that field's name, or None where samples are counted.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._field = field = _counted_field(recipe)
        self.field = field.name if field else None
        self._targets = field.option("targets") if field else None
        self._is_masked = bool(self._targets and self._targets.objective == "masked")
        leader = recipe.fields[field.follows] if field and field.follows else None
        self._tokens = leader if leader and leader.traits.tokenized else None  # the text that it follows

    def count(self, batch: Batch) -> int:
        """The terms of a collated batch."""
        field, contents = self._field, batch._contents or contents_of(batch, "size")
        if field is None or not contents.kept or not field.dtype:
            return len(contents.kept)
        if not field.traits.sequence:
            return int(np.count_nonzero(self._has_label(as_array(batch[field.name])[:, None])))
        layout = contents.fields[field.name]
        if self._targets:
            return layout.targets
        if field.traits.holds_labels:
            labels = np.moveaxis(as_array(batch[field.name]), field.out_axis, 1)
            ids = as_array(batch[self._tokens.name]) if self._tokens and self._tokens.has_preset else None
            return int(np.count_nonzero(self._has_label(labels, layout.place, ids)))
        if key := field.output_key("learned"):
            return int(batch[key].count_nonzero())
        if layout.boxes is None:
            return sum(layout.place.sizes)
        if field.pad.value:
            return int((batch[field.name] != field.pad.value).count_nonzero())
        return sum(size * math.prod(box.kept) for size, box in zip(layout.place.sizes, layout.boxes))

    def from_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """The terms of rows of these lengths, where nothing says that some of their tokens are not learned."""
        if self._targets is None:
            return lengths if self._field else np.ones_like(lengths)
        if self._is_masked:  # a sample in which masking draws no token gets one
            return np.where(lengths > 0, self._targets.rate * lengths + (1 - self._targets.rate) ** lengths, 0)
        # No token predicts a sample's first, which shifted inputs have left out already.
        return lengths if self._targets.shift else np.maximum(lengths - 1, 0)

    def are_estimated(self, pipeline: Pipeline) -> bool:
        """Whether chance, or what measuring does not read, can give a sample other terms than it was measured with."""
        if self._field is None:
            return False
        group, member = pipeline.group_of[self._field.name], pipeline.fields[self._field.name]
        length = group.leader.field.length
        is_drawn = self._is_masked or group.varies or member.kind.augment or POLICIES[length.chosen].random
        return bool(is_drawn or member.kind.spatial_axes or member.in_batch or length.anchor == "energy")

    def measure(
        self, pipeline: Pipeline, work: Work, pieces: np.ndarray | None, piece_lengths: np.ndarray | None
    ) -> np.ndarray:
        """The terms of each given sample or piece of truncated `work`; where chance decides, their expected number."""
        assert self.field is not None
        group, work = pipeline.group_of[self.field], copy.copy(work)
        work.drop_faulty()
        kept = work.by_position(True, bool)
        if pipeline.splitting and pieces is not None and piece_lengths is not None and len(pieces) < pieces.sum():
            truncation = work.groups[group.name].truncation
            if self._targets and not self._is_masked and truncation and truncation.splits and not truncation.learned:
                return _targets_of_pieces(work, truncation, pieces, self.from_lengths(piece_lengths).astype(np.float32))
            kept = np.repeat(kept, pieces)
            pipeline.splitting.split(work, None)
        rows = work.groups[group.name]
        cutter = pipeline.concat.cutter if pipeline.concat else None
        found = self._of_rows(group, pipeline.fields[self.field], rows, cutter)
        if rows.owners is not None:
            drawn = np.minimum((group.sampled or np.inf) / np.maximum(rows.columns[0].counts or [], 1), 1)
            found = np.bincount(rows.owners, found, len(work.kept)) * drawn
        terms = np.zeros(len(kept), np.float32)
        terms[kept] = found
        return terms

    def _of_rows(self, group: FieldGroup, member: CompiledField, rows: GroupRows, cutter: Cutter | None) -> np.ndarray:
        field, column = member.field, rows.columns[group.members.index(member)]
        truncation = (member.kind.sequence and rows.truncation) or Truncation([1] * len(column.lengths), {}, {})
        if cutter and member.kind.sequence:  # a document is truncated whole, and has not been shifted yet
            truncation = replace(truncation, lengths=cutter.places(np.array(truncation.lengths, np.int64)).tolist())

        def placed(own: CompiledField, column: Column) -> FieldResult:
            place = Placement.flat(truncation.lengths)
            return FieldResult(own.kind, own.writer.allocator, column, rows.columns[0], truncation, place)

        def in_one_row(own: CompiledField, column: Column) -> FieldResult:
            result = placed(own, column)
            if cutter and cutter.lookahead:  # only whole rows are shifted, so each step of a document is an input
                values = own.kept(column, result.leader, truncation)
                result.grid = own.writer.as_grid(own.writer.write(values, result.place, False))
            else:
                own.fill(result, None, None)
            return result

        if member.kind.holds_labels and not member.in_batch:
            # The labels are written into one row, and counted as those of a batch are. So are ids that they may repeat.
            try:
                result, ids = in_one_row(member, column), None
                if self._tokens and self._tokens.has_preset and member.kind.sequence:
                    ids = in_one_row(group.leader, rows.columns[0]).grid
            except BadSamples:  # which collating will report
                return np.array(truncation.lengths)
            return _count_by_value(self._has_label(result.grid, result.place, ids), result.place)
        if field.output_key("learned") and not self._targets:
            result = placed(member, column)
            return _count_by_value(learned(result), result.place)
        if member.kind.spatial_axes:  # measuring reads no pixel, and so counts them all
            sizes = np.array(list(map(plane_of, column.values)), np.int64).reshape(-1, 2)
            return np.minimum(sizes, member.kind.planes.fixed or sizes).prod(axis=1) * truncation.lengths
        if not (truncation.learned and self._targets):
            return self.from_lengths(np.array(truncation.lengths) * float(field.ratio))
        first = 0 if self._is_masked else 1
        counts = np.array([np.count_nonzero(flags[first:]) for flags in truncation.learned])
        return self.from_lengths(counts) if self._is_masked else counts

    def _has_label(
        self, labels: np.ndarray, place: Placement | None = None, ids: np.ndarray | None = None
    ) -> np.ndarray:
        """`[rows, width]`: the steps whose label a loss does not ignore.

        Labels that repeat the `ids` which they follow are shifted by a transformers model, so a first does not count.
        """
        flags, pad = labels != IGNORED_ID, self._field.pad.value if self._field else None
        if flags.ndim > 2:
            flags = flags.any(axis=tuple(range(2, flags.ndim)))
        if place and pad is not None:
            # Under tokens, the pad value also stands at special tokens and inside words, so it is no label.
            flags &= labels != pad if self._tokens else place.mask
        if place and ids is not None and ids.shape == labels.shape and (labels == ids)[flags].all():
            place.set_firsts(flags, False)
        return flags


def _count_by_value(flags: np.ndarray, place: Placement) -> np.ndarray:
    """The true steps of each value in a flat row."""
    return np.diff(np.searchsorted(np.flatnonzero(flags), place.offsets()))


def _counted_field(recipe: Recipe) -> Field | None:
    if (written := recipe.batching.loss_terms) is not None:
        return None if written == "samples" else recipe.fields[written]
    fields = recipe.fields.values()
    with_targets = [field for field in fields if field.option("targets")]
    labels = [field for field in fields if field.kind == "sequence_label" and not field.option("ctc")]
    return next(iter(with_targets + labels), None)


def _targets_of_pieces(work: Work, truncation: Truncation, pieces: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Take from `terms` the tokens that another piece learns. It gives what cutting every piece would, much faster."""
    firsts = (np.cumsum(pieces) - pieces).tolist()
    for at, split in (truncation.splits or {}).items():
        if isinstance(split, Split):
            first = firsts[work.kept[at]]
            if split.front + split.overlap > 1:
                terms[first + 1 : first + split.pieces] -= split.front + split.overlap - 1
            if split.back and not split.back_once:
                terms[first : first + split.pieces - 1] -= split.back
    return terms
