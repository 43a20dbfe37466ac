"""The fallback: each column that no form has given a role becomes a field by its type, or is left out."""

from __future__ import annotations

import contextlib
from collections import defaultdict

import numpy as np

from varlen.errors import SampleError
from varlen.forms import roles as r
from varlen.forms.cells import strings_in
from varlen.inspection.suggest.by_form import awaits_answer, fill
from varlen.inspection.suggest.draft import Draft, FieldDraft
from varlen.inspection.survey import MASK_NAMES, MOST_CLASSES, Column, mostly
from varlen.io.images.volumes import open_volume

# What a column of each type is taken for, and the kind that reads it.
_KINDS = {
    "audio": ("audio", "audio"),
    "clips": ("audio", "audio"),
    "video": ("video", "image"),
    "stack": ("scans", "image"),
    "picture": ("pictures", "picture"),
    "strings": ("words", "text"),
    "ints": ("token ids", "text"),
    "floats": ("numbers", "array"),
    "frames": ("numbers", "array"),
}
_LISTS = ("strings", "ints", "floats", "frames")
_SOUNDS = "audio wav waveform speech mfcc mel fbank spectrogram"
_NOT_TAGS = "lemma head dep misc id"  # what a treebank has for each word beside its tags
_REMARKS = "category categorie topic genre tag score rating"  # beside another target, these are no labels
_MOST_MASK_CLASSES = 64


def assign_by_type(draft: Draft) -> None:
    for column in (each for each in draft.free if each.key == "role" and "assistant" in each.distinct):
        draft.leave_out(column, "each row seems to be one message. Store each chat as a list of messages", doubt=True)
    for mask in draft.of_type("ints"):
        if mask.has_word("attention_mask") or any(mask.word == f"{each.word}_mask" for each in draft.columns):
            padded = "it says that the data is padded already. Strip the padding" if 0 in mask.distinct else ""
            draft.leave_out(mask, padded or "a batch makes its own mask", doubt=bool(padded))
    for column in sorted(draft.of_type(*_KINDS, "images"), key=_rank):
        (_add_list if column.type in _LISTS else _add_media)(draft, column)
    scalars = [each for each in draft.of_type("int", "float", "string") if not each.is_about]
    labels = [each for each in scalars if each.type != "string" or each.is_category]
    if not draft.complete:
        _add_texts(draft, labels)
    _add_labels(draft, [each for each in labels if each in draft.free])
    _learn_the_text_itself(draft)
    _account_for_the_rest(draft)


def _rank(column: Column) -> tuple[object, ...]:
    """The likeliest leaders come first, so that the others can follow them."""
    if column.type not in _LISTS:
        return 0, column.has_word(MASK_NAMES)
    is_sound, is_words = column.has_word(_SOUNDS), column.has_word("token word form input_id")
    return 1, _is_target(column), not is_sound, not is_words, column.type == "ints", -len(column.distinct)


def _is_target(column: Column) -> bool:
    return column.is_label or column.has_word("tgt trg")


def _leaders(draft: Draft, *types: str) -> list[FieldDraft]:
    """The fields that a column may follow."""
    plain = [each for each in draft.fields if each.options.keys().isdisjoint(("follows", "parts", "pair"))]
    inputs = [each for each in plain if not each.is_target or "targets" in each.options]
    return [each for each in inputs if each.columns[0].type in types and not isinstance(each.options.get("key"), dict)]


def _add_media(draft: Draft, column: Column) -> None:
    """Clips of one length are cut together, volumes on one grid are channels, and a mask follows its image."""
    found, kind = _KINDS.get(column.type, _KINDS["stack"])
    leaders = _leaders(draft, "stack", "picture", "images") if column.type in ("stack", "picture") else []
    beside = next((each for each in _leaders(draft, column.type) if column.runs_beside(each.columns[0])), None)
    if leaders and ((classes := _classes(column)) or column.has_word(MASK_NAMES)):
        leader = beside or leaders[0]
        ids = {"dtype": "int64", "pad": {"value": -100}, "classes": classes if classes == [0, 255] else None}
        is_photo = kind == "picture" and not classes and any(each.sizes[1:2] == (3,) for each in column.shapes.values())
        _follow(
            draft, column, leader, found if is_photo else "mask", {"kind": leader.kind, **({} if is_photo else ids)}
        )
    elif beside and kind == "audio":
        segment = {key: beside.options.get(key) for key in ("offset", "duration", "channel")}
        _follow(draft, column, beside, found, {"kind": kind, **segment})
    elif beside and column.type == "stack" and not draft.absent(column) and not draft.absent(beside.columns[0]):
        beside.columns.append(column)
        beside.name, beside.options["key"] = "image", [each.key for each in beside.columns]
        beside.notes[:] = ["These volumes have one grid, so they are stacked as channels."]
        draft.take([column])
    elif column.type != "images":
        draft.add([column], found, {"kind": kind, **draft.listed(column)})
    elif not column.varies and column.longest <= 8:  # a list of channels
        draft.add([column], found, {"kind": kind, "key": [f"{column.key}.{at}" for at in range(column.longest)]})


