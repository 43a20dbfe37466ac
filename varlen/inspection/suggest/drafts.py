"""A recipe in the making: its fields so far, and the columns that none has taken yet."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from varlen.inspection.suggest import names
from varlen.inspection.suggest.model import Model
from varlen.inspection.suggest.survey import MOST_NAMES, ColumnSurvey, Survey
from varlen.inspection.suggest.values import Form

Options = dict[str, object]
TEXT_FORMS: tuple[Form, ...] = ("string", "ints")


@dataclass(eq=False)
class FieldDraft:
    """One field: what was found, and the options that follow from it.

    Attributes:
        overflow: what may happen to a sample that is too long.
            `crop`    it is cropped, and is split where cropping would lose much
            `head`    it is cropped, and never split
            `keep`    everything is needed, so it is split
            `drop`    it cannot be cut, for the reason `whole`
        cut_first: the key of the part that a crop shortens first.
        rows: the most rows that a sample gives.
    """

    name: str
    found: str
    options: Options
    columns: list[ColumnSurvey]
    unit: str = "steps"
    overflow: Literal["crop", "head", "keep", "drop"] = "crop"
    whole: str = ""
    cut_first: object = None
    rows: int = 1
    notes: list[str] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return str(self.options["kind"])

    @property
    def is_target(self) -> bool:
        """Whether a model learns to predict it, or a part of it."""
        learned = self.kind in ("label", "sequence_label", "span") or self.found == "segmentation"
        return learned or "targets" in self.options

    def cut_prompt_first(self, prompts: list[ColumnSurvey], answer: ColumnSurvey) -> None:
        """Where it is the prompt that makes samples long, cropping their end would leave nothing to learn."""
        longest = max(prompts, key=lambda column: column.longest)
        if longest.longest > 3 * answer.longest:
            self.overflow, self.cut_first = "head", longest.key

    def never_cut(self, reason: str) -> None:
        self.overflow, self.whole = "drop", reason


class RecipeDraft:
    """Each job takes its columns from `free`, and adds its fields.

    Attributes:
        left_out: why each column that no field reads was left out.
        doubts: what was not understood.
        doubted: the columns that were left out, and seem to matter.
        complete: whether a job has found both the model's input and what it learns from.
    """

    def __init__(self, survey: Survey, model: Model, tabular: bool) -> None:
        self.rows, self.model, self.tabular = survey.rows, model, tabular
        self.columns = list(survey.columns.values())
        self.free = [column for column in self.columns if column.forms]
        self.fields: list[FieldDraft] = []
        self.left_out = {str(column.key): "it is empty in every row" for column in self.columns if not column.forms}
        self.doubts: list[str] = []
        self.doubted: list[ColumnSurvey] = []
        self.complete = False

    def find_all(self, named: names.NameTest, *forms: Form) -> list[ColumnSurvey]:
        """The free columns of these forms whose name fits."""
        return [each for each in self.free if each.form in forms and named(each.word) and not each.is_partial]

    def find(self, named: names.NameTest, *forms: Form) -> ColumnSurvey | None:
        """The first of them that does not merely tell about the sample."""
        return next((each for each in self.find_all(named, *forms) if not each.is_about), None)

    def texts(self, *forms: Form) -> list[ColumnSurvey]:
        """The free columns that are texts or token ids, and not class names, masks or facts about a sample."""
        found = [each for each in self.find_all(names.ANY, *(forms or ("string",))) if not each.is_about]
        return [
            each
            for each in found
            if (not self.is_category(each) if each.form == "string" else each.varies and not each.names <= {0, 1})
        ]

    def is_category(self, column: ColumnSurvey) -> bool:
        short = column.longest <= 100 and len(column.names) <= MOST_NAMES
        repeats = len(column.names) <= min(column.forms.total() / 2, 100)
        named = names.LABEL(column.word) and (repeats or not names.TARGET(column.word))
        return bool(short and (named or (repeats and not names.TEXT(column.word) and len(self.columns) > 1)))

    def absent(self, column: ColumnSurvey, blank_too: bool = True) -> int:
        """The number of rows without a value."""
        return self.rows - column.forms.total() - column.blank * (not blank_too)

    def name_of(self, column: ColumnSurvey) -> str:
        """A table's header is read in any case, so its plain names are spelt in one way."""
        if not isinstance(column.key, str):
            return "value" if column.key is None else f"item_{column.key}"
        alike = sum(other.word == column.word for other in self.columns)
        if column.parent:
            return column.word if alike == 1 else column.key.replace(".", "_")[-100:]
        name = column.word if self.tabular and alike == 1 and column.word.isidentifier() else column.key
        return name[:100] or "_"  # YAML bounds a key's length

    def add(self, column: ColumnSurvey, found: str, kind: str, unit: str = "steps", /, **options: object) -> FieldDraft:
        """A field that reads one column."""
        draft = self.join(self.name_of(column), found, [column], unit, kind=kind, key=column.key, **options)
        empty_is_value = column.form in ("string", "strings", "ints", "floats", "frames", "spans", "answers")
        if absent := self.absent(column, not empty_is_value or (kind == "label" and "multi" not in options)):
            draft.options["optional"] = True
            draft.notes.append(f"Absent from {absent:,} of the rows. Without optional, varlen check names them.")
        return draft

    def join(self, name: str, found: str, columns: list[ColumnSurvey], unit: str, /, **options: object) -> FieldDraft:
        """A field whose `options` name its columns."""
        self.fields.append(FieldDraft(name, found, options, columns, unit))
        self.take(columns)
        return self.fields[-1]

    def take(self, columns: Iterable[ColumnSurvey]) -> None:
        taken = set(columns)
        self.free = [column for column in self.free if column not in taken]

    def leave_out(self, column: ColumnSurvey, reason: str, doubt: bool = False) -> None:
        """With `doubt`, the column seems to matter, so the file counts as not understood."""
        self.take([column])
        self.left_out[str(column.key)] = reason
        if doubt:
            self.doubted.append(column)
            self.doubts.append(f"{column.key!r} is not used: {reason}")

    def tokenizer_for(self, column: ColumnSurvey) -> Options:
        """Ids need no tokenizer, but the model's own knows the pad id."""
        return {"tokenizer": self.model.tokenizer} if column.form != "ints" or self.model.named else {}

    def unit_of(self, column: ColumnSurvey) -> str:
        return "ids" if column.form == "ints" else self.model.unit
