"""The data's columns against the recipe's keys. What a loader refuses is in `forms`; these go further."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from varlen.collate.groups import CompiledField
from varlen.collate.pipeline import Pipeline
from varlen.forms import roles as r
from varlen.forms.cells import Level, Role, unless_meant
from varlen.forms.guard import is_within, readers
from varlen.forms.text_rules import is_joined, is_plain_text, learns, numbers_in
from varlen.inspection.check.report import CheckedRows, Findings
from varlen.inspection.survey import MASK_NAMES, Column, Survey, recognise
from varlen.io.tables.rows import fold
from varlen.kinds.lookup import find

_KNOWN_LISTS = {"supervisions", "recording.sources"}  # the table of forms judges these
_CLASS_LISTS = "label class classe category categorie genre topic"


def unread_items(rows: CheckedRows) -> None:
    """A key such as `answers.0.text` reads one item of a list that may have more."""
    lists = {found[1] for key in rows.field.input_keys if (found := re.match(r"(.+?)\.0(\.|$)", str(key)))}
    for path in (each for each in lists - _KNOWN_LISTS if not rows.ignores(each)):
        keys = [str(key) for each in rows.chunk.pipeline.fields.values() for key in each.field.input_keys]
        read = len({key[len(path) :].split(".")[1] for key in keys if key.startswith(f"{path}.")})
        for index, sample in rows.chunk.offered.items():
            if isinstance(items := find(sample, path, None, False), list | tuple) and len(items) > read:
                message = f"{path!r} has {len(items)} items, and the recipe reads {read}. Give each a row of its own"
                rows.report("warning", "unread_items", index, f"{message}. {unless_meant(path)}")


def masks_and_lengths(rows: CheckedRows) -> None:
    """Compares masks and lengths that came with the data to the values that they describe."""
    pipeline = rows.chunk.pipeline
    leaders = [member for member in pipeline.fields.values() if member.leads and not is_joined(member)]
    if rows.member not in leaders:
        return
    stems = [re.escape(fold(f"{name}_")) for name in (rows.name, rows.field.key)] + ([""] if len(leaders) == 1 else [])
    for column in rows.chunk.columns:
        is_own = re.fullmatch(f"({'|'.join(stems)})(mask|lengths?|len)", fold(column)) and not readers(pipeline, column)
        is_attention = fold(column) == "attention_mask" and rows.member is leaders[0] and is_plain_text(rows.member)
        if not (is_own or is_attention) or rows.ignores(column):
            continue
        kind, compare = (
            ("mask_mismatch", _mask_fault) if "mask" in fold(column)[-4:] else ("length_mismatch", _length_fault)
        )
        for index, value in rows.given.items():
            # The length of a string or a file could be in any unit.
            is_list, axis = isinstance(value, list), rows.field.axis
            if (is_list and axis == 0) or (getattr(value, "ndim", 0) > 0 and len(value)):
                fault = compare(rows.beside(index, column), len(value) if is_list else value.shape[axis])
                if fault:
                    rows.report("error", kind, index, f"{column!r} {fault}")


def _mask_fault(mask: object, steps: int) -> str | None:
    flags = numbers_in(mask)
    if len(flags) not in (0, steps):
        return f"has {len(flags)} values, and the data has {steps} steps. Remove it: a batch makes its own mask"
    cause = f"hides {steps - np.count_nonzero(flags)} of {steps} steps, which the batch's mask would call real"
    return None if flags.all() else f"{cause}. Strip the padding from the data"


def _length_fault(length: Any, steps: int) -> str | None:
    if (not isinstance(length, int | float) and getattr(length, "ndim", None) != 0) or length == steps:
        return None
    return f"says {length}, and the data has {steps} steps. Fix it, or strip any padding from the data"


def _is_causal(member: CompiledField) -> bool:
    return getattr(member.targets, "objective", None) == "causal"


class JobCheck:
    """Whether the recipe does the job that the data's form is for. It judges by a survey of the first samples.

    It says nothing about the columns that the recipe ignores, or that are `reported` already.
    """

    def __init__(self, pipeline: Pipeline, survey: Survey, findings: Findings, reported: set[str]) -> None:
        self._pipeline, self._findings = pipeline, findings
        self._settled = [*pipeline.recipe.ignore_columns, *reported]
        self._columns = [each for each in survey.columns.values() if each.types and isinstance(each.key, str)]
        self._members = [member for member in pipeline.fields.values() if member.field.dtype]
        self._read = [each for each in self._columns if self._readers(each) and each.type not in ("record", "records")]

    def run(self) -> None:
        form, found = recognise(self._columns)
        roles = {each: role for role, own in found.items() for each in (own if role.many else own[:1])}
        needed = [*(form.needs.values() if form else ()), r.NEGATIVE]
        answers = (found[r.ANSWER] + found[r.CHOSEN])[:1]
        is_answered = any(_is_causal(each) for own in answers if own.type == "string" for each in self._readers(own))
        for column in self._columns:
            role, is_lost = roles.get(column), column.characters and not any(map(column.is_in, self._read))
            if self._readers(column):
                self._check_joined(column, role)
            elif column.type == "stack" and column.has_word(MASK_NAMES):
                self._check_mask(column)
            elif is_lost and is_answered and role in (r.SYSTEM, r.PROMPT, r.OPENING, r.CONTEXT):
                message = "is a part of the prompt, and the answer is learned without it. Add it to the field's parts"
                self._report("error", "unused_column", column, None, message)
            elif is_lost or role is r.ANSWER_SPAN:
                self._check_unread(column, role if role in needed else None)
        for answer in answers:
            self._check_answer(answer, (found[r.PROMPT] + found[r.OPENING])[:1], found[r.REJECTED][:1])

    def _readers(self, column: Column) -> list[CompiledField]:
        return readers(self._pipeline, column.key)

    def _check_mask(self, column: Column) -> None:
        scans = [each for each in self._members if each.kind.spatial_axes]
        if len(scans) == 1 and not readers(self._pipeline, column.key, meta=True):
            field = f"{column.key}: {{kind: {scans[0].field.kind}, follows: {scans[0].name}, dtype: int64}}"
            message = f"looks like a mask, and no field reads it. To train on it, add the field {field}"
            self._report("warning", "unread_mask", column, scans[0], message)

    def _check_unread(self, column: Column, role: Role | None) -> None:
        """An error where the recipe can do no job. A warning where it may be for prediction, or for another job."""
        is_passed = bool(readers(self._pipeline, column.key, meta=True))
        if column.media.last or any(member.field.option("generate") for member in self._members):
            return
        is_large = column.characters > sum(each.characters for each in self._read) or column.has_word(_CLASS_LISTS)
        is_most = is_large and column.type in ("record", "records", "chat", "strings") and not column.parent
        # An answer is often passed through, to score what a model predicts, and a caption for its own text encoder.
        is_reference = role in (r.ANSWER_SPAN, r.CAPTION) or (role in (r.ANSWER, r.TARGET) and column.type == "string")
        is_useless = is_passed and (role or is_most) and not is_reference and not learns(self._pipeline)
        is_optional = role is None or role.judge or role in (r.LABEL, r.RIGHT_CHOICE, r.URL, r.CRAWL)
        is_code = column.type == "string" and column.characters < 4
        is_for_text = all(each.kind.tokenized for each in self._members if each.kind.sequence)
        if is_useless or (is_for_text and not is_optional and not is_code):
            what = f"the {role.name}" if role else "what the samples are about"
            fate = "it is only passed through as meta" if is_passed else "no field reads it"
            message = f"seems to hold {what}, and {fate}. varlen suggest writes a recipe that uses it"
            self._report("error" if is_useless else "warning", "unused_column", column, None, message)

    def _check_joined(self, column: Column, role: Role | None) -> None:
        """A text field takes a list of strings as the words of one text."""
        is_apart, is_classes = role in (r.POSITIVE, r.NEGATIVE, r.CHOICES), column.has_word(_CLASS_LISTS)
        for member in self._readers(column) if column.type == "strings" and (is_apart or is_classes) else ():
            if column.longest > 1 and is_plain_text(member) and not self._pipeline.group_of[member.name].followers:
                what, remedy = "separate texts", f"Write {{each: {column.key}}} as its key, for a row each"
                if is_classes:
                    what, remedy = "class names", "Read it in a label field with classes and multi: true"
                level: Level = "error" if is_apart or not learns(self._pipeline) else "warning"
                message = f"seems to hold {what}, which are joined as the words of one text. {remedy}"
                self._report(level, "joined_texts", column, member, message)

    def _check_answer(self, answer: Column, prompts: list[Column], rivals: list[Column]) -> None:
        """An answer must be in one row with its prompt, and never with the answer that it competes with."""
        for member in self._readers(answer):
            for rival in (each for each in rivals if member in self._readers(each) and not member.field.alternatives):
                remedy = f"Write {{each: [{answer.key}, {rival.key}]}}, for a row each"
                self._report("error", "joined_texts", rival, member, f"is joined to {answer.key!r}. {remedy}")
            for prompt in prompts if _is_causal(member) else ():
                if self._readers(prompt) and member not in self._readers(prompt) and not prompt.is_in(answer):
                    cause = f"is in another field than {answer.key!r}, which is therefore learned without it"
                    self._report("error", "prompt_apart", prompt, member, f"{cause}. List both as parts of one field")

    def _report(self, level: Level, kind: str, column: Column, member: CompiledField | None, message: str) -> None:
        """`message` continues "the column 'prompt' ..."."""
        if not is_within(column.key, self._settled):
            message = f"the column {column.key!r} {message}. {unless_meant(column.key)}"
            self._findings.add(level, kind, member.name if member else None, min(column.shapes), message)
