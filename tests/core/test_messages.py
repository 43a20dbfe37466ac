"""What a user is told: the field, the sample, the reason, the numbers, and the key that mends it."""

import numpy as np
import pytest

import varlen
from tests.helpers import assert_names, crop, many, one
from varlen.collate.pipeline import Pipeline

FIVE = [1, 2, 3, 4, 5]
OUTLIER = {"source": "outlier", "max": 4}
PARTS = [{"key": 0, "learn": False}, {"key": 1}]
CTC = {"kind": "sequence_label", "ctc": {"input": "f", "subsampling": 2}}


@pytest.mark.parametrize(
    ("collate", "sample", "reason", "facts"),
    [
        (lambda: one(length={"max": 4}), FIVE, "too_long", ["5 steps", "length.max, 4", "source: noise"]),
        (lambda: one(length=OUTLIER, options={"train": False}), FIVE, "too_long", ["5", "4", "policy: reject"]),
        (lambda: one(length=OUTLIER), FIVE, "too_long", ["5 steps", "length.max, 4", "reject"]),
        (lambda: one(length=OUTLIER, targets={"shift": True}), [*FIVE, 6], "too_long", ["5 steps", "length.max, 4"]),
        (
            lambda: one(length=crop(4, protect="keep")),
            {"x": FIVE, "keep": [True] * 5},
            "too_many_protected",
            ["5 steps are protected", "only 4"],
        ),
        (lambda: one(length={"min": 2}, eos=9), [1], "too_short", ["1 steps", "length.min, 2"]),
        (lambda: one(top={"batching": {"pack": 4}}), FIVE, "too_long", ["5 steps", "holds 4", "batching.pack"]),
        (lambda: one(targets={}), [1], "no_targets", ["targets.if_none"]),
        (
            lambda: one(parts=PARTS, targets={}, length=crop(4, anchor="head")),
            (FIVE, [6]),
            "no_targets",
            ["the cut", "length.max", "length.cut_first"],
        ),
        (lambda: many(f={"kind": "array"}, x=CTC), (FIVE, [4, 4]), "ctc", ["3 steps", "2 labels", "gives 2"]),
        (lambda: one("array", finite=True), [np.nan], "not_finite", ["NaN", "finite: true"]),
        (lambda: one("array", dtype="bfloat16"), [3.4e38], "lossy_cast", ["bfloat16", "float32"]),
        (lambda: one(vocab_size=5), [0, 4, 5, 6], "out_of_range", ["id 5", "vocab_size", "0 to 4"]),
        (lambda: one("audio"), np.ones((1, 1, 1)), "wrong_shape", ["(1, 1, 1)", "1 or 2", "kind: array"]),
        (lambda: one("image", shape=[1, 2, 2]), np.ones((1, 3, 2, 2)), "wrong_shape", ["(3, 2, 2)", "(1,)", "axis"]),
        (
            lambda: many(y={"kind": "image"}, x={"kind": "image", "follows": "y"}),
            (np.ones((1, 2, 2)), np.ones((1, 2, 3))),
            "follower_length",
            ["(2, 3)", "(2, 2)"],
        ),
        (
            lambda: many(y={"kind": "text"}, x={"kind": "text", "follows": "y"}),
            ([1, 2], [1]),
            "follower_length",
            ["1 values", "'y'", "2 steps"],
        ),
    ],
)
def test_a_sample(collate, sample, reason, facts):
    collate, report = collate(), []
    Pipeline(collate.recipe, train=collate._pipeline.train).collate([None, sample], report=report)
    assert (report[1].reason, report[1].field, report[1].position) == (reason, "x", 1)
    assert_names(report[1], "'x'", "sample 1", *facts)


def test_steps_unlike_the_others():
    with pytest.raises(varlen.SampleError) as caught:
        one("array")([np.ones((1, 3)), np.ones((1, 2)), np.ones((1, 2))])
    assert (caught.value.reason, caught.value.field, caught.value.position) == ("wrong_shape", "x", 0)
    assert_names(caught.value, "(3,)", "(2,)")


MASKED = {"objective": "masked", "mask_id": 1}


@pytest.mark.parametrize(
    ("field", "facts"),
    [
        ({"length": crop(3, keep_first=1, keep_last=1), "bos": 1, "eos": 2}, ["fields.x.length.max", "3", "4 steps"]),
        ({"targets": MASKED, "vocab_size": 129, "dtype": "int8"}, ["fields.x.dtype", "int8"]),
        ({"targets": MASKED}, ["fields.x.vocab_size", "tokenizer"]),
    ],
)
def test_a_recipe(field, facts):
    with pytest.raises(varlen.RecipeError) as caught:
        one(**field)
    assert_names(caught.value, *facts)


@pytest.mark.parametrize(("form", "size"), [("bool", 9), ("additive", 36)])
def test_an_output_past_the_limit(monkeypatch, form, size):
    field = {"dtype": "uint8", "outputs": {"attention": "a"}, "attention": {"causal": True, "form": form}}
    monkeypatch.setenv("VARLEN_MAX_BATCH_BYTES", str(size))
    assert one(**field)([[1, 2, 3]])["a"].nbytes == size
    monkeypatch.setenv("VARLEN_MAX_BATCH_BYTES", str(size - 1))
    with pytest.raises(varlen.VarlenError) as caught:
        one(**field)([[1, 2, 3]])
    assert_names(caught.value, "'x'", "[1, 1, 3, 3]", f"{size} bytes", f"{size - 1} bytes", "VARLEN_MAX_BATCH_BYTES")
