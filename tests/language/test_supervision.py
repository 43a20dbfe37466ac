"""Loss masks and labels that come with the data."""

import numpy as np
import pytest
import torch

import varlen
from tests.helpers import crop, lists, one

X = -100
SAMPLES = [
    {"x": [5, 6, 7, 8], "mask": [0, 0, 1, 1], "labels": [X, X, 7, 8]},
    {"x": torch.tensor([3, 4, 9]), "mask": np.array([True, True, False]), "labels": torch.tensor([3, 4, X])},
]
both = pytest.mark.parametrize("targets", [{"learn": "mask"}, {"given": "labels"}], ids=str)


@both
@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ({}, [[X, X, 7, 8], [X, 4, X, X]]),
        ({"pad": {"side": "left"}}, [[X, X, 7, 8], [X, X, 4, X]]),
        ({"length": crop(3, anchor="head")}, [[X, X, 7], [X, 4, X]]),
        ({"bos": 1, "eos": 2}, [[X, X, X, 7, 8, 2], [X, 3, 4, X, X, X]]),
        ({"top": {"batching": {"pack": 8}}, "outputs": "huggingface"}, [[X, X, 7, 8, X, 4, X, X]]),
        ({"length": {"policy": "split", "max": 3, "overlap": 1}}, [[X, X, 7], [X, 8, X], [X, 4, X]]),
    ],
    ids=str,
)
def test_they_are_padded_cut_and_packed_as_targets_are(targets, field, expected):
    assert one(targets=targets, **field)(SAMPLES)["labels"].tolist() == expected


@both
def test_they_are_shifted(targets):
    assert lists(one(targets={**targets, "shift": True})(SAMPLES), "labels") == [[X, 7, 8], [4, X]]


@pytest.mark.parametrize(("shift", "expected"), [(False, [[X, 20, 30], [X, 4]]), (True, [[20, 30, X], [4]])])
def test_given_labels_may_differ_from_the_ids(shift, expected):
    collate = one(targets={"given": "labels", "shift": shift}, length=crop(3, anchor="head"))
    batch = collate([([1, 2, 3, 4, 5], [10, 20, 30, X, 50]), ([3, 4], [3, 4])])
    assert lists(batch, "labels") == expected and lists(batch)[0] == [1, 2, 3]


def test_a_mask_gives_what_trls_collator_gives():
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    rows = [{"input_ids": [5, 6, 7, 8], "labels": [X, X, 7, 8]}, {"input_ids": [3, 4], "labels": [X, 4]}]
    field = {"kind": "text", "targets": {"given": "labels"}, "outputs": "huggingface"}
    ours, theirs = (
        varlen.build_collator({"fields": {"input_ids": field}})(rows),
        DataCollatorForLanguageModeling(0)(rows),
    )
    assert {key: value.tolist() for key, value in ours.items()} == {
        key: value.tolist() for key, value in theirs.items()
    }


def test_a_text_takes_a_value_for_each_token_with_or_without_special_tokens(bert):
    collate = one(targets={"learn": "mask"}, options={"tokenizer": bert})
    batch = collate([("a b", [0, 1]), ("a b", [0, 0, 1, 0]), (["a", "unaffable"], [0, 1])])
    assert [bert.decode(row[row != X]) for row in batch["labels"]] == ["b [SEP]", "b", "unaffable [SEP]"]


@pytest.mark.parametrize(
    ("targets", "value", "reason"),
    [
        ({"learn": "y"}, [0, 1], "wrong_shape"),
        ({"learn": "y"}, [0, 1, X], "out_of_range"),
        ({"learn": "y"}, [0, 1, 0.5], "lossy_cast"),
        ({"given": "y"}, [1, 2, -1], "out_of_range"),
        ({"given": "y"}, None, "missing_key"),
        ({"given": "y", "if_none": "raise"}, [1, X, X], "no_targets"),
    ],
)
def test_a_bad_mask_is_named(targets, value, reason):
    with pytest.raises(varlen.SampleError, match="sample 0") as caught:
        one(targets=targets)([{"x": [1, 2, 3], "y": value}])
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    ("field", "key"),
    [
        ({"targets": {"learn": "a", "given": "b"}}, "targets.given"),
        ({"targets": {"given": "b", "objective": "masked"}}, "targets.given"),
        ({"targets": {"learn": "a"}, "generate": True}, "generate"),
        ({"targets": {"learn": "a"}, "length": {"source": "outlier", "policy": "window", "max": 4}}, "targets.if_none"),
    ],
)
def test_what_cannot_go_with_them(field, key):
    with pytest.raises(varlen.RecipeError, match=f"fields.x.{key}: "):
        one(**field)
