"""Faults of ids, labels, masks and lengths that the collator lets pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from varlen._util.arrays import as_array
from varlen.collate.groups import CompiledField
from varlen.errors import SampleError
from varlen.inspection.check.report import Findings, Level
from varlen.inspection.chunks import CollatedChunk
from varlen.io.tables.rows import fold
from varlen.kinds.classes import IGNORED_ID
from varlen.recipe.schema import Field

_PADDING_RUN = 3  # so many EOS in a row are padding that came with the data


def _flag(
    findings: Findings, chunk: CollatedChunk, member: CompiledField, level: Level, kind: str, hits: Any, message: str
) -> None:
    for index in np.unique(chunk.indices_of(member.name)[np.flatnonzero(hits)]).tolist():
        findings.add(level, kind, member.name, index, message)


def check_empty(findings: Findings, chunk: CollatedChunk, member: CompiledField) -> None:
    if member.leads and not member.field.optional and not member.kind.holds_labels:
        message = (
            "it is empty, so its mask hides everything, which attention may turn into NaN. Drop it with length.min"
        )
        _flag(findings, chunk, member, "warning", "empty", chunk.sizes(member.name) == 0, message)


def check_tokens(findings: Findings, chunk: CollatedChunk, member: CompiledField) -> None:
    if not member.kind.tokenized:
        return
    ids, tokenizer = chunk.array(member.name).astype(np.int64, copy=False), member.kind.tokenizer
    if member.kind.pad != IGNORED_ID:
        _check_pad(findings, chunk, member)
    if (unknown := member.writer.unknown) is not None:
        message = (
            f"the tokenizer does not know some of the text, which becomes the id {unknown}. "
            f"Clean the text, or use a tokenizer that covers it"
        )
        _flag(findings, chunk, member, "warning", "unknown_tokens", chunk.count(member.name, ids == unknown), message)
    size = getattr(tokenizer, "size", None)
    outside = (ids < 0) | (ids >= size) if size else ids < 0
    if member.field.follows or member.kind.holds_labels:
        outside &= (ids != IGNORED_ID) & (ids != member.kind.pad)
    if outside.any():
        known = f"an id outside the tokenizer's 0 to {size - 1}" if size else "a negative id"
        message = (
            f"it holds {known}, on which an embedding or a loss fails. "
            f"Mend the data, or name the tokenizer that made it"
        )
        _flag(findings, chunk, member, "error", "out_of_range", chunk.count(member.name, outside), message)
    _check_doubled(findings, chunk, member)
    _check_learned(findings, chunk, member)


def _check_pad(findings: Findings, chunk: CollatedChunk, member: CompiledField) -> None:
    pad, field = member.kind.pad, member.field
    hits: Any = chunk.count(member.name, chunk.array(member.name) == pad)
    is_eos = pad == getattr(member.kind.tokenizer, "eos", None) or (type(field.eos) is int and pad == field.eos)
    if is_eos and member.leads and not member.kind.holds_labels:
        _check_pad_as_eos(findings, chunk, member, hits)
        return
    if field.follows:  # special tokens and later sub-tokens get the pad value by design
        hits = [count and pad in chunk.read(member.name, at) for at, count in enumerate(hits)]
    remedy = (
        "A loss that ignores it ignores those labels too. Remove pad.value, which then is -100"
        if member.kind.holds_labels
        else "The batch's mask and targets are right, but never make them from the ids (ids != pad). "
        "Padding that is in the data should be stripped"
    )
    _flag(findings, chunk, member, "warning", "pad_is_real", hits, f"the pad id {pad} is also a real id here. {remedy}")


def _check_pad_as_eos(findings: Findings, chunk: CollatedChunk, member: CompiledField, hits: np.ndarray) -> None:
    """Many tokenizers pad with EOS, which is no fault of any row. Several in a row are padding in the data."""
    pad = member.kind.pad
    if hits.any():
        message = (
            f"the pad id {pad} is also EOS. The batch's mask and targets are right, but never make them from the "
            "ids (ids != pad): that would hide every EOS, and the model would not learn to stop"
        )
        findings.add_once("warning", "pad_is_real", member.name, message)
    if (hits >= _PADDING_RUN).any():
        rows = chunk.batch.unpad(member.name)
        ends = [
            (row[:_PADDING_RUN], row[-_PADDING_RUN:]) if count >= _PADDING_RUN else () for row, count in zip(rows, hits)
        ]
        is_padded = [any(bool((end == pad).all()) for end in own) for own in ends]
        message = f"it starts or ends with a run of the id {pad}, which the batch takes as real. Strip the padding"
        _flag(findings, chunk, member, "warning", "padded", is_padded, message)


def _check_doubled(findings: Findings, chunk: CollatedChunk, member: CompiledField) -> None:
    """A text or ids that had their BOS or EOS already, and were given another."""
    tokenizer, added = member.kind.tokenizer, member.kind.special_tokens
    if tokenizer is None or not member.leads:
        return
    ids = chunk.array(member.name)
    for role, token, count, ends in (
        ("bos", tokenizer.bos, added.head, slice(2)),
        ("eos", tokenizer.eos, added.tail, slice(-2, None)),
    ):
        if count and token is not None and ((hits := chunk.count(member.name, ids == token)) > 1).any():
            rows = chunk.batch.unpad(member.name)
            is_doubled = [
                found > 1 and len(row) > 2 and bool((row[ends] == token).all()) for row, found in zip(rows, hits)
            ]
            message = (
                f"it has {role.upper()} twice, since the data has one already. Say {role}: false, or remove it there"
            )
            _flag(findings, chunk, member, "warning", "doubled_special", is_doubled, message)


def _check_learned(findings: Findings, chunk: CollatedChunk, member: CompiledField) -> None:
    targets = [key for key, extra in member.field.extras.items() if extra == "targets"]
    for key in targets or [member.name] * (member.kind.holds_labels and not member.field.ctc):
        idle = chunk.count(key, chunk.array(key) != IGNORED_ID) == 0
        if member.field.optional:
            idle &= chunk.array(f"{member.name}_present")[chunk.owners(member.name)]
        message = "it has nothing to learn, and a batch of such rows has a NaN loss. Give it a target, or drop it"
        _flag(
            findings,
            chunk,
            member,
            "warning",
            "no_targets",
            idle,
            message + " with targets.if_none: reject" * bool(targets),
        )


def check_companions(findings: Findings, chunk: CollatedChunk) -> None:
    """Compare masks and lengths that came with the data to the values that they describe."""
    rows = chunk.samples
    if not all(issubclass(form, Mapping) for form in set(map(type, rows))):
        return
    columns = {fold(key): key for key in set().union(*rows) if isinstance(key, str)}
    fields = chunk.pipeline.recipe.fields.values()
    used = {fold(str(key)) for field in fields if field.dtype for each in field.inputs for key in each.keys}
    used |= {fold(str(field.length.protect)) for field in fields}
    leaders = [member for member in chunk.pipeline.fields.values() if member.leads and not _is_joined(member.field)]
    for member in (member for member in leaders if not member.field.alternatives):
        stems = {fold(f"{name}_") for name in (member.name, member.field.key)} | ({""} if len(leaders) == 1 else set())
        masks = {f"{stem}mask" for stem in stems} - used
        masks |= (
            {"attention_mask"}
            if member is leaders[0] and member.kind.tokenized and not member.kind.holds_labels
            else set()
        )
        lengths = {stem + end for stem in stems for end in ("length", "lengths", "len")} - used
        for word in sorted((masks | lengths) & columns.keys()):
            compare = _mask_fault if word in masks else _length_fault
            for index, (row, value) in dict(zip(chunk.indices, zip(rows, chunk.given(member.name)))).items():
                told, steps = row.get(columns[word]), _steps(value, member.field.axis)
                if told is not None and steps is not None and (fault := compare(told, steps)):
                    kind = "mask_mismatch" if word in masks else "length_mismatch"
                    findings.add("error", kind, member.name, index, f"{columns[word]!r} {fault}")


def _is_joined(field: Field) -> bool:
    return bool(field.parts or field.pair or field.chat)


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
