"""Measuring: the read and truncate stages alone, so that a sampler and a collator cannot disagree."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from varlen._util.arrays import storage_dtype
from varlen._util.draws import Draws, RowKeys
from varlen.collate.gather import read
from varlen.collate.pipeline import Pipeline
from varlen.collate.terms import LossTerms
from varlen.collate.work import Work
from varlen.errors import REASONS, Rejection, SampleError, VarlenError
from varlen.kinds.reader import ColumnMemo
from varlen.layout.columns import Column
from varlen.layout.marks import Marks
from varlen.recipe.schema import Field, Recipe

PLANE_BASE = 2**31  # a plane is measured as one number: its height times this, plus its width


class Measured(NamedTuple):
    """Some samples' lengths. The dicts are by field, and every array but `piece_lengths` is by sample.

    Attributes:
        lengths: the steps after the policy, special tokens and shift, over all of a sample's pieces or
            alternatives; 0 for a rejected sample.
        raw: the steps before the policy, without special tokens; with `each`, of the longest alternative.
        reasons: the sample's number in `REASONS`, 0 if it is kept.
        rows, longest: for each field with `each`, the sample's rows, and the steps of the longest.
        pieces: where a field splits, how many pieces the sample has; 1 for a rejected sample.
        piece_lengths: the steps of each of those pieces, sample after sample.
        extra: what else the planner needs, as arrays that join end to end. See `extra_keys`.
    """

    lengths: dict[str, np.ndarray]
    raw: dict[str, np.ndarray]
    reasons: np.ndarray
    rows: dict[str, np.ndarray] = {}  # noqa: RUF012 (never changed)
    longest: dict[str, np.ndarray] = {}  # noqa: RUF012
    pieces: np.ndarray | None = None
    piece_lengths: np.ndarray | None = None
    extra: dict[str, np.ndarray] = {}  # noqa: RUF012


def measure_samples(
    pipeline: Pipeline, samples: Sequence[object], indices: Sequence[int], memo: ColumnMemo | None = None
) -> Measured:
    """Read and truncate, and no more. Files are read only as far as their length needs."""
    return measure_work(pipeline, pipeline.read(samples, indices, 0, memo))


def measure_work(pipeline: Pipeline, work: Work) -> Measured:
    """`measure_samples`, for samples that are read already."""
    pipeline.truncate(work, read_energy=False)
    pipeline.raise_errors(work.faults)
    if pipeline.recipe.on_error == "reject":  # so that no fault in memory shortens a planned batch
        for group in pipeline.groups:
            group.validate(work)
    reasons = np.zeros(work.given, dtype=np.uint8)
    for position, fault in work.faults.items():
        reasons[position] = REASONS.index(fault.reason)

    def by_sample(amounts: Sequence[int], rejected: int | None = 0) -> np.ndarray:
        array = work.by_position(amounts)
        return array if rejected is None else np.where(reasons > 0, rejected, array)

    measured = Measured({}, {}, reasons, {}, {})
    for name in (name for name, member in pipeline.fields.items() if member.kind.sequence):
        group = pipeline.group_of[name]
        rows = work.groups[group.name]
        column = rows.columns[0]
        raw = [marks.content(length) for marks, length in zip(column.marks or (), column.lengths)] or column.lengths
        if rows.owners is not None:
            raw, alternatives = [max(own, default=0) for own in rows.by_sample(raw)], group.alternative_lengths(rows)
            measured.rows[name] = by_sample(list(map(len, alternatives)))
            measured.longest[name] = by_sample([max(own, default=0) for own in alternatives])
        measured.lengths[name] = by_sample(lengths := group.sample_lengths(rows))
        measured.raw[name] = measured.lengths[name] if lengths is raw and not work.faults else by_sample(raw, None)
    if (splitting := pipeline.splitting) and splitting.truncator:
        pieces = by_sample(splitting.piece_counts(work), rejected=1)
        piece_lengths, starts = np.repeat(measured.lengths[splitting.name], pieces), np.cumsum(pieces) - pieces
        for at, split in (getattr(work.groups[splitting.name].truncation, "splits", None) or {}).items():
            if (position := work.kept[at]) not in work.faults:
                piece_lengths[starts[position] :][: split.pieces] = split.lengths() - splitting.truncator.shift
        measured = measured._replace(pieces=pieces, piece_lengths=piece_lengths)
    return measured._replace(extra=_measure_extra(pipeline, work, measured.pieces, measured.piece_lengths))


def measure_lengths(pipeline: Pipeline, field: str, raw: np.ndarray) -> Measured:
    """`measure_samples`, from one leading field's lengths before the policy and special tokens.

    Each distinct length is truncated once, as a sample of which nothing else is known.
    """
    group = pipeline.group_of[field]
    if group.truncator is None or group.name != field:
        raise VarlenError(f"{field!r} has no lengths of its own. Name a sequence field that follows no other")
    if pipeline.splitting or group.leader.field.alternatives:
        raise VarlenError(
            "with policy: split or each, a sample has several rows, which one length for each sample cannot tell. "
            "Leave lengths out, or pass measure's result"
        )
    if raw.max(initial=0) <= 4 * len(raw):  # counting is linear, where sorting is not
        seen = np.bincount(raw) > 0
        distinct, inverse = np.flatnonzero(seen), (np.cumsum(seen, dtype=np.int32) - 1)[raw]
    else:
        distinct, inverse = np.unique(raw, return_inverse=True)
    special = -group.special_tokens.content(0)
    column = Column([], (distinct + special).tolist(), [Marks(head=special)] * len(distinct))
    truncation = group.truncator.truncate(
        column, RowKeys(Draws(pipeline.recipe.seed, 0, [0]), field, [0] * len(distinct), None)
    )
    lengths, reasons = np.array(truncation.lengths, dtype=np.int64), np.zeros(len(distinct), dtype=np.uint8)
    for at, fault in truncation.faults.items():
        lengths[at], reasons[at] = 0, REASONS.index(fault.reason)
    errors = [at for at, fault in truncation.faults.items() if not isinstance(fault, Rejection)]
    for index in np.flatnonzero(np.isin(inverse, errors))[:1].tolist() if errors else ():
        fault = truncation.faults[int(inverse[index])]
        pipeline.raise_errors({index: SampleError(fault.cause, fault.reason, field, index=index)})
    return Measured({field: lengths[inverse]}, {field: raw}, reasons[inverse])


def extra_keys(recipe: Recipe) -> dict[str, str]:
    """For each attribute of `Items` and each plane that this recipe needs measured, its name in `Measured.extra`.

    A name says which fields it is of, so that lengths that were measured for other fields lack it.
    """
    batching, keys = recipe.batching, {}
    if (counted := LossTerms(recipe).field) is not None:
        keys["terms"] = f"terms.{counted}"
    if batching.pack and batching.quadratic and recipe.fields[batching.by[0]].alternatives:
        keys["squares"] = f"squares.{batching.by[0]}"
    if batching.group_by:
        keys["labels"] = f"group.{batching.group_by}"
    if batching.distinct:
        fields = "+".join(batching.distinct)
        keys |= {"values": f"distinct.{fields}", "value_counts": f"distinct_counts.{fields}"}
    for name, field in recipe.fields.items():
        is_fixed = field.option("crop_or_pad") or field.option("buckets")
        varies = name in batching.by and batching.pack is None and not is_fixed
        needed = varies or (name in batching.by and batching.max_pixels) or has_buckets(field)
        if field.traits.spatial_axes and needed:
            keys[f"plane.{name}"] = f"plane.{name}"
    return keys


def has_buckets(field: Field) -> bool:
    return field.follows is None and len(getattr(field.options, "buckets", ())) > 1


def _measure_extra(
    pipeline: Pipeline, work: Work, pieces: np.ndarray | None, piece_lengths: np.ndarray | None
) -> dict[str, np.ndarray]:
    """`Measured.extra` for truncated `work`. Each array but the distinct values has an entry for each item.

    What it says of a rejected sample has no meaning. `pieces` and `piece_lengths` are those of `Measured`.
    """
    batching, keys, found = pipeline.recipe.batching, extra_keys(pipeline.recipe), {}
    if "terms" in keys:
        found["terms"] = LossTerms(pipeline.recipe).measure(pipeline, work, pieces, piece_lengths)
    if "squares" in keys:
        lengths = pipeline.group_of[batching.by[0]].alternative_lengths(work.groups[batching.by[0]])
        found["squares"] = work.by_position([sum(length**2 for length in own) for own in lengths])
    samples = range(work.given) if pieces is None else np.repeat(np.arange(work.given), pieces)
    if batching.group_by:
        labels = _hashes(pipeline, work, [batching.group_by])
        found["labels"] = np.array([min(labels[at], default=0) for at in samples], np.uint64)
    if batching.distinct:
        values = _hashes(pipeline, work, batching.distinct)
        found["values"] = np.array([value for at in samples for value in sorted(values[at])], np.uint64)
        found["value_counts"] = np.array([len(values[at]) for at in samples], np.int32)
    for name in (name for name in pipeline.fields if f"plane.{name}" in keys):
        rows = work.groups[name]
        alone = rows.by_sample(list(map(pipeline.fields[name].kind.planes.alone, rows.columns[0].values)))
        largest = [map(max, zip((0, 0), *own)) for own in alone]
        found[f"plane.{name}"] = work.by_position([height * PLANE_BASE + width for height, width in largest])[samples]
    return {keys[attribute]: array for attribute, array in found.items()}


def _hashes(pipeline: Pipeline, work: Work, fields: Sequence[str]) -> list[set[int]]:
    """For each given sample, the hashes of its values in these fields, as they are read and before any cut."""
    hashes: list[set[int]] = [set() for _ in range(work.given)]
    for name in fields:
        group, member = pipeline.group_of[name], pipeline.fields[name]
        rows = work.groups[group.name]
        column = rows.columns[group.members.index(member)]
        for at, (value, owner) in enumerate(zip(column.values, rows.owners or range(len(work.kept)))):
            if at not in column.absent and (position := work.kept[owner]) not in work.faults:
                with suppress(SampleError):  # collating reports a file that cannot be read
                    data = _as_bytes(value, member.field.dtype)
                    hashes[position].add(int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little"))
    return hashes


def _as_bytes(value: object, dtype: str | None) -> bytes:
    """Values that are the same in a batch give the same bytes, whatever container and dtype they came in."""
    if dtype is None:
        return json.dumps(value, default=lambda part: part.tolist() if hasattr(part, "tolist") else str(part)).encode()
    with np.errstate(all="ignore"):  # collating reports a number that does not fit
        return read(value).astype(storage_dtype(dtype)).astype("<f8" if "float" in dtype else "<i8").tobytes()
