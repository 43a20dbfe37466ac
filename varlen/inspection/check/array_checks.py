"""Faults of numbers, clips and scans that the collator lets pass."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator

import numpy as np
import torch

from varlen._util.arrays import as_array
from varlen.forms.audio_rules import ROUNDING, header_of, is_clip, is_too_long_to_say, seconds
from varlen.inspection.check.report import CheckedRows, Judged, Tally
from varlen.inspection.chunks import FieldRows
from varlen.inspection.survey import EXAMPLES
from varlen.io.source import Source
from varlen.recipe.registry import POLICIES


def _whole(value: object) -> np.ndarray:
    return value.read() if isinstance(value, Source) else as_array(value)


def floats(rows: CheckedRows) -> None:
    """NaN and rounding. One look at the batch clears nearly every sample; the rest are read again, whole."""
    values, leader = rows.batch[rows.name], rows.group.leader.field
    if not isinstance(values, torch.Tensor) or not values.is_floating_point() or not values.numel():
        return
    exact = 2 / torch.finfo(values.dtype).eps  # every whole number up to here has a value of its own
    odd = {}
    if not (-exact < rows.array().min() and rows.array().max() < exact):  # NaN fails both
        written = rows.batch.unpad(rows.name) if rows.kind.sequence else values
        odd = {at: row for at, row in enumerate(written) if not (row.abs() < exact).all()}
    suspects = set(odd)
    if rows.kind.sequence and POLICIES[leader.length.chosen].random:  # another epoch keeps other steps
        suspects |= set(rows.layout.cuts)
    if rows.kind.spatial_axes and getattr(leader.option("plane"), "policy", None) == "window":
        suspects |= {at for at, box in enumerate(rows.layout.boxes or ()) if box.is_cut}
    for at in rows.distinct(suspects):
        given = _whole(rows.column.values[at]).astype(np.float64)
        rounded = torch.from_numpy(given).to(values.dtype).double().numpy()
        if not np.isfinite(given).all():
            cause = f"it holds {'NaN' if np.isnan(given).any() else 'infinity'}, which spreads to the loss"
            remedy = "Fix the data, or drop such samples with finite: true and on_error: reject"
            rows.report("error", "not_finite", rows.indices[at], f"{cause}. {remedy}")
        elif (lost := np.abs(rounded - given) >= 1).any():
            cause = f"{given[lost][0]:.15g} becomes {rounded[lost][0]:.15g} in {rows.field.dtype}"
            remedy = "Give the field a wider dtype, or scale the data"
            rows.report("warning", "lossy_cast", rows.indices[at], f"{cause}. {remedy}")
        elif at in odd and not odd[at].isfinite().all():
            message = "its data is finite, and its row holds NaN or infinity. Fix the field's augment function"
            rows.report("error", "not_finite", rows.indices[at], message)


def dtypes_and_shapes(rows: CheckedRows) -> None:
    """Whether all of a field's samples, also those that meet in no chunk, have one dtype and one step shape."""
    values, is_planar = rows.batch[rows.name], rows.kind.spatial_axes > 0
    if not isinstance(values, torch.Tensor):
        return
    stored = rows.given
    if is_planar and rows.member.leads:  # a file tells its dtype once it is opened
        opened = zip(rows.indices.tolist(), rows.column.values)
        stored = stored | {index: value for index, value in opened if isinstance(stored[index], str)}
    for index, value in stored.items() if not set(map(type, stored.values())) <= {str, list, int, float} else ():
        if (dtype := getattr(value, "dtype", None)) is not None and 0 not in value.shape:
            rows.tally(_mixed_dtypes).add(getattr(dtype, "name", None) or str(dtype).removeprefix("torch."), index)
    real, step = np.ones(len(rows.indices), dtype=bool), values.shape[1:]
    if rows.kind.sequence:
        real, step = np.greater(rows.layout.place.sizes, 0), values.movedim(rows.field.out_axis, 1).shape[2:]
    real[list(rows.column.absent)] = False
    if real.any():
        first = int(rows.indices[real.argmax()])
        rows.tally(_mixed_shapes).add(tuple(step[:-2] if is_planar else step), first, int(real.sum()))


def _mixed_dtypes(dtypes: Tally) -> Iterator[Judged]:
    (usual, _), *others = dtypes.most_common()
    for odd, _ in others:
        cause = f"it is {odd}, and most samples are {usual}. All get the field's dtype, but they may differ in scale"
        yield "warning", "mixed_dtypes", odd, f"{cause}. Convert them to one, or normalise each with a transform"


def _mixed_shapes(shapes: Tally) -> Iterator[Judged]:
    (usual, _), *others = shapes.most_common()
    for odd, _ in others:
        cause = f"its steps have the shape {odd}, and most samples' {usual}, so they cannot share a batch"
        yield "error", "wrong_shape", odd, f"{cause}. Only one axis may vary: name it with axis, or fix the data"


