"""The one way from samples to a batch: read, truncate, place, fill, derive."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np

from varlen._util.draws import Draws
from varlen.batch import Batch
from varlen.collate.compiling import Augments, Root, Transforms, compile_groups, setups, step_axes
from varlen.collate.concat import Concatenator
from varlen.collate.derive import FieldResult
from varlen.collate.given import processors_by_field
from varlen.collate.static import StaticShapes
from varlen.collate.stats import Counters
from varlen.collate.work import Work
from varlen.errors import Rejection, SampleError
from varlen.kinds.lookup import common_type
from varlen.kinds.reader import ColumnMemo
from varlen.layout.columns import Faults
from varlen.layout.contents import Contents
from varlen.layout.truncation import Pieces
from varlen.recipe.loading import with_processors
from varlen.recipe.schema import Recipe


class Pipeline:
    """The engine behind `Collator`, `measure` and `build_loader`, which therefore cannot disagree.

    Attributes:
        groups: each leader with its followers, and each label by itself.
        fields: every field by name, in the recipe's order, and `group_of` its group.
        splitting: the group whose policy is `split`, if there is one.
        concat: what cuts documents into rows, under `batching.packing: concat`.
        setups: what each field was given beside the recipe.
        stream_buffer: the samples in a stream's buffer by default, which the heaviest kind decides.
    """

    def __init__(
        self,
        recipe: Recipe,
        tokenizer: object = None,
        root: Root | None = None,
        transforms: Transforms | None = None,
        train: bool = True,
        *,
        processor: object = None,
        augment: Augments | None = None,
    ) -> None:
        self.recipe = recipe = with_processors(recipe, processors_by_field(recipe, processor))
        self.train = train
        self.setups = setups(recipe, tokenizer, root, transforms, processor, augment, train)
        self.transforms = {name: setup.transform for name, setup in self.setups.items() if setup.transform}
        self.groups = compile_groups(recipe, self.setups, train)
        self.group_of = {member.name: group for group in self.groups for member in group.members}
        members = {member.name: member for group in self.groups for member in group.members}
        self.fields = {name: members[name] for name in recipe.fields}
        self.stream_buffer = min(each.kind.stream_buffer for each in members.values())
        self.splitting = next((group for group in self.groups if group.leader.field.length.splits), None)
        self.concat = next((Concatenator(group, recipe.batching) for group in self.groups if group.concat), None)
        self.tokenizers = {name: each.tokenizer for name, each in self.fields.items() if each.tokenizer}
        self.axes = step_axes(self.fields.values())
        self._static = StaticShapes(recipe.batching, self.fields, self.axes) if recipe.batching.static_shapes else None
        self._varying = [group for group in self.groups if group.varies]
        self._ctc_labels = {name: each.kind for name, each in members.items() if each.field.option("ctc")}
        tokenized = {name: name in self.tokenizers for name, each in members.items() if each.kind.sequence}
        self.counters = Counters(tokenized, recipe.warn_drop_rate)
        # Fields are written group by group, and their keys come out in the recipe's order.
        self._keys = dict.fromkeys(key for each in self.fields.values() for key in (each.name, *each.extras))

    def __getstate__(self) -> dict[str, object]:
        """A recipe pickles as it was written, and this one also holds what its processors decided."""
        return {**vars(self), "recipe": vars(self.recipe)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, recipe=Recipe(**state["recipe"]))

    def collate(
        self,
        samples: Sequence[object],
        indices: Sequence[int] | None = None,
        epoch: int = 0,
        report: list[SampleError] | None = None,
    ) -> Batch:
        """`read`, and then `finish`."""
        return self.finish(self.read(samples, indices, epoch), None, None, report)

    def finish(
        self,
        work: Work,
        pieces: Pieces | None = None,
        measured: Mapping[str, Sequence[int]] | None = None,
        report: list[SampleError] | None = None,
    ) -> Batch:
        """The stages that come after `read`.

        Args:
            pieces: where a field splits or is concatenated, the pieces to give; by default all of every sample.
            measured: by field, the steps that each sample was measured at, over all its pieces or alternatives.
            report: gets every rejection and error, and then nothing is raised or warned of.
        """
        self.truncate(work, read_energy=not self._varying)
        if measured:
            self._check_measured(work, measured)
        if self._varying:  # the draws are truncated again. None is longer than its value was before
            self._drop_faulty(work, report)
            for group in self._varying:
                group.vary(work)
            self.truncate(work, read_energy=True)
        if work.faults:
            self._drop_faulty(work, report)
        if self.concat:
            self.concat.cut(work, pieces := pieces or work.parts)
        elif self.splitting:
            self.splitting.split(work, pieces)
        # Fill is the last check of plain containers, and a sample that fails there leaves every field.
        while (batch := self._write(work)) is None:
            self._drop_faulty(work, report)
        if work.faults:  # a sample counts with its first piece, in whichever batch that is
            counted = work.faults if pieces is None else {at for at, number in zip(*pieces[:2]) if number == 0}
            self.counters.add_rejected(Counter(fault.reason for at, fault in work.faults.items() if at in counted))
        if report is not None:
            report += (work.faults[position] for position in sorted(work.faults))
        elif not work.kept:
            self._on_empty(work.faults)
        return batch

    def read(
        self, samples: Sequence[object], indices: Sequence[int] | None, epoch: int, memo: ColumnMemo | None = None
    ) -> Work:
        """The read stage: every field's column.

        Args:
            indices: the samples' indices in the data set. With them, draws depend on `epoch` and index alone.
            memo: serves the texts that were tokenized before.
        """
        work = Work(len(samples), indices, Draws(self.recipe.seed, epoch, indices))
        form = common_type(samples)
        if form in (None, NoneType) and any(sample is None for sample in samples):
            work.add_faults(None, {at: Rejection("is None", "none") for at, each in enumerate(samples) if each is None})
            work.drop_faulty()
            samples = [samples[position] for position in work.kept]
            form = common_type(samples)
        for group in self.groups:
            work.groups[group.name] = group.read(samples, form, memo)
        return work

    def truncate(self, work: Work, read_energy: bool) -> None:
        """The truncate stage: every group's truncation, and then whether CTC labels fit their inputs."""
        for group in self.groups:
            group.truncate(work, read_energy)
        for name, kind in self._ctc_labels.items():
            pairs = [(group.members, work.groups[group.name]) for group in self.groups]
            columns = {each.name: column for members, rows in pairs for each, column in zip(members, rows.columns)}
            truncations = {each.name: rows.truncation for members, rows in pairs for each in members}
            work.add_faults(name, kind.faults_among(columns, truncations))  # type: ignore[attr-defined]

    def raise_errors(self, faults: Faults) -> None:
        """Under `on_error: raise`, raise the first fault that is no rejection."""
        if self.recipe.on_error == "raise":
            for position in sorted(faults):
                if not isinstance(faults[position], Rejection):
                    raise faults[position]

    def widths(self, field: str, lengths: np.ndarray) -> np.ndarray:
        """The width of a padded batch, for each length of its longest sample."""
        placer = self.group_of[field].placer
        return placer.widths(lengths) if placer else np.ones_like(lengths)

    def _drop_faulty(self, work: Work, report: list[SampleError] | None) -> None:
        if report is None:
            self.raise_errors(work.faults)
        work.drop_faulty()

    def _check_measured(self, work: Work, measured: Mapping[str, Sequence[int]]) -> None:
        """Find the samples that have grown since they were measured, or whose pieces are no longer the planned ones."""
        for name, promised in measured.items():
            group = self.group_of[name]
            lengths = group.sample_lengths(work.groups[group.name])
            if type(promised) is list and lengths == promised:
                continue
            for at, (length, position) in enumerate(zip(lengths, work.kept)):
                has_shrunk = length < promised[position] and (group is self.splitting or group.concat)
                if (has_shrunk or length > promised[position]) and position not in work.faults:
                    cause = (
                        f"has {length} steps, and was measured at {promised[position]}. If the data has changed since, "
                        "build the loader again. A transform must give a sample the same length every time: for a "
                        "random cut use policy: window, and for random changes augment="
                    )
                    work.add_faults(name, {at: SampleError(cause, "too_long")})

    def _write(self, work: Work) -> Batch | None:
        """Place, fill and derive every field, and count the batch. None if a sample was lost on the way."""
        entries = self.concat.joined(work) if self.concat and not self.concat.cutter.isolate else work
        if entries is None:
            return None
        outputs: dict[str, object] = self._keys.copy()
        results: dict[str, FieldResult] = {}
        for group in self.groups:
            if not group.write(entries, outputs, results):
                return None
        kept, pieces = entries.kept, None
        if self._static and kept:
            self._static.complete(outputs, results, len(kept))
        layouts = {}
        counts: list[int] = []
        for name, result in results.items():
            layouts[name] = result.layout()
            has_cuts = (result.truncation.cuts or result.boxes) and not self.concat
            cropped = self._count_cropped(work, name, result) if has_cuts else work.cropped
            counts += (*result.real_and_padded(), cropped, result.unknown)
        self.counters.add_batch(len(kept) if work.pieces is None else work.pieces.count(0), len(kept), counts)
        if self.splitting and not self.concat and work.pieces is not None:
            pieces = list(zip(work.pieces, self.splitting.piece_counts(work)))
        draws, parts = work.draws.record(), work.parts and tuple(work.parts)
        return Batch(outputs, Contents(kept, work.indices, layouts, self.axes, work.given, pieces, draws, parts))

    def _count_cropped(self, work: Work, name: str, result: FieldResult) -> int:
        """The samples that lost steps or part of their plane. Each counts with its first piece."""
        cut = {row for row, box in enumerate(result.boxes or ()) if box.is_cut and not box.is_tile}
        if self.group_of[name] is not self.splitting:
            cut.update(result.truncation.cuts)
        entries = {result.owners[row] for row in cut} if result.owners else cut
        return sum(not work.pieces[entry] for entry in entries) if work.pieces else len(entries)

    def _on_empty(self, faults: Faults) -> None:
        reasons = dict(Counter(fault.reason for fault in faults.values()))
        message = f"no sample is left in the batch: {len(faults)} were given"
        if faults:
            message += f", and rejected as {reasons}"
        if self.recipe.on_empty == "raise":
            raise SampleError(
                f"{message}. Raise length.max or fix the samples; to allow empty batches, set on_empty: empty"
            )
        warnings.warn(f"varlen: {message}. The batch is empty; skip it if batch.size is 0", stacklevel=4)
