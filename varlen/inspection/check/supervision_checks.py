"""Columns that say what a text should learn, or what a chat holds, and that the recipe does not read."""

from __future__ import annotations

from collections.abc import Mapping, Sized

from varlen._util.arrays import as_array
from varlen.collate.groups import CompiledField
from varlen.collate.pipeline import Pipeline
from varlen.errors import SampleError
from varlen.inspection.check.base import FieldCheck, is_text, unless_meant
from varlen.inspection.chunks import CollatedChunk
from varlen.kinds.classes import IGNORED_ID
from varlen.recipe.outputs import labels_cross_samples

# Each column's usual name, with the key that reads it and the value that marks a token as not learned.
_SUPERVISION = {
    "labels": ("given", IGNORED_ID),
    "completion_mask": ("learn", 0),
    "assistant_masks": ("learn", 0),
    "loss_mask": ("learn", 0),
}


class SupervisionCheck(FieldCheck):
    """Looks beside the recipe's first text."""

    @staticmethod
    def applies(member: CompiledField, pipeline: Pipeline) -> bool:
        return [member] == [each for each in pipeline.fields.values() if is_text(each)][:1]

    def look(self, chunk: CollatedChunk) -> None:
        member = self.member
        read = {key for each in self._tensor_fields() for key in _keys_read(each)}
        if member.field.chat:
            self._check_chat(chunk.mappings, read)
        elif _learns_everything(member):
            for column in (each for each in _SUPERVISION if each in chunk.columns and each not in read):
                if not self.is_ignored(column):
                    self._check_supervision(chunk.mappings, chunk.given_by_index(member.name), column)

    def _tensor_fields(self) -> list[CompiledField]:
        return [each for each in self.pipeline.fields.values() if each.field.dtype]

    def _check_supervision(self, rows: dict[int, Mapping], given: dict[int, object], column: str) -> None:
        member = self.member
        key, unlearned = _SUPERVISION[column]
        harm = "every token is learned, the prompt too" if member.field.targets else "the batch has no targets"
        has_labels = any(each.kind.holds_labels or not each.kind.sequence for each in self._tensor_fields())
        targets = member.field.targets
        is_other_job = targets.objective != "causal" if targets else key == "given" or has_labels
        message = (
            f"{column!r} says which tokens to learn, and the recipe does not read it, so {harm}. "
            f"Set targets.{key}: {column}. {unless_meant(column)}"
        )
        for index, row in rows.items():
            try:
                values = as_array(row[column]) if column in row and row[column] is not None else None
            except SampleError:
                continue
            if values is not None and values.ndim == 1 and (values == unlearned).any():
                # Beside a text, the column belongs to the ids that some other tokenizer made.
                fits = isinstance(ids := given[index], Sized) and not isinstance(ids, str) and len(ids) == len(values)
                self.report("error" if fits and not is_other_job else "warning", "unread_targets", index, message)

    def _check_chat(self, rows: dict[int, Mapping], read: set[object]) -> None:
        member = self.member
        pictures = (
            "Set chat.images: {}" if member.kind.model_keys else "Name the model's processor, with chat.images: {}"
        )
        remedies = dict.fromkeys(("images", "image"), pictures)
        if member.field.options.chat_options.tools is not False:
            remedies |= dict.fromkeys(("tools", "functions"), "Set chat.tools: {}, or chat.tools: false")
        for column in (column for column in remedies if column not in read and not self.is_ignored(column)):
            message = f"{column!r} does not reach the model. {remedies[column].format(column)}"
            for index, row in rows.items():
                if (value := row.get(column)) is not None and not (isinstance(value, Sized) and len(value) == 0):
                    self.report("warning", "unread_chat_column", index, message)


class PackedLabelCheck(FieldCheck):
    """Labels that follow packed ids. It is an error where they are those ids, since the model then shifts them."""

    @staticmethod
    def applies(member: CompiledField, pipeline: Pipeline) -> bool:
        return member.name == "labels" and bool(labels_cross_samples(pipeline.recipe))

    def look(self, chunk: CollatedChunk) -> None:
        labels, ids = chunk.array(self.member.name), chunk.array(str(self.member.field.follows))
        are_ids = labels.shape == ids.shape and bool(((labels == ids) | (labels == IGNORED_ID)).all())
        message = str(labels_cross_samples(self.pipeline.recipe))
        self.findings.add_once("error" if are_ids else "warning", "labels_cross_samples", self.member.name, message)


def _keys_read(member: CompiledField) -> set[object]:
    keys: set[object] = set(member.field.input_keys)
    has_no_processor = member.field.chat and not member.kind.model_keys
    return keys - {member.field.options.chat_options.images} if has_no_processor else keys


def _learns_everything(member: CompiledField) -> bool:
    field = member.field
    return not (field.parts or field.pair or field.generate or (field.targets and field.targets.source is not None))
