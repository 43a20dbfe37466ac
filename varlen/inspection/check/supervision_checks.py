"""Columns that say what a text should learn, or what a chat holds, and that the recipe does not read."""

from __future__ import annotations

from collections.abc import Mapping, Sized

from varlen._util.arrays import as_array
from varlen.collate.groups import CompiledField
from varlen.errors import SampleError
from varlen.inspection.check.report import Findings
from varlen.inspection.chunks import CollatedChunk
from varlen.kinds.classes import IGNORED_ID

# Each column's usual name, with the key that reads it and the value that marks a token as not learned.
_SUPERVISION = {
    "labels": ("given", IGNORED_ID),
    "completion_mask": ("learn", 0),
    "assistant_masks": ("learn", 0),
    "loss_mask": ("learn", 0),
}


def check_unread_columns(findings: Findings, chunk: CollatedChunk) -> None:
    members = [member for member in chunk.pipeline.fields.values() if member.field.dtype]
    texts = [member for member in members if member.leads and member.kind.tokenized and not member.kind.holds_labels]
    rows = {index: row for index, row in zip(chunk.indices, chunk.samples) if isinstance(row, Mapping)}
    read = {key for member in members for key in _keys_read(member)}
    for member in texts[:1]:
        if member.field.chat:
            _check_chat(findings, member, rows, read)
        elif _learns_everything(member):
            for column in (column for column in _SUPERVISION if column not in read):
                _check_supervision(findings, member, rows, column)


def _keys_read(member: CompiledField) -> set[object]:
    keys: set[object] = {key for each in member.reader.inputs for key in each.keys}
    has_no_processor = member.field.chat and not member.kind.model_keys
    return keys - {member.field.options.chat_options.images} if has_no_processor else keys


def _learns_everything(member: CompiledField) -> bool:
    field = member.field
    return not (field.parts or field.pair or field.generate or (field.targets and field.targets.source is not None))


def _check_supervision(findings: Findings, member: CompiledField, rows: dict[int, Mapping], column: str) -> None:
    key, unlearned = _SUPERVISION[column]
    harm = "every token is learned, the prompt too" if member.field.targets else "the batch has no targets"
    message = (
        f"{column!r} says which tokens to learn, and the recipe does not read it, so {harm}. "
        f"Set targets.{key}: {column}, or drop the column"
    )
    for index, row in rows.items():
        try:
            values = as_array(row[column]) if column in row and row[column] is not None else None
        except SampleError:
            continue
        if values is not None and values.ndim == 1 and (values == unlearned).any():
            findings.add("error" if member.field.targets else "warning", "unread_targets", member.name, index, message)


def _check_chat(findings: Findings, member: CompiledField, rows: dict[int, Mapping], read: set[object]) -> None:
    pictures = "Set chat.images: {}" if member.kind.model_keys else "Name the model's processor, with chat.images: {}"
    remedies = dict.fromkeys(("images", "image"), pictures)
    if member.field.options.chat_options.tools is not False:
        remedies |= dict.fromkeys(("tools", "functions"), "Set chat.tools: {}, or chat.tools: false")
    for column in (column for column in remedies if column not in read):
        message = f"{column!r} does not reach the model. {remedies[column].format(column)}"
        for index, row in rows.items():
            if (value := row.get(column)) is not None and not (isinstance(value, Sized) and len(value) == 0):
                findings.add("warning", "unread_chat_column", member.name, index, message)
