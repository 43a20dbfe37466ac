"""Offsets, and followers that are given as spans of characters."""

import numpy as np
import pytest

import varlen
from tests.helpers import assert_names, lists, many, one, pretrained

TEXT = "Ada met Bob Ross in Zürich"
BIO = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
BERT = "google-bert/bert-base-cased"


def answers(**text):
    return many(x={"kind": "text", "tokenizer": "bytes", **text}, answer={"kind": "span", "follows": "x"})


def tagger(classes=BIO, **text):
    tags = {"kind": "sequence_label", "follows": "x", "spans": True, "classes": classes}
    return many(x={"kind": "text", "tokenizer": BERT, **text}, tags=tags)


@pytest.mark.parametrize("name", [BERT, "FacebookAI/roberta-base", "google-t5/t5-small"])
def test_offsets_are_the_tokenizers_own(name):
    tokenizer, texts = pretrained(name), [TEXT, "用户 🙂 ok", ""]
    for field, samples, arguments in (({}, texts, [texts]), ({"pair": [0, 1]}, [("Who?", TEXT)], [["Who?"], [TEXT]])):
        batch = one(**field, outputs={"offsets": "offsets"}, options={"tokenizer": tokenizer})(samples)
        expected = tokenizer(*arguments, return_offsets_mapping=True, padding=True, return_tensors="pt")
        assert batch["offsets"].tolist() == expected["offset_mapping"].tolist()


def test_offsets_of_bytes_count_characters_and_leave_templates_out():
    parts = [{"key": 0, "template": "<{}>"}, {"template": "-"}, {"key": 1}]
    batch = one(parts=parts, tokenizer="bytes", eos=True, outputs={"offsets": "offsets"})([("üb", "c")])
    assert lists(batch, "offsets") == [[[0, 0], [0, 1], [0, 1], [1, 2], [0, 0], [0, 0], [0, 1], [0, 0]]]


@pytest.mark.parametrize(
    "answer",
    [
        {"text": ["Bob", "Ross"], "answer_start": [8, 12]},
        {"text": np.array(["Bob"]), "answer_start": np.array([8])},
        [{"text": "Bob", "answer_start": 8}],
        {"start": 8, "end": 11},
        [8, 11],
        {"text": ["Bob"], "answer_start": [8.0]},
        [8.0, 11.0],
    ],
)
def test_an_answer_in_any_form_becomes_its_first_and_last_token(answer):
    assert answers(bos=True)([{"x": TEXT, "answer": answer}])["answer"].tolist() == [[9, 11]]


def test_a_row_without_the_whole_answer_points_at_its_first_token():
    collate = answers(pair=["q", "c"], length={"policy": "split", "max": 6, "overlap": 2}, pad={"side": "left"})
    none = {"text": [], "answer_start": []}
    batch = collate([{"q": "?", "c": "abcdefghi", "answer": [4, 7]}, {"q": "?", "c": "ab", "answer": none}])
    assert [bytes(row) for row in lists(batch)] == [b"?abcde", b"?defgh", b"?ghi", b"?ab"]
    assert batch["answer"].tolist() == [[0, 0], [2, 4], [2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (BIO, "B-PER O B-PER I-PER O B-LOC"),
        (["O", "PER", "LOC"], "PER O PER PER O LOC"),
        ([*BIO, "E-PER", "S-PER", "S-LOC"], "S-PER O B-PER E-PER O S-LOC"),
    ],
)
def test_labelled_spans_become_a_tag_for_each_token(classes, expected):
    spans = [[0, 3, "PER"], {"start": 20, "end": 26, "label": "LOC"}, (8, 16, "PER")]
    [tags] = lists(tagger(classes)([{"x": TEXT, "tags": spans}]), "tags")
    assert tags == [-100, *map(classes.index, expected.split()), -100]


def test_tags_lie_in_the_second_text_of_a_pair_and_split_with_it():
    collate = tagger(pair=["q", "c"], length={"policy": "split", "max": 7})
    batch = collate([{"q": "Who", "c": TEXT, "tags": [[8, 16, "PER"]]}])
    assert lists(batch, "tags") == [[-100, -100, -100, 0, 0, 1, -100], [-100, -100, -100, 2, 0, 0, -100]]


@pytest.mark.parametrize(
    ("spans", "reason", "facts"),
    [
        ([[20, 27, "LOC"]], "out_of_range", ["20 to 27", "26 characters"]),
        ([[-1, 3, "PER"]], "out_of_range", ["-1 to 3"]),
        ([[3, 4, "PER"]], "out_of_range", ["3 to 4", "white space"]),
        ([{"start": 1, "text": "Ada", "label": "PER"}], "invalid", ["'Ada'", "'da '"]),
        ([[8, 16, "PER"], [12, 16, "LOC"]], "invalid", ["12 to 16", "shares a token"]),
        ([[0, 3, "ORG"]], "unknown_symbol", ["'ORG'"]),
        ([[0, 3]], "wrong_type", ["label"]),
        ([[0, 2.5, "PER"]], "wrong_type", ["2.5"]),
        ("Ada", "wrong_type", ["[start, end]"]),
    ],
)
def test_a_bad_span_is_an_error(spans, reason, facts):
    with pytest.raises(varlen.SampleError) as caught:
        tagger()([{"x": TEXT, "tags": spans}])
    assert (caught.value.reason, caught.value.field) == (reason, "tags")
    assert_names(caught.value, *facts)


def test_spans_need_a_string():
    with pytest.raises(varlen.SampleError, match=r"field 'x'.*string"):
        answers()([{"x": [1, 2], "answer": [0, 1]}])
    with pytest.raises(varlen.RecipeError, match=r"fields\.answer\.follows.*parts"):
        answers(parts=[{"key": "a"}])
    with pytest.raises(varlen.RecipeError, match=r"fields\.x\.follows: is missing"):
        one("span")
