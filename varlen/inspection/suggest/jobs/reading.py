"""Texts that a model reads and judges: questions on a passage, spans, multiple choice and retrieval."""

from __future__ import annotations

import re
from collections.abc import Mapping

from varlen.inspection.suggest import names
from varlen.inspection.suggest.drafts import Options, RecipeDraft
from varlen.inspection.suggest.survey import ColumnSurvey, mostly
from varlen.inspection.suggest.values import strings_in

_NUMBERED = re.compile(r"(.*?)_?([0-9]|(?<![a-z])[a-e]|(?<=op)[a-e])").fullmatch


def paired(draft: RecipeDraft, first: ColumnSurvey, second: object) -> Options:
    """Two texts as one row. Only an encoder's tokenizer has tokens of its own to put between them."""
    if draft.model.family == "encoder":
        return {"pair": [first.key, second]}
    return {"parts": [{"key": first.key, "template": "{}\n"}, {"key": second}]}


def question_answering(draft: RecipeDraft) -> None:
    """Answers that are stretches of a passage, as in SQuAD."""
    answers = draft.find(names.ANY, "answers")
    texts = [each for each in draft.find_all(names.ANY, "string") if not each.is_about]
    passage = answers and next((each for each in texts if _holds_answers(each, answers)), None)
    questions = sorted((each for each in texts if each is not passage), key=_least_like_a_question)
    if not answers or not passage or not questions:
        return
    options = {"kind": "text", **draft.tokenizer_for(passage), "pair": [questions[0].key, passage.key]}
    field = draft.join("question_passage", "question and passage", [questions[0], passage], draft.model.unit, **options)
    field.overflow, draft.complete = "keep", True
    for edge in "start", "end":
        draft.add(answers, f"the answer's {edge}", "span", follows=field.name, edge=edge).name = f"{edge}_positions"


def _least_like_a_question(column: ColumnSurvey) -> tuple[bool, int]:
    return not names.PROMPT(column.word), -sum(str(name).endswith(("?", "？")) for name in column.names)


def _holds_answers(passage: ColumnSurvey, answers: ColumnSurvey) -> bool:
    outcomes = []
    for text, value in passage.beside(answers):
        answer = value[0] if isinstance(value, list | tuple) and value else value
        if isinstance(answer, Mapping) and (quoted := next(strings_in(answer.get("text")), "")):
            outcomes.append(quoted in str(text))
    return mostly(outcomes)


def labelled_spans(draft: RecipeDraft) -> None:
    """Entities as ranges of characters."""
    spans, texts = draft.find(names.ANY, "spans"), sorted(draft.texts(), key=lambda each: -each.characters)
    if spans and texts:
        field = draft.add(texts[0], "text", "text", draft.model.unit, **draft.tokenizer_for(texts[0]))
        field.overflow, draft.complete = "keep", True
        tags = ["O", *(f"{place}-{label}" for label in sorted(map(str, spans.names)) for place in "BI")]
        draft.add(spans, "labelled spans", "sequence_label", follows=field.name, spans=True, classes=tags)


def multiple_choice(draft: RecipeDraft) -> None:
    """A question, its choices as a list or in numbered columns, and the place or letter of the right one."""
    for columns in _choice_columns(draft):
        count = columns[0].longest if len(columns) == 1 else len(columns)
        answer = next((each for each in draft.free if _picks_one_of(each, count)), None)
        texts = [each for each in draft.texts() if each not in columns and each is not answer]
        if answer is None or not texts:
            continue
        question = min(texts, key=lambda each: (not names.PROMPT(each.word), -each.characters))
        passage = next((each for each in texts if each is not question and names.CONTEXT(each.word)), None)
        each = {"each": columns[0].key if len(columns) == 1 else [column.key for column in columns]}
        source = paired(draft, question, each)
        if passage and not passage.repeats(question):
            source = {
                "parts": [*({"key": text.key, "template": "{}\n"} for text in (passage, question)), {"key": each}]
            }
            columns = [*columns, passage]
        options = {"kind": "text", **draft.tokenizer_for(question), **source}
        field = draft.join("choices", "question and choices", [question, *columns], draft.model.unit, **options)
        field.rows, field.overflow, draft.complete = count, "head", True
        if "parts" in source:
            field.cut_first = passage.key if passage and passage in columns else question.key
        order = "sample by sample" if isinstance(each["each"], str) else "choice by choice"
        field.notes.append(f"A row for each choice, {order}. Reshape them for a multiple-choice model.")
        numbered = answer.form == "int" and 0 in answer.names
        classes = {} if numbered else {"classes": sorted(map(str, answer.names)), "class_numbers": "names"}
        draft.add(answer, "right choice", "label", **classes)
        return


def _choice_columns(draft: RecipeDraft) -> list[list[ColumnSurvey]]:
    groups: dict[str, list[ColumnSurvey]] = {}
    for column in draft.find_all(names.ANY, "string"):
        if numbered := _NUMBERED(column.word):
            groups.setdefault(numbered[1], []).append(column)
    lists = [
        [each]
        for each in draft.find_all(names.ANY, "strings")
        if names.CHOICES(each.word)
        or (each.parent and names.CHOICES(each.parent.word) and not names.LABEL(each.word))
        or (each.is_prose and not each.varies)
    ]
    return lists + [each for each in groups.values() if len(each) > 2 or (each[1:] and names.CHOICES(each[0].word))]


def _picks_one_of(column: ColumnSurvey, count: int) -> bool:
    named = names.LABEL(column.word) or names.ANSWER(column.word) or re.search("correct|gold|cop", column.word)
    places = {*range(count + 1), *map(str, range(count + 1))}
    letters = {*"ABCDEFGHIJ"[:count], *"abcdefghij"[:count]}
    return bool(named) and column.form in ("int", "string") and (column.names <= places or column.names <= letters)


def retrieval(draft: RecipeDraft) -> None:
    """A query with passages that fit it and passages that do not. Each is encoded by itself."""
    passages = [each for each in draft.find_all(names.CANDIDATE, "string", "strings") if not each.is_about]
    answers = [each for each in draft.texts() if names.ANSWER(each.word) and each not in passages]
    unlabelled = not answers and not draft.find(names.LABEL, "int", "float", "string")
    contrasted = any(names.RETRIEVED(each.word) and not _is_tags(each) for each in passages)
    if not contrasted and not (passages and unlabelled and draft.find(names.QUERY, "string")):
        return
    passages += answers
    others = [each for each in draft.find_all(names.ANY, "string") if each not in passages and not each.is_about]
    if not others:
        return
    query = min(others, key=lambda each: (not names.QUERY(each.word), not names.PROMPT(each.word), not each.is_prose))
    for column in query, *passages:
        add_text(draft, column, "query" if column is query else "passages")
        draft.fields[-1].overflow = "head"
    draft.complete = True


def _is_tags(column: ColumnSurvey) -> bool:
    return column.form == "strings" and not column.is_prose and len(column.names) < 50 and "neg" not in column.word


def add_text(draft: RecipeDraft, column: ColumnSurvey, found: str) -> None:
    """A text field; for a list of texts, one with a row for each."""
    field = draft.add(column, found, "text", draft.model.unit, **draft.tokenizer_for(column))
    if column.form == "strings":
        field.options["key"], field.rows, field.overflow = {"each": column.key}, column.longest, "head"
        field.notes.append("A row for each text of the list. The field's counts say how many a sample has.")