def _follow(draft: Draft, column: Column, leader: FieldDraft, found: str, options: dict[str, object]) -> None:
    field = draft.add([column], found, {**options, "follows": leader})
    field.notes.append(f"{found.capitalize()}: cut and padded with the field that it follows.")
    if column.type not in _LISTS:  # it runs beside the samples or pixels themselves
        leader.options = {
            key: each for key, each in leader.options.items() if key not in ("mfcc", "processor", "length")
        }
        draft.complete = True


def _classes(column: Column) -> list[int]:
    """The values of the column's first two files, if they are a few class ids."""
    values: set[float] = set()
    for path in list(column.examples.values())[:2]:
        with contextlib.suppress(SampleError):
            values.update(np.unique(open_volume(path, column.media.root).read())[: _MOST_MASK_CLASSES + 1].tolist())
    is_mask = 1 < len(values) <= _MOST_MASK_CLASSES and min(values) == 0 and all(value % 1 == 0 for value in values)
    return sorted(map(int, values)) if is_mask else []


def _add_list(draft: Draft, column: Column) -> None:
    """A value for each step of another field, a label, a target of its own length, or one more input."""
    if column.is_about or (column.parent and draft.complete):
        return
    leaders = _leaders(draft, *_LISTS, "stack", "audio")
    heard = [each for each in leaders if each.kind == "audio"]
    if leader := next((each for each in leaders if column.runs_beside(each.columns[0])), None):
        _add_values_for_steps(draft, column, leader)
    elif (draft.fields or draft.texts()) and _is_label_list(column):
        draft.add([column], "label", {"kind": "label"})
    elif draft.complete or (column.parent and not column.varies):
        return
    elif column.type == "ints" and leaders and (heard or _is_target(column)):
        field = draft.add([column], "transcript" if heard else "target ids", {"kind": "sequence_label"})
        field.overflow = (heard or leaders)[0].overflow = "reject"
    elif column.is_label or (column.type == "strings" and (column.is_prose or draft.texts())):
        return  # such as several texts for each sample, whose use no form tells
    elif column.has_word(_SOUNDS) and column.type != "strings":
        draft.add([column], "audio", {"kind": "audio"})
    else:
        found, kind = _KINDS["floats" if column.media.last else column.type]  # a text field reads no files
        draft.add([column], found, {"kind": kind})


def _add_values_for_steps(draft: Draft, column: Column, leader: FieldDraft) -> None:
    is_index = column.has_word("token_type_id segment_id position_id")
    if is_index or column.type in ("floats", "frames"):
        _follow(
            draft, column, leader, "a value for each step", {"kind": "array", "dtype": "int64" if is_index else None}
        )
    elif column.type == "ints" or (len(column.distinct) <= MOST_CLASSES and not column.has_word(_NOT_TAGS)):
        _follow(draft, column, leader, "tags", {"kind": "sequence_label"})
        leader.overflow = "split" if leader.kind == "text" else leader.overflow
    else:
        draft.leave_out(column, "it has a value for each word, but they are not a small set of tags")


def _is_label_list(column: Column) -> bool:
    """Whether it holds a vector of one size, or the classes that a sample has."""
    lists = [each for each in column.examples.values() if isinstance(each, list | tuple)]
    is_set = len(column.distinct) <= MOST_CLASSES and mostly(len(set(map(str, each))) == len(each) for each in lists)
    if column.type == "strings":
        is_few = len(column.distinct) <= sum(map(len, lists)) / 3 and not column.has_word("token word")
        return is_set and (column.is_label or is_few)
    are_ids = column.type == "ints" and is_set and column.distinct <= set(range(MOST_CLASSES))
    return column.is_label and column.type != "frames" and (are_ids or not column.varies)


def _add_texts(draft: Draft, labels: list[Column]) -> None:
    """One text; or with a label, two that a model reads together."""
    texts = draft.texts()
    if not texts and not draft.fields:  # a few sentences that come again and again
        texts = [each for each in labels if each.type == "string" and not each.is_label][:1]
    elif draft.fields or any(each.is_prose for each in texts):
        texts = [each for each in texts if each.is_prose]
    by_size = sorted(texts, key=lambda each: -each.characters)
    is_labelled = any(each.is_target for each in draft.fields) or any(each.is_label for each in labels)
    if len(texts) > 1 and not is_labelled and not draft.fields:
        if by_size[0].has_word("text content body") and by_size[0].characters > 4 * by_size[1].characters:
            texts = by_size[:1]  # a document, with its title or the like
        else:
            draft.doubts.append(
                f"{' and '.join(repr(each.key) for each in texts[:3])} are texts, and neither their names nor a label "
                "tell what to learn. Rename them to source and target, prompt and completion, or query and positive"
            )
    if len(texts) > 1 and draft.model.name:
        first, second = (each for each in texts if each in by_size[:2])
        fill(draft, "text_pairs", defaultdict(list, {r.TEXT: [first], r.SECOND_TEXT: [second]}))
        for other in by_size[2:]:
            draft.leave_out(other, "a pair has room for two texts. To read them all, list them as parts", doubt=True)
        return
    for column in texts:
        draft.add([column], "text", {"kind": "text"})


