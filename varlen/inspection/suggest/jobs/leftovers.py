"""The columns that no field reads: which are passed through, which are left out, and which raise a doubt."""

from __future__ import annotations

from varlen.inspection.suggest import names
from varlen.inspection.suggest.drafts import RecipeDraft
from varlen.inspection.suggest.survey import ColumnSurvey
from varlen.inspection.suggest.values import strings_in

_SCALARS = ("int", "float", "string")
_WHAT = {"string": "texts", "record": "mappings", "records": "lists of mappings", "strings": "lists of texts"}


def account_for_the_rest(draft: RecipeDraft) -> None:
    """Facts about a sample are passed through. What looks like the data's point, and is not used, is a doubt."""
    used = [column for field in draft.fields for column in field.columns]
    opened = {outer for column in used for outer in column.ancestors}
    weight = sum(column.characters for column in used)
    has_media = any(field.kind in ("audio", "image") for field in draft.fields)
    for column in list(draft.free):
        if column in opened or (column.parent and column.parent not in opened):
            draft.take([column])  # it is reported with the mapping that holds it, or by its own values
        elif column.form == "unreadable" and not (column.is_about and has_media) and not column.parent:
            cause = column.media.fault or "it names files that no reader opens"
            draft.leave_out(column, cause.replace("root=", "root= (--root)"), doubt=not has_media)
        elif twin := next((each for each in used if _repeats(column, each)), None):
            draft.leave_out(column, f"its text is in {twin.key!r} too")
        elif _matters(draft, column, weight):
            draft.leave_out(column, f"it holds {_WHAT.get(column.form, 'values')} for which no use was found", True)
        elif names.DERIVED(column.word) and column.form == "int":
            draft.leave_out(column, "a batch makes its own lengths")
        elif _is_wordy(draft, column) and not column.is_about:
            draft.leave_out(column, "the job needs no such text. To pass it through, add a meta field")
        elif column.parent or draft.model.named:
            draft.leave_out(column, "it only tells about the sample. To pass it through, add a meta field")
        else:
            draft.add(column, "other", "meta")


def _matters(draft: RecipeDraft, column: ColumnSurvey, weight: float) -> bool:
    """Whether an unused column seems to be what the data is about: by its name, or by its share of the text."""
    if column.is_about or column.form in ("int", "float", "unreadable"):
        return False
    if column.form in ("spans", "answers", "images", "clips") or names.CHOICES(column.word):
        return True
    if column.form == "other" and any(" " in text for each in column.examples.values() for text in strings_in(each)):
        return True  # nested lists of sentences, such as the earlier turns of a conversation
    targeted = names.LABEL(column.word) or names.ANSWER(column.word) or names.SEGMENTATION(column.word)
    learns = draft.complete or any(field.is_target and "targets" not in field.options for field in draft.fields)
    if column.form not in _SCALARS and not learns and not column.parent:
        return bool(targeted) or column.form != "record" or column.characters > weight / 4
    return _is_wordy(draft, column) and column.characters > max(weight / 4, 20)


def _is_wordy(draft: RecipeDraft, column: ColumnSurvey) -> bool:
    """Whether the column holds sentences, at any depth."""
    inside = [each for each in draft.columns if each is column or column in each.ancestors]
    return any(each.form == "chat" or (each.is_prose and not draft.is_category(each)) for each in inside)


def _repeats(column: ColumnSurvey, used: ColumnSurvey) -> bool:
    return column.form != "strings" and column.characters > 10 and column.repeats(used)