def clips(rows: CheckedRows) -> None:
    """Clips that do not fit what stands beside them: their transcript, or their duration in the manifest."""
    if not is_clip(rows.member):
        return
    transcripts = [each for each in rows.chunk.pipeline.fields.values() if each.leads and each.kind.holds_labels]
    if transcripts and rows.field.length.cuts:
        message = (
            "the clip is cut and its transcript is not, so it may have words that the model does not hear. "
            "Set length.policy: reject, or cut the recording into segments with a transcript each"
        )
        rows.flag("warning", "clip_cut", [len(kept) < size for size, kept in rows.batch.steps(rows.name)], message)
    read, lasts = rows.field.option("duration"), {}
    key, offsets = read or "duration", ("offset", "start", rows.field.option("offset"))
    for index, value in rows.given.items():
        if (stated := seconds(rows.beside(index, key))) or index < EXAMPLES:
            total = header_of(rows.member, value)[0]
            lasts[index] = (read and stated) or total
            is_segment = any(rows.beside(index, each) is not None for each in offsets)
            if total and stated and abs(stated - total) > ROUNDING and not is_segment and not rows.ignores(key):
                cause = f"its {key!r} is {stated:g} s, and the clip lasts {total:g} s, so its labels may not match"
                fate = f"{'Only that much' if read else 'All of it'} is read. Fix the manifest"
                rows.report("warning", "duration_mismatch", index, f"{cause}. {fate}")
    for text in (FieldRows(rows.chunk, each.name) for each in transcripts if each.field.option("ctc")):
        if is_too_long_to_say((text.given[index], lasts[index]) for index in lasts if index < EXAMPLES):
            cause = f"{text.field.key!r} is too long to be spoken in its clip. Remove ctc, and read it in a text field"
            rows.findings.add("error", "not_a_transcript", text.name, min(lasts), cause)


def planes(rows: CheckedRows) -> None:
    """What fixed crops lose of a stack and its masks. Random windows lose nothing: each epoch keeps another."""
    leader = rows.group.leader.field
    if not (rows.kind.spatial_axes and rows.group.leader.kind.spatial_axes):
        return
    crops_plane = leader.option("crop_or_pad") and leader.option("plane").policy == "crop"
    crops_slices = not (POLICIES[leader.length.chosen].random or leader.length.splits)
    stacks, steps = FieldRows(rows.chunk, leader.name), rows.batch.steps(leader.name)
    for at in rows.distinct(at for at, (depth, _) in enumerate(steps) if depth and at not in rows.column.absent):
        index, box, value = int(rows.indices[at]), (stacks.layout.boxes or ())[at], rows.column.values[at]
        if rows.member.leads:
            _count_loss(
                rows.tally(_plane_cut), index, math.prod(box.size), math.prod(box.kept if crops_plane else box.size)
            )
            continue
        pair = {each.name: getattr(each.column.values[at], "geometry", None) for each in (stacks, rows)}
        unplaced = [name for name, geometry in pair.items() if geometry is None]
        if len(unplaced) == 1 and all(isinstance(each.given[index], str | os.PathLike) for each in (stacks, rows)):
            message = (
                f"the file of {unplaced[0]!r} has no orientation, so it is taken to be stored in the same axes "
                "as the other. Look at the pair with varlen show, or save both with an affine"
            )
            rows.report("warning", "no_geometry", index, message)
        if "float" not in str(rows.field.dtype) and (ids := _whole(value)).size:
            if (
                not rows.field.option("classes")
                and rows.kind.pad != 255
                and ids.max() == 255
                and np.isin(ids, (0, 255)).all()
            ):
                message = "it holds only 0 and 255, and a loss would take 255 for a class id. Set classes: [0, 255]"
                rows.report("warning", "mask_values", index, message)
            inside = ids[steps[at][1]] if crops_slices else ids
            inside = inside[box.source] if crops_plane else inside
            _count_loss(rows.tally(_foreground_cut), index, int((ids > 0).sum()), int((inside > 0).sum()))


def _count_loss(tally: Tally, index: int, had: int, kept: int) -> None:
    """Of the samples that lose anything: how many they are, how much they had, and how much of that is cut off."""
    for variant, count in (("samples", 1), ("had", had), ("lost", had - kept)) if kept < had else ():
        tally.add(variant, index, count)


def _losing(loss: Tally) -> str:
    losing = "1 sample, which loses" if loss["samples"] == 1 else f"{loss['samples']:,} samples, which lose"
    return f"{losing} {loss['lost'] / loss['had']:.0%}"


def _plane_cut(loss: Tally) -> Iterator[Judged]:
    remedy = "Enlarge it, or draw another window in each epoch with plane.policy: window"
    yield "warning", "plane_cut", "samples", f"crop_or_pad cuts the plane of {_losing(loss)} of the pixels. {remedy}"


def _foreground_cut(loss: Tally) -> Iterator[Judged]:
    remedy = "Enlarge the crop, or draw windows with policy: window, and name this field in foreground.of"
    yield (
        "warning",
        "foreground_cut",
        "samples",
        f"the crop cuts into the foreground of {_losing(loss)} of it. {remedy}",
    )