def _add_labels(draft: Draft, columns: list[Column]) -> None:
    """The columns that are named like labels. If there is nothing else to learn, any that could be one."""
    chosen = [each for each in columns if each.is_label]
    if draft.complete:
        chosen = [each for each in chosen if not each.has_word(_REMARKS) and "targets" not in draft.fields[0].options]
    elif not chosen and not any(field.is_target for field in draft.fields):
        own = [each for each in columns if not each.parent and not each.has_word("source subset")]  # as in a corpus
        chosen = [each for each in own if each.type != "string" or len(each.distinct) > 1]
    if len(chosen) > 1 and all(each.word != "label" for each in chosen):
        draft.ask("label", chosen)
    for column in chosen:
        field = draft.add([column], "label", {"kind": "label"})
        field.notes += [] if column.is_label else ["Assumed: this is what the model predicts."]


def _learn_the_text_itself(draft: Draft) -> None:
    """A lone text with nothing to predict is for a language model, and a lone prompt for generation."""
    if len(draft.fields) != 1 or len(draft.fields[0].columns) != 1 or draft.fields[0].kind != "text":
        return
    field, (column,) = draft.fields[0], draft.fields[0].columns
    is_text = not draft.complete and column.type in ("string", "ints")
    if column.key is None and column.type == "string" and draft.rows <= 100 and column.longest <= 60:
        draft.doubts.append("the rows are a few short strings, like the names of classes. Give the file of samples")
    if column.word == "prompt" and (awaits_answer(column) or (is_text and draft.model.family == "causal")):
        field.options.pop("targets", None)
        field.options["generate"] = True
        field.notes.append("The prompts have no answers, so nothing is learned. A batch is for model.generate.")
    elif is_text and draft.model.family != "seq2seq" and "optional" not in field.options:
        draft.fields.clear()
        fill(draft, "pretraining", defaultdict(list, {r.IDS if column.type == "ints" else r.TEXT: [column]}))
        draft.fields[0].overflow, draft.complete = "split", False
        draft.notes.append("Assumed: with no label in the data, the text itself is learned. If not, remove targets.")


def _account_for_the_rest(draft: Draft) -> None:
    """Facts about a sample are passed through. What looks like the data's point, and is not used, is a doubt."""
    used = [column for field in draft.fields for column in field.columns]
    opened = {each for each in draft.columns if any(str(inner.key).startswith(f"{each.key}.") for inner in used)}
    has_media = any(column.type in ("audio", "picture", "stack", "video") for column in used)
    for column in list(draft.free):
        twins = [each for each in used if min(column.characters, each.characters) > 10]
        twin = next((each for each in twins if column.is_in(each) or each.is_in(column)), None)
        if column in opened or (column.parent and column.parent not in opened) or column.key == "chat_template_kwargs":
            draft.take([column])  # it is reported with its mapping or by its own values, or a chat reads it
        elif column.type == "unreadable" and not (column.is_about and has_media) and not column.parent:
            cause = column.media.fault or "it names files that no reader opens"
            draft.leave_out(column, cause.replace("root=", "root= (--root)"), doubt=not has_media)
        elif twin:
            draft.leave_out(column, f"its text is in {twin.key!r} too")
        elif not column.is_about and _matters(draft, column, sum(each.characters for each in used)):
            remedy = "Write a field for it, or name it with --ignore"
            if column.type == "strings":
                remedy = f"Store a conversation as messages with roles. Of several answers, read the key {column.key}.0"
            draft.leave_out(column, f"no known form of data tells what it is for. {remedy}", doubt=True)
        elif column.parent or draft.model.name or (_is_wordy(column) and not column.is_about):
            draft.leave_out(column, "the job does not need it. To pass it through, add a meta field")
        else:
            draft.add([column], "other", {"kind": "meta"}).notes[:] = ["Passed through. Remove it if it is not needed."]


def _matters(draft: Draft, column: Column, characters_used: float) -> bool:
    """Whether an unused column seems to be what the data is about: by its type, or by its share of the text."""
    if column.type in ("spans", "answers", "images", "pairs", "chat", "message"):
        return True
    has_target = draft.complete or any(field.is_target and "targets" not in field.options for field in draft.fields)
    if column.type in (*_LISTS, "records", "other") and not has_target and not column.parent:
        return True
    return _is_wordy(column) and column.characters > max(characters_used / 4, 20)


def _is_wordy(column: Column) -> bool:
    """Whether the column holds sentences, at any depth."""
    texts = (text for value in column.examples.values() for text in strings_in(value))
    return column.is_prose and not column.is_category if column.distinct else any(" " in text for text in texts)
