"""`check` finds what is lost on the way to a batch, and what in a recipe has no effect."""

import json
import warnings

import numpy as np
import pytest

from tests.cli import forms
from varlen import check, load_recipe, show

BERT = "google-bert/bert-base-uncased"
TEXT = {"kind": "text", "tokenizer": "bytes"}


def found(recipe, rows, **options):
    return [(each.level, each.kind, each.index) for each in check(recipe, rows, spawn=False, **options).findings]


@pytest.mark.parametrize("length", [{}, {"policy": "split", "max": 4}])
@pytest.mark.parametrize("word", ["", " ", "\u200b"])
def test_a_tag_whose_word_has_no_token(word, length):
    words = {"kind": "text", "tokenizer": BERT, "length": length}
    recipe = {"fields": {"words": words, "tags": {"kind": "sequence_label", "follows": "words"}}}
    rows = [
        {"words": ["a", "big", "cat"], "tags": [1, 2, 3]},
        {"words": ["a", word, "cat"], "tags": [1, -100, 3]},
        {"words": ["a", word, "big", "cat"], "tags": [1, 2, 2, 3]},
    ]
    [finding] = check(recipe, rows, spawn=False).findings
    assert (finding.kind, finding.field, finding.index) == ("word_without_token", "tags", 2)
    assert "word 1 " in finding.message


@pytest.mark.parametrize(
    ("length", "is_lost"),
    [
        ({"source": "outlier", "policy": "crop", "anchor": "head"}, True),
        ({"policy": "split"}, True),
        ({"policy": "split", "overlap": 4}, False),
    ],
)
def test_an_answer_that_no_row_holds_whole(length, is_lost):
    text = {"kind": "text", "tokenizer": BERT, "pair": ["question", "context"], "length": length | {"max": 12}}
    edges = {edge: {"kind": "span", "key": "answers", "follows": "x", "edge": edge} for edge in ("start", "end")}
    sample = {"question": "who", "context": "a b c d e f g h i j k l"}
    rows = [sample | {"answers": {"text": [said], "answer_start": [at]}} for said, at in (("a", 0), ("h i", 14))]
    assert found({"fields": {"x": text, **edges}}, rows) == [("warning", "answer_cut", 1)] * is_lost


def test_a_clip_that_is_cut_beside_its_transcript():
    audio = {"kind": "audio", "length": {"source": "noise", "max": 1000, "anchor": "head"}}
    rows = [{"audio": np.ones(size, np.float32), "text": "ab", "label": 1} for size in (900, 1100)]
    transcript = {"kind": "sequence_label", "tokenizer": "bytes"}
    assert found({"fields": {"audio": audio, "text": transcript}}, rows) == [("warning", "clip_cut", 1)]
    assert found({"fields": {"audio": audio, "label": {"kind": "label"}}}, rows) == []


def test_a_list_of_which_one_item_is_read():
    rows = [{"said": [{"text": "ab"}] * count} for count in (1, 3)]
    recipe = {"fields": {"x": TEXT | {"key": "said.0.text"}}}
    assert found(recipe, rows) == [("warning", "unread_items", 1)]
    assert found(recipe, rows, ignore=["said"]) == []


@pytest.mark.parametrize(
    ("field", "key"),
    [
        ({"kind": "text", "finite": True}, "finite"),
        ({"kind": "audio", "mfcc": {}, "axis": 1}, "axis"),
        ({"kind": "text", "length": {"max": 4000}, "pad": {"to": "max", "multiple_of": 8}}, "multiple_of"),
    ],
)
def test_an_option_without_effect_is_said_once(varlen, write, tmp_path, field, key):
    value = forms.clip(tmp_path, "a.wav", 0.2) if field["kind"] == "audio" else [1, 2]
    data, recipe = write("d.jsonl", [{"x": value, "q": "ab"}] * 3), write("r.yaml", {"fields": {"x": field}})
    result = varlen("check", recipe, data, "--json", "--no-spawn")
    [finding] = json.loads(result.out)["findings"]
    assert (result.code, result.err, finding["kind"], finding["field"]) == (0, "", "no_effect", "x")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loaded = load_recipe(recipe)
    assert key in finding["message"] and found(loaded, data) == [("warning", "no_effect", None)]


FUNCTIONS = """
import numpy as np
transforms = {"x": lambda values: [2 * value for value in values]}
augment = {"x": lambda values, rng: np.where(values > 5, np.nan, values + 1)}
"""


def test_transforms_and_augment_on_the_command_line(varlen, write):
    write("own_functions.py", FUNCTIONS)
    given = write("r.yaml", {"fields": {"x": {"kind": "array"}}}), write("d.jsonl", [{"x": [1, 2]}, {"x": [3]}])
    flags = "--transforms", "own_functions:transforms", "--augment", "own_functions:augment"
    assert varlen("check", *given, "--no-spawn", *flags[2:]).code == 0
    [finding] = json.loads(varlen("check", *given, "--no-spawn", "--json", *flags).out)["findings"]
    assert (finding["kind"], finding["line"]) == ("not_finite", 2)
    assert varlen("show", *given, *flags).code == 0
    wrong = varlen("show", *given, "--augment", "own_functions:np")
    assert (wrong.code, "--augment" in wrong.err) == (2, True)


def test_a_processor_serves_check_and_show():
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained("openai/whisper-tiny")
    recipe, rows = (
        {"fields": {"audio": {"kind": "audio", "outputs": "huggingface"}}},
        [{"audio": np.zeros(16000, np.float32)}],
    )
    expected = processor(rows[0]["audio"], sampling_rate=16000, return_tensors="np")["input_features"]
    assert np.allclose(show(recipe, rows, processor=processor).batch["audio"].numpy(), expected, atol=1e-4)
    assert check(recipe, rows, processor=processor, spawn=False).batches["largest_bytes"] >= expected.nbytes
