"""What holds of every batch, whatever its recipe. Each law is a function that fails an assertion."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from varlen.collate.field import CompiledField, labels_once
from varlen.collate.groups import FieldGroup
from varlen.io.source import PaddedSource
from varlen.kinds.classes import IGNORED_ID
from varlen.layout.marks import step_numbers
from varlen.testing.comparing import as_tensor, expect, fail, field_of
from varlen.testing.trial import Trial, read_input, with_steps

_NUMBERED_IN_ROW = ("segments", "seq_idx")  # the only extras that say where a sample lies among others


def check_laws(trial: Trial) -> None:
    batching = trial.pipeline.recipe.batching
    for group in trial.pipeline.groups:
        for number, member in enumerate(group.members):
            if member.name in trial.contents.axes:
                masks_equal_lengths(trial, group, number)
                padding_holds_the_pad_value(trial, member)
                if batching.isolate:
                    kept_steps_equal_the_input(trial, group, number)
    if batching.concat:  # where a document is cut depends on those before it
        rows_are_full(trial)
    elif len(trial.samples) > 1:
        rows_equal_samples_alone(trial)


def masks_equal_lengths(trial: Trial, group: FieldGroup, number: int) -> None:
    """A mask is true on exactly the steps that `unpad` gives, and `lengths` counts them."""
    field, absent = group.members[number].field, trial.rows(group).columns[number].absent
    place = trial.contents.fields[field.name].place
    real = torch.zeros(place.rows, place.width, dtype=torch.bool)
    for at, ((row, start), size) in enumerate(zip(place.slots(), place.sizes)):
        real[row, start : start + size] = at not in absent
    expected = {"mask": real, "int_mask": real, "padding_mask": ~real, "lengths": real.sum(1)}
    used = max((row + 1 for row, _ in place.slots()), default=0)  # any rows after these only fill a static shape
    for key, extra in field.extras.items():
        if extra in expected and not (absent and extra == "int_mask"):
            found = trial.batch[key][:used]
            expect(field, key, found, expected[extra][:used].to(found.dtype), "", "It must tell each row's real steps")


def padding_holds_the_pad_value(trial: Trial, member: CompiledField) -> None:
    """Whatever `unpad` leaves out is the pad value, and is never a target."""
    field = member.field
    pads = {key: IGNORED_ID for key, extra in field.extras.items() if extra in ("targets", "shift_labels")}
    # Whisper's padding depends on the clip, and a chat's may hold a blank picture that keeps ranks in step.
    if field.pad.mode == "constant" and not field.fixed_width and not getattr(member.kind, "model_keys", ()):
        pads[field.name] = member.kind.pad  # type: ignore[assignment]
    for key in pads.keys() & trial.contents.axes.keys():
        emptied = trial.batch.copy()
        emptied[key] = emptied[key].clone()
        pad = torch.tensor(pads[key], dtype=torch.float64 if emptied[key].is_floating_point() else None)
        for steps in emptied.unpad(key):
            steps.copy_(pad)
        expected = pad.to(emptied[key].dtype).expand_as(emptied[key])
        expect(field, key, emptied[key], expected, "the padding", "Padding holds the pad value")


def kept_steps_equal_the_input(trial: Trial, group: FieldGroup, number: int) -> None:
    """A row holds the steps of its value that the batch says it kept, and a target is the token that it stands for."""
    member, rows = group.members[number], trial.rows(group)
    field, layout, column = member.field, trial.contents.fields[group.name], rows.columns[number]
    if member.kind.augment:
        return
    shift = int(bool(group.leader.targets and group.leader.targets.shift))
    boxes, targets_key = trial.contents.fields[field.name].boxes, field.output_key("targets")
    all_targets = trial.batch.unpad(targets_key) if targets_key else None
    for at, (position, found) in enumerate(zip(trial.positions(group), with_steps(trial.batch, field.name))):
        steps = step_numbers(layout.cuts.get(at), layout.lengths[at])
        if not (column.lengths[at] and found.numel() and (source := read_input(group, rows, number, at))):
            continue
        values, at_step = source
        places = at_step[steps]
        if field.follow_only:  # it has values where there are targets, and lies as they do
            learned = rows.truncation and rows.truncation.learned
            places = np.where((np.arange(len(steps)) > 0) & (learned[at] if learned else True), places, -1)[shift:]
        elif field.follows_by_rate:
            times, span = field.ratio.as_integer_ratio()
            places = (steps[::span, None] // span * times + np.arange(times)).ravel()
        if isinstance(column.values[at], PaddedSource):  # a model's extractor sees only the part that is kept
            own = trial.contents.fields[field.name].cuts.get(at, slice(0, len(values)))
            values, places = column.values[at].take(own), np.arange(len(places))
        kept = as_tensor(values[places][boxes[at].source] if boxes else values[places], found.dtype)
        kept[torch.from_numpy(places < 0)] = member.kind.pad
        if labels_once(field) and rows.truncation:  # an earlier piece has the labels of the steps that this repeats
            kept[: math.ceil(rows.truncation.repeated.get(at, 0) * field.ratio)] = member.kind.pad
        if all_targets is not None and column.text_marks_at(at).labels is None:
            targets, tokens = all_targets[at], kept[shift:].long()
            expected = tokens.where(targets != IGNORED_ID, IGNORED_ID)
            if member.targets and member.targets.objective == "masked":
                found = found.where(targets == IGNORED_ID, kept)
            elif not shift:
                expected[0] = IGNORED_ID  # nothing of its own sample comes before it
            expect(field, str(targets_key), targets, expected, f"sample {position}", "A target is its token, or -100")
        elif member.targets and member.targets.objective == "masked":
            continue
        expect(field, field.name, found, kept[: len(found)], f"sample {position}", "Kept steps equal the input's")


def rows_are_full(trial: Trial) -> None:
    """Under `packing: concat`, only the last row has padding, unless a sample may have been dropped after the cut."""
    field = trial.pipeline.recipe.fields[trial.pipeline.recipe.batching.by[0]]
    place = trial.contents.fields[field.name].place
    used = [filled for filled in place.filled if filled]
    if not (trial.faults or trial.pieces) and any(filled < place.width for filled in used[:-1]):
        fail(field, field.name, f"the rows hold {used} tokens, and all but the last must be full")


def rows_equal_samples_alone(trial: Trial) -> None:
    """Its batch-mates change nothing in a sample, and only another size of step makes one leave the batch."""
    faults = {fault.position: fault for fault in trial.faults}
    unpadded = {key: trial.batch.unpad(key) for key in trial.contents.axes if key in trial.batch}
    for position in range(len(trial.samples)):
        alone, fault = trial.alone(position), faults.get(position)
        if fault and not alone.faults and fault.reason != "wrong_shape":
            raise AssertionError(f"sample {position} is dropped ({fault.cause}), though it is kept when it is alone")
        if fault or position not in trial.batch.kept:
            continue
        if alone.faults:
            raise AssertionError(f"sample {position} is kept, though alone it is dropped ({alone.faults[0].cause})")
        for group in trial.pipeline.groups:
            own = [at for at, each in enumerate(trial.positions(group)) if each == position]
            for key in trial.keys_with_steps(group):
                _compare_with_alone(alone, key, [unpadded[key][at] for at in own], position)
            labels, law = trial.batch[group.name], "A label equals that of its sample collated alone"
            if not (group.placer or isinstance(labels, list) or alone.rows(group).columns[0].absent):
                expected = alone.batch[group.name][: len(own)]
                expect(group.leader.field, group.name, labels[own], expected, f"sample {position}", law)


def _compare_with_alone(alone: Trial, key: str, values: list[Tensor], position: int) -> None:
    field, expected = field_of(alone, key), alone.batch.unpad(key)
    if len(values) != len(expected):
        fail(field, key, f"found {len(values)} rows, and alone it has {len(expected)}", f"sample {position}")
    for found, single in zip(values, expected):
        # Nothing tells the sizes of a step where a value is empty or absent.
        has_sizes = single.numel() or len(found) != len(single)
        if field.extras.get(key) not in _NUMBERED_IN_ROW and has_sizes and found.ndim == single.ndim:
            expect(field, key, found, single, f"sample {position}", "A row equals its sample collated alone")
