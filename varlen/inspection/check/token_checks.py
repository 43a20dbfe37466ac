"""Faults of ids, labels, masks and lengths that the collator lets pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from varlen._util.arrays import as_array
from varlen.collate.lanes import Lane
from varlen.collate.targets import IGNORE
from varlen.errors import SampleError
from varlen.inspection.check.report import Findings, Level
from varlen.inspection.chunks import Chunk
from varlen.io.tables.needs import keys_of
from varlen.io.tables.rows import fold
from varlen.kinds.tokens import Tokens


def _flag(findings: Findings, chunk: Chunk, lane: Lane, level: Level, kind: str, hits: Any, message: str) -> None:
    for at in np.flatnonzero(hits).tolist():
        findings.add(level, kind, lane.name, chunk.indices[at], message)


def check_empty(findings: Findings, chunk: Chunk, lane: Lane) -> None:
    if lane.planner and not lane.field.optional and lane.field.kind != "sequence_label":
        message = (
            "it is empty, so its mask hides everything, which attention may turn into NaN. Drop it with length.min"
        )
        _flag(findings, chunk, lane, "warning", "empty", chunk.sizes(lane.name) == 0, message)


def check_tokens(findings: Findings, chunk: Chunk, lane: Lane) -> None:
    if not isinstance(lane.kind, Tokens):
        return
    ids, tokenizer = chunk.array(lane.name).astype(np.int64, copy=False), lane.kind.tokenizer
    if lane.kind.pad != IGNORE:
        _check_pad(findings, chunk, lane)
    if (unknown := lane.layout.unknown) is not None:
        message = (
            f"the tokenizer does not know some of the text, which becomes the id {unknown}. "
            f"Clean the text, or use a tokenizer that covers it"
        )
        _flag(findings, chunk, lane, "warning", "unknown_tokens", chunk.count(lane.name, ids == unknown), message)
    size = getattr(tokenizer, "size", None)
    outside = (ids < 0) | (ids >= size) if size else ids < 0
    if lane.field.follows or lane.field.kind != "text":
        outside &= (ids != IGNORE) & (ids != lane.kind.pad)
    if outside.any():
        known = f"an id outside the tokenizer's 0 to {size - 1}" if size else "a negative id"
        message = (
            f"it holds {known}, on which an embedding or a loss fails. "
            f"Mend the data, or name the tokenizer that made it"
        )
        _flag(findings, chunk, lane, "error", "out_of_range", chunk.count(lane.name, outside), message)
    _check_learned(findings, chunk, lane)


def _check_pad(findings: Findings, chunk: Chunk, lane: Lane) -> None:
    pad, field = lane.kind.pad, lane.field
    hits: Any = chunk.count(lane.name, chunk.array(lane.name) == pad)
    if field.follows:  # special tokens and later sub-tokens get the pad value by design
        hits = [count and pad in chunk.read(lane.name, at) for at, count in enumerate(hits)]
    remedy = (
        "A loss that ignores it ignores those labels too. Remove pad.value, which then is -100"
        if field.kind != "text"
        else "The batch's mask and targets are right, but never make them from the ids (ids != pad). "
        "Padding that is in the data should be stripped"
    )
    _flag(findings, chunk, lane, "warning", "pad_is_real", hits, f"the pad id {pad} is also a real id here. {remedy}")


def _check_learned(findings: Findings, chunk: Chunk, lane: Lane) -> None:
    targets = [key for key, extra in lane.field.extras.items() if extra == "targets"]
    for key in targets or [lane.name] * (lane.field.kind == "sequence_label" and not lane.field.ctc):
        idle = chunk.count(key, chunk.array(key) != IGNORE) == 0
        if lane.field.optional:
            idle &= chunk.array(f"{lane.name}_present")
        message = "it has nothing to learn, and a batch of such rows has a NaN loss. Give it a target, or drop it"
        _flag(
            findings,
            chunk,
            lane,
            "warning",
            "no_targets",
            idle,
            message + " with targets.if_none: reject" * bool(targets),
        )


def check_companions(findings: Findings, chunk: Chunk) -> None:
    """Compare masks and lengths that came with the data to the values that they describe."""
    rows = chunk.samples
    if not all(issubclass(form, Mapping) for form in set(map(type, rows))):
        return
    columns = {fold(key): key for key in set().union(*rows) if isinstance(key, str)}
    fields = chunk.pipeline.recipe.fields.values()
    used = {
        fold(str(key)) for field in fields for key in (*keys_of(field), field.length.protect) if field.kind != "meta"
    }
    leaders = [lane for lane in chunk.pipeline.lanes.values() if lane.planner and len(lane.kind.keys) == 1]
    for lane in leaders:
        stems = {fold(f"{name}_") for name in (lane.name, lane.field.key)} | ({""} if len(leaders) == 1 else set())
        masks = {f"{stem}mask" for stem in stems} - used
        masks |= {"attention_mask"} if lane is leaders[0] and lane.field.kind == "text" else set()
        lengths = {stem + end for stem in stems for end in ("length", "lengths", "len")} - used
        for word in sorted((masks | lengths) & columns.keys()):
            compare = _mask_fault if word in masks else _length_fault
            for index, row, value in zip(chunk.indices, rows, chunk.given(lane.name)):
                told, steps = row.get(columns[word]), _steps(value, lane.field.axis)
                if told is not None and steps is not None and (fault := compare(told, steps)):
                    kind = "mask_mismatch" if word in masks else "length_mismatch"
                    findings.add("error", kind, lane.name, index, f"{columns[word]!r} {fault}")


def _steps(value: Any, axis: int) -> int | None:
    """The length of a plain sequence. That of a string or a file could be in any unit."""
    if isinstance(value, list) and axis == 0:
        return len(value)
    return value.shape[axis] if getattr(value, "ndim", 0) and len(value) else None


def _mask_fault(mask: Any, steps: int) -> str | None:
    try:
        flags = as_array(mask)
    except SampleError:
        return None
    if flags.ndim != 1:
        return None
    if len(flags) != steps:
        return f"has {len(flags)} values, and the data has {steps} steps. Mend it, or drop it: a batch makes its own"
    if not flags.all():
        hidden = steps - np.count_nonzero(flags)
        return (
            f"hides {hidden} of {steps} steps, which the batch's mask would call real. Strip the padding from the data"
        )
    return None


def _length_fault(length: Any, steps: int) -> str | None:
    if (not isinstance(length, int | float) and getattr(length, "ndim", None) != 0) or length == steps:
        return None
    return f"says {length}, and the data has {steps} steps. Mend it, or strip any padding from the data"
