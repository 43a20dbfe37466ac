"""`check` refuses a recipe that misses the point of its data, and lets a sound one pass."""

import json
import random

import numpy as np
import pytest

from tests.cli import forms
from varlen import check

IDS = {"kind": "text"}
TEXT = {"kind": "text", "tokenizer": "bytes"}
CHAT = {"kind": "text", "tokenizer": "bytes_chat", "chat": True, "targets": {}}
TARGET = {"kind": "sequence_label", "tokenizer": "bytes"}
META, LABEL, AUDIO = {"kind": "meta"}, {"kind": "label"}, {"kind": "audio"}
SEGMENT = AUDIO | {"offset": "offset", "duration": "duration"}


def learned(*keys):
    """A text of these parts, of which the last is learned."""
    parts = [*({"key": key, "learn": False} for key in keys[:-1]), {"key": keys[-1]}]
    return {"x": TEXT | {"parts": parts, "targets": {}}}


# The form of the file, the recipe's fields, and a finding's level, its kind and a column that it names.
USELESS = [
    ("sharegpt", {"id": TEXT, "conversations": META}, "error unused_column conversations"),
    ("sharegpt", {"id": META, "conversations": META}, "error unused_column conversations"),
    ("openai_tools", {"messages": CHAT | {"chat": {"tools": "other"}}}, "error unread_chat_column tools"),
    ("message_lists", {"prompt": META, "completion": META}, "error unused_column completion"),
    ("message_lists", {"completion": CHAT}, "error unused_column prompt"),
    ("alpaca", learned("instruction", "output"), "error unused_column input"),
    ("alpaca", learned("instruction", "output") | {"input": META | {"optional": True}}, "error unused_column input"),
    ("alpaca", {"instruction": TEXT, "output": TEXT | {"targets": {}}}, "error prompt_apart instruction"),
    ("preference_texts", learned("prompt", "chosen", "rejected"), "error joined_texts rejected"),
    ("preference_texts", {"prompt": TEXT, "chosen": META, "rejected": META}, "error unused_column chosen"),
    ("preference_texts", learned("prompt", "chosen"), "warning unused_column rejected"),
    ("preference_chats", {"prompt": TEXT, "chosen": META, "rejected": META}, "error unused_column chosen"),
    ("negatives", {"query": TEXT, "positive": TEXT, "negatives": TEXT}, "error wrong_type each"),
    ("negatives", {"query": TEXT, "positive": TEXT, "negatives": META}, "error unused_column negatives"),
    ("negatives", {"query": TEXT, "positive": TEXT}, "error unused_column negatives"),
    ("completion_mask", {"input_ids": IDS | {"targets": {}}}, "error unread_targets completion_mask"),
    ("completion_mask", {"input_ids": IDS, "completion_mask": META}, "warning unread_targets completion_mask"),
    ("ready_labels", {"input_ids": IDS | {"targets": {}}}, "error unread_targets labels"),
    ("translation", {"id": TEXT, "translation": META}, "error unused_column translation.ro"),
    ("translation", {"x": TEXT | {"key": "translation.en"}, "translation": META}, "error unused_column translation.ro"),
    ("nemo", {"audio_filepath": AUDIO, "offset": META, "text": TARGET}, "error ignored_offset offset"),
    ("lhotse_cuts", {"id": TEXT, "recording": META, "supervisions": META}, "error unused_column recording"),
    ("lhotse_cuts", {"x": AUDIO | {"key": "recording.sources.0.source"}}, "error ignored_offset start"),
    ("decathlon", {"name": TEXT, "training": META}, "error unused_column training"),
    ("decathlon", {"image": {"kind": "image"}}, "warning unread_mask label"),
    ("class_lists", {"text": TEXT, "genres": TEXT}, "error joined_texts genres"),
    ("class_lists", {"text": TEXT, "genres": META}, "error unused_column genres"),
    ("report_and_clip", {"recording": AUDIO, "text": TARGET | {"ctc": {"input": "recording"}}},
     "error not_a_transcript text"),
    ("squad_flat", {"question": TEXT, "context": TEXT, "answers": META}, "warning unused_column answers"),
    ("multiple_choice", {"question": TEXT, "choices": TEXT, "answer": LABEL}, "error wrong_type each"),
]  # fmt: skip

