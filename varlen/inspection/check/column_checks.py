"""The data's columns against the recipe's keys: what a job needs and no field reads, or reads in the wrong way."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping

from varlen.collate.groups import CompiledField
from varlen.collate.pipeline import Pipeline
from varlen.errors import MissingExtraError
from varlen.inspection.check.base import Check, is_text, is_within, unless_meant
from varlen.inspection.check.report import Findings, Level
from varlen.inspection.chunks import CollatedChunk
from varlen.inspection.suggest import names
from varlen.inspection.suggest.drafts import FieldDraft, RecipeDraft
from varlen.inspection.suggest.jobs import assign_columns
from varlen.inspection.suggest.jobs.recordings import is_too_long_to_say
from varlen.inspection.suggest.model import Model
from varlen.inspection.suggest.survey import ColumnSurvey, Survey
from varlen.kinds import Kind
from varlen.recipe.keys import Each

_SURVEYED = 200  # rows; a later one is added if it is the first to fill a column
_SUGGEST = "varlen suggest writes such a recipe"
_SHORTEST_TEXT = 4  # characters; a column of shorter strings holds codes
# By what `suggest` finds: the parts of a job that need all their columns, and how a recipe reads them.
_REMEDIES = {
    "chat": "Read it in a text field with chat: true",
    "prompt and completion": "List the prompt's columns and then the answer under the parts of one field",
    "preference pairs": "Read the prompt and {each: [CHOSEN, REJECTED]} as the parts of one field",
    "question and passage": "Read both with pair: [QUESTION, PASSAGE]",
    "question and choices": "Read the question with {each: CHOICES} in a pair or in parts",
    "query": "Read it in a text field",
    "passages": "Read it in a text field, with key: {each: COLUMN} for a list",
    "source text": "Read it in a text field",
    "target text": "Read it in a sequence_label field",
    "the answer's start": "Read it in a span field that follows the text",
    "labelled spans": "Read it in a sequence_label field with spans: true that follows the text",
    "several labels": "Read it in a label field with classes and multi: true",
}
_ANSWERED = ("prompt and completion", "target text")
_MESSAGES = ("chat", "message")
_NESTED = ("record", "records")


class ColumnCheck(Check):
    """Finds the data's job as `suggest` does, from the first rows, and asks whether the recipe can do that job."""

    def __init__(self, pipeline: Pipeline, findings: Findings, ignored: Collection[str]) -> None:
        super().__init__(pipeline, findings, ignored)
        members = list(pipeline.fields.values())
        self._survey = Survey(members[0].kind.root)
        self._filled: set[object] = set()
        self._indices: list[int] = []  # of the surveyed rows
        self._members = [each for each in members if each.field.dtype]
        self._passed = [each for each in members if not each.field.dtype]
        self._generates = any(each.field.generate for each in self._members)
        self._learns = any(
            each.kind.holds_labels or not each.kind.sequence or each.field.targets for each in self._members
        )
        self._used: list[ColumnSurvey] = []
        self._has_input = True  # whether it reads a sequence that is more than an id or a name
        self._reported: set[ColumnSurvey] = set()

    def look(self, chunk: CollatedChunk) -> None:
        for index, row in chunk.mappings.items():
            is_early = len(self._indices) < _SURVEYED
            if not is_early and row.keys() <= self._filled:
                continue
            filled = {key for key in row.keys() - self._filled if not _is_empty(row[key])}
            if is_early or (filled and len(self._indices) < 2 * _SURVEYED):
                self._filled |= filled
                with contextlib.suppress(MissingExtraError):  # for media that the recipe does not read
                    self._survey.add(row)
                    self._indices.append(index)

    def finish(self) -> None:
        if not self._indices:
            return
        draft = RecipeDraft(self._survey, Model(), tabular=False)
        assign_columns(draft)
        self._used = [column for column in draft.columns if self._readers(column)]
        about = [column for column in self._used if column.is_about and column.form == "string" and not column.is_prose]
        reads_about = [
            member for column in about for member in self._readers(column) if len(member.field.input_keys) == 1
        ]
        self._has_input = any(each.kind.sequence and each not in reads_about for each in self._members)
        lists = [each for each in draft.columns if each.form == "records" and each.longest > 1 and not self._has_input]
        for column in filter(self._is_unused, [*draft.doubted, *lists]):
            self._check_not_understood(column)
        for field in draft.fields:
            self._check_lists(field)
            self._check_answers(field)
            for column in filter(self._is_unused, field.columns):
                self._check_unused(field, column)
        self._check_transcripts(draft)

    def _readers(self, column: ColumnSurvey, members: list[CompiledField] | None = None) -> list[CompiledField]:
        """The fields that read the column, something inside it, or the mapping around it."""
        return [
            member
            for member in (self._members if members is None else members)
            if any(is_within(key, column.key) or is_within(column.key, key) for key in member.field.input_keys)
        ]

    def _is_unused(self, column: ColumnSurvey) -> bool:
        if column in self._used or self.is_ignored(column.key) or self._reported.intersection(column.ancestors):
            return False
        whole = [other for other in self._used if other.form not in _NESTED and other.characters >= column.characters]
        return not any(map(column.repeats, whole))

    def _check_unused(self, field: FieldDraft, column: ColumnSurvey) -> None:
        if column.key in (field.options.get("offset"), field.options.get("duration")) or _is_setting(column):
            return  # other checks look at these row by row
        if field.found in _REMEDIES:
            if level := self._level_in_job(field, column):
                self._unused(level, column, field.found, _REMEDIES[field.found])
        elif field.kind not in ("meta", "label") and self._readers(column, self._passed):
            remedy = f"Read it in a field of the kind {field.kind}"
            if not self._has_input and (column.form != "string" or column.is_prose):
                self._unused("error", column, field.found, remedy)
            elif field.kind in ("audio", "image") and not field.is_target:
                self._unused("warning", column, field.found, remedy)

    def _level_in_job(self, field: FieldDraft, column: ColumnSurvey) -> Level | None:
        """An error where the recipe can do no job, or does this one wrongly. A warning where it may be for another."""
        if column in _prompts(field) and self._learns_answer(field):
            has_some_prompt = any(each in self._used for each in _prompts(field))
            return "error" if has_some_prompt or column.form in _MESSAGES else "warning"
        if column.form == "string" and column.longest < _SHORTEST_TEXT:
            return None
        if not self._has_input:
            return "error"
        if self._generates and field.is_target and column not in _prompts(field):
            return None
        if self._learns:
            return None if field.found == "several labels" else "warning"
        # An answer is often passed through, to score what a model predicts.
        is_reference = field.kind == "span" or (column.form == "string" and field.found in _ANSWERED)
        is_passed = bool(self._readers(column, self._passed))
        return "error" if is_passed and (column.parent or not is_reference) else "warning"

    def _learns_answer(self, field: FieldDraft) -> bool:
        answers = [each for each in field.columns if each not in _prompts(field) and not _is_setting(each)]
        return any(_is_causal(member) for answer in answers for member in self._readers(answer))

    def _check_not_understood(self, column: ColumnSurvey) -> None:
        """A nested column for which `suggest` has no use either, and that holds more text than all that is read."""
        if column.form in _NESTED and column.characters > sum(each.characters for each in self._used):
            is_passed = bool(self._readers(column, self._passed))
            level: Level = "error" if is_passed and not (self._has_input and self._learns) else "warning"
            message = (
                f"{column.key!r} holds most of the data, and {self._fate(column)}. Read its values by their paths, "
                f"or if it holds the samples, open the file with --rows. {unless_meant(column.key)}"
            )
            self._report(level, "unused_column", column, None, message)

    def _unused(self, level: Level, column: ColumnSurvey, found: str, remedy: str) -> None:
        message = (
            f"{column.key!r} seems to be needed (as {found}), and {self._fate(column)}. {remedy}; {_SUGGEST}. "
            f"{unless_meant(column.key)}"
        )
        self._report(level, "unused_column", column, None, message)

    def _fate(self, column: ColumnSurvey) -> str:
        return "it is only passed through as meta" if self._readers(column, self._passed) else "no field reads it"

    def _check_lists(self, field: FieldDraft) -> None:
        """A text field takes a list of strings as the words of one text."""
        if field.found == "several labels":
            what, remedy = "class names", _REMEDIES[field.found]
        elif field.found in ("passages", "question and choices", "texts"):
            what, remedy = "separate texts", "Say {each: COLUMN} in place of its key, for a row each"
        else:
            return
        for column in (each for each in field.columns if each.form == "strings" and each.longest > 1):
            for member in self._readers(column):
                if _joins(member, column) and not self.pipeline.group_of[member.name].followers:
                    message = (
                        f"{column.key!r} seems to hold {what}, and they are joined as the words of one text. "
                        f"{remedy.replace('COLUMN', str(column.key))}. If they are one text, say --ignore {column.key}"
                    )
                    # Beside a label, they may be the sentences of a document, or its keywords.
                    may_be_input = field.found == "texts" or (field.found == "several labels" and self._learns)
                    level: Level = "warning" if may_be_input else "error"
                    self._report(level, "joined_texts", column, member, message)

    def _check_answers(self, field: FieldDraft) -> None:
        """An answer must be in one row with its prompt, and never with the answer that it competes with."""
        if field.found not in ("prompt and completion", "preference pairs"):
            return
        rivals = [each for each in field.columns if names.CHOSEN(each.word) or names.REJECTED(each.word)]
        for member in self._readers(rivals[0]) if len(rivals) == 2 else ():
            if member.field.parts and not member.field.alternatives and member in self._readers(rivals[1]):
                remedy = f"Say {{each: [{rivals[0].key}, {rivals[1].key}]}} for a row each"
                message = f"{rivals[0].key!r} and {rivals[1].key!r} are joined into one text. {remedy}"
                self._report("error", "joined_texts", rivals[0], member, message)
        prompts = [each for each in _prompts(field) if each in self._used]
        for answer in (each for each in field.columns if each not in _prompts(field) and not _is_setting(each)):
            for member in filter(_is_causal, self._readers(answer)):
                for prompt in prompts:
                    if member not in self._readers(prompt) and not prompt.repeats(answer):
                        message = (
                            f"{answer.key!r} is learned without {prompt.key!r}, which is in another field. "
                            f"{_REMEDIES['prompt and completion']}; {_SUGGEST}. "
                            f"If that is meant, say --ignore {prompt.key}"
                        )
                        self._report("error", "prompt_apart", prompt, member, message)

    def _check_transcripts(self, draft: RecipeDraft) -> None:
        for member in (each for each in self._members if each.field.ctc):
            audio = self.pipeline.fields[member.field.ctc.input]
            clips = [each for each in draft.columns if each.form == "audio" and audio in self._readers(each)]
            seconds = {row: shape.seconds for clip in clips for row, shape in clip.shapes.items()}
            for text in (each for each in draft.columns if each.form == "string" and member in self._readers(each)):
                if is_too_long_to_say(text, seconds):
                    message = (
                        f"{text.key!r} is too long to be spoken in its clip, so it is no transcript. "
                        "Remove ctc, and read it in a text field"
                    )
                    self._report("error", "not_a_transcript", text, member, message)

    def _report(self, level: Level, kind: str, column: ColumnSurvey, member: CompiledField | None, text: str) -> None:
        """Once for a column, at the first row that fills it."""
        if column not in self._reported and not self.is_ignored(column.key):
            self._reported.add(column)
            index = None if column.first_row is None else self._indices[column.first_row]
            self.findings.add(level, kind, member.name if member else None, index, text)


def _prompts(field: FieldDraft) -> list[ColumnSurvey]:
    """The columns that a suggested field reads and does not learn."""
    parts = field.options.get("parts")
    keys = [part["key"] for part in parts if part.get("learn") is False] if isinstance(parts, list) else []
    return [column for column in field.columns if column.key in keys]


def _is_causal(member: CompiledField) -> bool:
    return bool(member.field.targets and member.field.targets.objective == "causal")


def _joins(member: CompiledField, column: ColumnSurvey) -> bool:
    """Whether a built-in kind reads the column's lists as words."""
    plain = [each.key for each in member.reader.inputs if not isinstance(each.key, Each)]
    return is_text(member) and type(member.kind).read is Kind.read and any(is_within(column.key, key) for key in plain)


def _is_setting(column: ColumnSurvey) -> bool:
    """Whether it is a chat's tools or template arguments, or says which ids are learned."""
    is_mask = column.form == "ints" and (column.word == "labels" or names.LOSS_MASK(column.word))
    return bool(names.TOOLS(column.word) or column.word == "chat_template_kwargs" or is_mask)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | Mapping) and not len(value))
