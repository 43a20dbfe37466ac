"""What a user is told, word for word: the place, the cause and the remedy; and the reason under which it counts."""

import numpy as np
import pytest

import varlen
from tests.helpers import crop, many, one
from varlen.collate.pipeline import Pipeline

FIVE = [1, 2, 3, 4, 5]
OUTLIER = {"source": "outlier", "max": 4}
TOO_LONG = "has 5 steps, more than length.max, 4: "
LEARN = ". Give it an answer, raise length.max, set length.cut_first, or change targets.if_none"
PARTS = [{"key": 0, "learn": False}, {"key": 1}]


@pytest.mark.parametrize(
    ("collate", "sample", "reason", "cause"),
    [
        (
            lambda: one(length={"max": 4}),
            FIVE,
            "too_long",
            f"{TOO_LONG}with source: task nothing is cut. Raise length.max, or say source: noise to crop or "
            "source: outlier to reject",
        ),
        (
            lambda: one(length=OUTLIER, options={"train": False}),
            FIVE,
            "too_long",
            f"{TOO_LONG}with train=False it would vanish from the evaluation. Raise length.max, choose a policy that "
            "cuts, or write policy: reject out",
        ),
        (lambda: one(length=OUTLIER), FIVE, "too_long", f"{TOO_LONG}the policy reject rejects it"),
        (
            lambda: one(length=OUTLIER, targets={"shift": True}),
            [*FIVE, 6],
            "too_long",
            f"{TOO_LONG}the policy reject rejects it",
        ),
        (
            lambda: one(length=crop(4, protect="keep")),
            {"x": FIVE, "keep": [True] * 5},
            "too_many_protected",
            f"{TOO_LONG}5 steps are protected, and only 4 fit",
        ),
        (lambda: one(length={"min": 2}, eos=9), [1], "too_short", "has 1 steps, fewer than length.min, 2"),
        (
            lambda: one(top={"batching": {"pack": 4}}),
            FIVE,
            "too_long",
            "has 5 steps, and a packed row holds 4. Raise batching.pack, or give the field length: "
            "{source: outlier, max: 4} to reject it, with policy: crop to cut it",
        ),
        (lambda: one(targets={}), [1], "no_targets", f"it has no token to learn{LEARN}"),
        (
            lambda: one(parts=PARTS, targets={}, length=crop(4, anchor="head")),
            (FIVE, [6]),
            "no_targets",
            f"the cut left no token to learn{LEARN}",
        ),
        (
            lambda: many(f={"kind": "array"}, x={"kind": "sequence_label", "ctc": {"input": "f", "subsampling": 2}}),
            (FIVE, [4, 4]),
            "ctc",
            "CTC needs 3 steps for its 2 labels, and the input gives 2. Check the transcript, or subsample less",
        ),
        (
            lambda: one("array", finite=True),
            [np.nan],
            "not_finite",
            "holds NaN or infinity, and the field says finite: true. Mend the data",
        ),
        (
            lambda: one("array", dtype="bfloat16"),
            [3.4e38],
            "lossy_cast",
            "holds a value too large for bfloat16; use float32",
        ),
        (
            lambda: one(vocab_size=5),
            [0, 4, 5, 6],
            "out_of_range",
            "found the id 5; vocab_size allows 0 to 4. Check that the tokenizer is the model's",
        ),
        (
            lambda: one("audio"),
            np.ones((1, 1, 1)),
            "wrong_shape",
            "found the shape (1, 1, 1); audio takes values of rank 1 or 2. Reshape it, or use kind: array",
        ),
        (
            lambda: one("image", shape=[1, 2, 2]),
            np.ones((1, 3, 2, 2)),
            "wrong_shape",
            "its steps have the shape (3, 2, 2), and the recipe's (1,) before the plane. "
            "Only one axis may vary: name it with axis, or mend the data",
        ),
        (
            lambda: many(y={"kind": "image"}, x={"kind": "image", "follows": "y"}),
            (np.ones((1, 2, 2)), np.ones((1, 2, 3))),
            "follower_length",
            "its slices are (2, 3), and those it follows (2, 2); resample it to match",
        ),
        (
            lambda: many(y={"kind": "text"}, x={"kind": "text", "follows": "y"}),
            ([1, 2], [1]),
            "follower_length",
            "has 1 values, and 'y', which it follows, has 2 steps. Give it one for each",
        ),
    ],
)
def test_a_sample(collate, sample, reason, cause):
    collate, report = collate(), []
    Pipeline(collate.recipe, train=collate._pipeline.train).collate([None, sample], report=report)
    assert (report[1].reason, str(report[1])) == (reason, f"field 'x', sample 1 of the batch: {cause}")


def test_steps_unlike_the_others():
    with pytest.raises(varlen.SampleError) as caught:
        one("array")([np.ones((1, 3)), np.ones((1, 2)), np.ones((1, 2))])
    assert str(caught.value).startswith(
        "field 'x', sample 0 of the batch: its steps have the shape (3,), and the other samples' (2,). Only"
    )


MASKED = {"objective": "masked", "mask_id": 1}


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (
            {"length": crop(3, keep_first=1, keep_last=1), "bos": 1, "eos": 2},
            "length.max: found 3, but special tokens and kept ends alone take 4 steps. Raise it",
        ),
        (
            {"targets": MASKED, "vocab_size": 129, "dtype": "int8"},
            "dtype: int8 cannot hold every id that masking may write",
        ),
        ({"targets": MASKED}, "vocab_size: is missing, and masking needs it or a tokenizer. Give one"),
    ],
)
def test_a_recipe(field, message):
    with pytest.raises(varlen.RecipeError) as caught:
        one(**field)
    assert str(caught.value) == f"fields.x.{message}"


@pytest.mark.parametrize(("form", "size"), [("bool", 9), ("additive", 36)])
def test_an_output_past_the_limit(monkeypatch, form, size):
    field = {"dtype": "uint8", "outputs": {"attention": "a"}, "attention": {"causal": True, "form": form}}
    monkeypatch.setenv("VARLEN_MAX_BATCH_BYTES", str(size))
    assert one(**field)([[1, 2, 3]])["a"].nbytes == size
    monkeypatch.setenv("VARLEN_MAX_BATCH_BYTES", str(size - 1))
    with pytest.raises(varlen.VarlenError) as caught:
        one(**field)([[1, 2, 3]])
    assert str(caught.value) == (
        f"field 'x': an output of the shape [1, 1, 3, 3] takes {size} bytes, over the limit of {size - 1} bytes. "
        "If that is meant, raise the limit with the environment variable VARLEN_MAX_BATCH_BYTES; else lower "
        "length.max or the batch size"
    )