# Recipes that leave columns unused, or read them in their own way, and do a job all the same.
SOUND = [
    ("alpaca", {"text": TEXT | {"targets": {}}}),
    ("alpaca", {"output": TEXT | {"targets": {"objective": "masked", "mask_id": 3}}}),
    ("alpaca", {"instruction": TEXT, "output": META}),
    ("preference_texts", {"prompt": TEXT}),
    ("preference_texts", {"prompt": TEXT, "chosen": TEXT, "rejected": TEXT}),
    ("preference_texts", learned("prompt", "chosen")),
    ("preference_chats", {"chosen": CHAT}),
    ("negatives", {"query": TEXT}),
    ("summaries", {"article": TEXT | {"targets": {}}}),
    ("summaries", {"article": TEXT, "id": META}),
    ("translation", {"ro": TEXT | {"key": "translation.ro", "targets": {}}}),
    ("squad_flat", {"context": TEXT | {"targets": {}}}),
    ("squad_flat", {"question": TEXT, "context": TEXT, "id": META}),
    ("class_lists", {"text": TEXT}),
    ("class_lists", {"genres": TEXT, "text": TARGET}),
    ("ready_labels", {"input_ids": IDS}),
    ("completion_mask", {"input_ids": IDS, "completion_mask": {"kind": "array", "follows": "input_ids"}}),
    ("ready_labels", {"input_ids": IDS, "labels": {"kind": "sequence_label", "follows": "input_ids"}}),
    ("nemo", {"audio_filepath": SEGMENT, "text": META}),
    ("nemo", {"text": TEXT | {"targets": {}}}),
    ("report_and_clip", {"recording": AUDIO, "diagnosis": LABEL}),
    ("conll", {"tokens": TEXT}),
]


def checked(varlen, write, path, fields, *flags):
    result = varlen("check", write("r.yaml", {"fields": fields}), path, "--json", "--no-spawn", *flags)
    assert result.code < 2, result.err
    return result.code, json.loads(result.out)["findings"]


@pytest.mark.parametrize(("form", "fields", "expected"), USELESS, ids=[f"{each[0]}: {each[2]}" for each in USELESS])
def test_a_recipe_that_misses_the_point_is_found(varlen, write, tmp_path, form, fields, expected):
    level, kind, column = expected.split()
    code, findings = checked(varlen, write, forms.FORMS[form](tmp_path), fields)
    found = [(each["level"], each["kind"]) for each in findings if column in each["message"]]
    assert (code, (level, kind) in found) == (int(level == "error"), True), findings


@pytest.mark.parametrize(("form", "fields"), SOUND, ids=[f"{form}: {', '.join(fields)}" for form, fields in SOUND])
def test_a_recipe_for_another_job_passes(tmp_path, form, fields):
    report = check({"fields": fields}, forms.FORMS[form](tmp_path), spawn=False)
    assert report.ok, report.findings


@pytest.mark.parametrize(
    ("form", "fields", "columns"),
    [
        ("alpaca", learned("instruction", "output"), "input"),
        ("nemo", {"audio_filepath": AUDIO, "text": TARGET}, "offset,duration"),
        ("completion_mask", {"input_ids": IDS | {"targets": {}}}, "completion_mask"),
        ("class_lists", {"text": TEXT, "genres": TEXT | {"optional": True}}, "genres"),
        ("translation", {"id": TEXT, "translation": META}, "translation"),
        ("decathlon", {"image": {"kind": "image"}}, "label"),
    ],
)
def test_a_column_that_is_ignored_on_purpose_is_not_reported(varlen, write, tmp_path, form, fields, columns):
    path = forms.FORMS[form](tmp_path)
    assert f"ignore_columns: [{columns.split(',')[0]}]" in checked(varlen, write, path, fields)[1][0]["message"]
    assert checked(varlen, write, path, fields, "--ignore", columns) == (0, [])


def test_a_caption_may_be_passed_through(tmp_path):
    rows = [{"image": forms.picture(tmp_path, "a.png", 0), "text": forms.text()} for _ in range(2)]
    assert check("diffusion_buckets", rows, root=tmp_path, spawn=False).findings == []


def test_a_loss_mask_for_other_ids_is_only_a_warning():
    rows = [{"text": "a cat", "input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}]
    [found] = check({"fields": {"text": TEXT | {"targets": {}}}}, rows, spawn=False).findings
    assert (found.level, found.kind) == ("warning", "unread_targets")


def test_a_column_that_only_a_late_row_fills_is_found_at_that_row():
    rows = [{"instruction": f"Say {at}.", "input": "", "output": f"It is {at}."} for at in range(900)]
    rows[700]["input"] = "In French, please."
    [found] = check({"fields": learned("instruction", "output")}, rows, spawn=False).findings
    assert (found.level, found.kind, found.index) == ("error", "unused_column", 700)


ODD_VALUES = [
    None, "", "a cat runs far", "B", 2, 0.5, [], [0, 1], ["a b", "c"], [1, "a", None], b"ab", np.zeros((2, 2, 2)),
    [{"role": "user", "content": "hi there"}], {"text": ["a"], "answer_start": [0]}, {"text": 3, "answer_start": None},
    [{"start": 0, "end": 1, "label": "A"}, None], [[0, 1, "A"], 5], [{"text": "a", "answer_start": 0}, {}],
]  # fmt: skip
NAMES = ["prompt", "answers", "chosen", "rejected", "label", "labels", "tags", "image", "mask", "choices", "messages"]


def test_no_mix_of_values_in_an_unused_column_stops_the_check():
    draw = random.Random(0)
    for _ in range(100):
        usual = dict(zip(draw.sample(NAMES, 3), draw.choices(ODD_VALUES, k=3)), x="a cat runs")
        rows = [usual, usual, usual | {name: draw.choice(ODD_VALUES) for name in usual if name != "x"}]
        report = check({"fields": {"x": TEXT}}, rows, spawn=False)
        assert (report.ok, report.samples) == (True, 3), rows
