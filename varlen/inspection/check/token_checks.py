"""Faults of ids and labels that the collator lets pass, and what it loses on the way that no statistic counts."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from varlen.inspection.check.report import CheckedRows, Judged, Tally
from varlen.inspection.chunks import FieldRows
from varlen.kinds.classes import IGNORED_ID

_PADDING_RUN = 3  # so many EOS in a row are padding that came with the data


def empty_rows(rows: CheckedRows) -> None:
    if rows.member.leads and not rows.field.optional and not rows.kind.holds_labels:
        message = "it is empty, which attention may turn into NaN. To drop such samples, set length.min: 1"
        rows.flag("warning", "empty", np.equal(rows.layout.place.sizes, 0), message)


def pad_ids(rows: CheckedRows) -> None:
    """The pad id among real ones. Concatenated rows have no padding to confuse it with."""
    pad = rows.kind.pad
    if not rows.kind.tokenized or pad == IGNORED_ID or not (hits := rows.count(rows.array() == pad)).any():
        return
    eos, never = rows.field.option("eos"), "The batch's mask and targets are right, but never make them from the ids"
    is_eos = pad == getattr(rows.member.tokenizer, "eos", None) or (type(eos) is int and pad == eos)
    if is_eos and rows.member.leads and not rows.kind.holds_labels:  # as in many tokenizers: no row is at fault
        harm = "that would hide every EOS, and the model would not learn to stop"
        rows.report("warning", "pad_is_real", None, f"the pad id {pad} is also EOS. {never} (ids != pad): {harm}")
        message = f"it starts or ends with a run of the id {pad}, which the batch takes as real. Strip the padding"
        rows.flag("warning", "padded", _has_run(rows, pad, _PADDING_RUN, (0, -1)), message)
    elif not rows.chunk.pipeline.concat:
        if rows.field.follows:  # special tokens and later sub-tokens get the pad value by design
            hits = np.array([count and pad in value for count, value in zip(hits, rows.column.values)])
        remedy = f"{never} (ids != pad). Padding that is in the data should be stripped"
        if rows.kind.holds_labels:
            remedy = "A loss that ignores it ignores those labels too. Remove pad.value, which then is -100"
        rows.flag("warning", "pad_is_real", hits, f"the pad id {pad} is also a real id here. {remedy}")


def _has_run(rows: CheckedRows, token: float, count: int, ends: tuple[int, ...]) -> list[bool]:
    """For each row, whether it has `count` of this token at one of these ends: 0 is its start, and -1 its end."""
    if not (suspects := rows.count(rows.array() == token) >= count).any():
        return []
    return [
        is_suspect
        and len(row) > 2
        and any(bool(((row[-count:] if end else row[:count]) == token).all()) for end in ends)
        for row, is_suspect in zip(rows.batch.unpad(rows.name), suspects)
    ]


def doubled_special_tokens(rows: CheckedRows) -> None:
    """A text or ids that had their BOS or EOS already, and were given another."""
    tokenizer, added = rows.member.tokenizer, rows.group.special_tokens
    if tokenizer and rows.member.leads:
        for role, token, is_added, end in ("bos", tokenizer.bos, added.head, 0), ("eos", tokenizer.eos, added.tail, -1):
            if is_added and token is not None:
                message = f"it has {role.upper()} twice, since the data has one. Set {role}: false"
                rows.flag("warning", "doubled_special", _has_run(rows, token, 2, (end,)), message)


def unknown_ids(rows: CheckedRows) -> None:
    if not rows.kind.tokenized:
        return
    ids, size = rows.array().astype(np.int64, copy=False), getattr(rows.member.tokenizer, "size", None)
    if (unknown := rows.member.writer.unknown) is not None:
        cause = f"the tokenizer does not know some of the text, which becomes the id {unknown}"
        remedy = "Clean the text, or use a tokenizer that covers it"
        rows.flag("warning", "unknown_tokens", rows.count(ids == unknown), f"{cause}. {remedy}")
    outside = (ids < 0) | (ids >= size) if size else ids < 0
    if rows.field.follows or rows.kind.holds_labels:
        outside &= (ids != IGNORED_ID) & (ids != rows.kind.pad)
    if outside.any():
        known = f"an id outside the tokenizer's 0 to {size - 1}" if size else "a negative id"
        remedy = "Fix the data, or name the tokenizer that made it"
        message = f"it holds {known}, on which an embedding or a loss fails. {remedy}"
        rows.flag("error", "out_of_range", rows.count(outside), message)


def nothing_to_learn(rows: CheckedRows) -> None:
    """Under `concat` a row is not a sample, and any document may add a single token to it."""
    targets = rows.field.output_key("targets")
    is_labels = rows.kind.tokenized and rows.kind.holds_labels and not rows.field.option("ctc")
    if not (targets or is_labels) or rows.chunk.pipeline.concat:
        return
    idle = rows.count(rows.array(targets) != IGNORED_ID) == 0
    idle[list(rows.column.absent)] = False
    subject, remedy = "it", "Give it a target, or set targets.if_none: reject" if targets else "Label it, or remove it"
    if rows.field.length.splits:  # `if_none` judges the whole sample
        subject, remedy = "one of its pieces", "Raise length.max, or crop the sample instead of splitting it"
    message = f"{subject} has nothing to learn, and a batch of such rows has a NaN loss. {remedy}"
    rows.flag("warning", "no_targets", idle, message)


def words_without_tokens(rows: CheckedRows) -> None:
    """A word for which the tokenizer gives no token takes its tag with it."""
    if not (rows.field.follows and rows.kind.sequence and rows.group.leader.kind.tokenized):
        return
    words = FieldRows(rows.chunk, rows.group.name).column
    for at in rows.distinct(range(len(words.marks or ()))):
        marks = words.marks_at(at)
        if marks.word is None or at in rows.column.absent:
            continue
        tokenless = np.setdiff1d(np.arange(marks.words), marks.word).tolist()
        if lost := [word for word in tokenless if np.any(np.asarray(rows.column.values[at][word]) != IGNORED_ID)]:
            message = (
                f"word {lost[0]} of {rows.group.name!r} (counted from 0) has no token, so its value here is lost. It "
                "may be empty, white space or a control character. Remove the word and its value, or replace the word"
            )
            rows.report("warning", "word_without_token", rows.indices[at], message)


def cut_answers(rows: CheckedRows) -> None:
    """An answer that no row holds whole is labelled as if there were none. Its start and its end are one finding."""
    alike = [each for each in rows.group.members if each.in_batch and each.field.key == rows.field.key]
    length = rows.group.leader.field.length
    if alike[:1] != [rows.member] or not length.cuts:
        return
    answers = zip(rows.column.values, rows.batch.steps(rows.group.name))
    is_whole = [np.isin(steps, kept).all() for steps, (_, kept) in answers]
    remedy = "Raise length.overlap" if length.splits else "Set length.policy: split, with an overlap,"
    message = f"no row holds the whole answer, so the sample teaches that there is none. {remedy} in {rows.group.name}"
    rows.flag("warning", "answer_cut", ~np.isin(rows.indices, rows.indices[np.array(is_whole)]), message)


def negative_labels(rows: CheckedRows) -> None:
    """Many data sets write -1 for a sample that has no class."""
    if rows.kind.holds_labels and not rows.kind.sequence and rows.kind.pad == IGNORED_ID and rows.array().ndim == 1:
        labels = rows.array()
        for variant, hits in (0, labels == 0), (-1, labels == -1), ("lower", (labels < -1) & (labels != IGNORED_ID)):
            if len(indices := np.unique(rows.indices[hits])):
                rows.tally(_minus_one_among_classes).add(variant, int(indices[0]), len(indices))


def _minus_one_among_classes(labels: Tally) -> Iterator[Judged]:
    if labels.keys() == {-1, 0}:
        message = (
            "its label is -1, on which cross_entropy fails. If that means no label, remove the sample or write "
            "-100. If it is a class, list the classes, with class_numbers: names"
        )
        yield "warning", "negative_label", -1, message
