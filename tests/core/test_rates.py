"""Followers at a multiple or a fraction of their leader's rate. Every value is the time at which its step starts."""

import numpy as np
import pytest
import torch

import varlen

POLICIES = [
    {},
    {"source": "outlier", "max": 40},
    *({"source": "noise", "max": 12, "anchor": anchor} for anchor in ("center", "head", "tail")),
    {"source": "noise", "max": 10, "policy": "window"},
    {"source": "noise", "max": 12, "policy": "subsample"},
    {"source": "noise", "max": 12, "keep_first": 4, "keep_last": 4},
    {"policy": "split", "max": 12, "overlap": 4},
]


def recipe(rate, length=None, batching=None, pad=None, **follower):
    follower = {"kind": "array", "follows": "x", "follow_rate": rate, "outputs": {"lengths": "n"}, **follower}
    return {"fields": {"x": {"kind": "array", "length": length, "pad": pad}, "y": follower}, "batching": batching}


def samples(rate):
    return [{"x": np.arange(length), "y": np.arange(0, length, 1 / rate)} for length in (37, 5, 0, 12, 30)]


@pytest.mark.parametrize("length", POLICIES, ids=str)
@pytest.mark.parametrize("how", [{}, {"pad": {"side": "left", "multiple_of": 2}}, {"batching": {"pack": 40}}])
def test_a_faster_follower_has_the_stretch_under_each_kept_step(length, how):
    batch = varlen.build_collator(recipe(4, length, **how))(samples(4))
    assert torch.equal(batch["y"][:, ::4], batch["x"])
    assert torch.equal(batch["n"], 4 * batch["x_lengths"])
    for x, y in zip(batch.unpad("x"), batch.unpad("y"), strict=True):
        assert torch.equal(y, (x[:, None] + torch.arange(4) / 4).ravel())


@pytest.mark.parametrize("length", POLICIES, ids=str)
@pytest.mark.parametrize("stride", [2, 4])
def test_a_slower_follower_starts_with_its_leader(length, stride):
    batch = varlen.build_collator(recipe(1 / stride, length))(samples(1 / stride))
    starts = batch["x"][:, ::stride]
    scattered = length.get("policy") == "subsample" or "keep_last" in length
    assert torch.equal(batch["y"], starts // stride * stride if scattered else starts)
    assert torch.equal(batch["n"], (batch["x_lengths"] + stride - 1) // stride)


@pytest.mark.parametrize("fixed", [{"keep_last": 2}, {"protect": "keep"}], ids=str)
def test_a_crop_does_not_move_off_fixed_steps_to_meet_a_slower_follower(fixed):
    collate = varlen.build_collator(recipe(0.25, {"source": "noise", "max": 6, "anchor": "tail", **fixed}))
    batch = collate([{"x": np.arange(15), "y": np.arange(0, 15, 4), "keep": np.arange(15) == 14}])
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[9, 10, 11, 12, 13, 14]], [[8, 12]])


@pytest.mark.parametrize("rate", [4, 0.25])
def test_merger_gives_the_follower_back(rate):
    merger, rows = varlen.Merger("y"), samples(rate)
    for batch in varlen.build_loader(recipe(rate, POLICIES[-1], {"batch_size": 3}), rows):
        merger.add(batch, batch["y"])
    assert [merger.result()[at].tolist() for at in range(5)] == [row["y"].tolist() for row in rows]


def test_lengths_may_differ_by_the_tolerance_and_no_more():
    collate = varlen.build_collator(recipe(2, kind="sequence_label", follow_tolerance=1, optional=True))
    batch = collate([{"x": [0, 0], "y": y} for y in ([1, 2], [1, 2, 3, 4, 5, 6], None)])
    assert batch["y"].tolist() == [[1, 2, -100, -100], [1, 2, 3, 4], [-100] * 4]
    with pytest.raises(varlen.SampleError, match=r"7 values.*ask for 4, give or take 2") as caught:
        collate([{"x": [0, 0], "y": [1] * 7}])
    assert caught.value.reason == "follower_length"


@pytest.mark.parametrize(
    ("cfg", "words"),
    [
        (recipe(1.5), "whole number"),
        (recipe(0), "whole number"),
        (recipe(0.4), "whole number"),
        (recipe(0.5, pad={"side": "left"}), "left edge"),
        (recipe(0.5, batching={"pack": 8}), "left edge"),
        (recipe(0.333, {"policy": "split", "max": 10}), "multiple of 3"),
        ({"fields": {"y": {"kind": "array", "follow_rate": 2}}}, "follows no other"),
        ({"fields": {"x": {"kind": "text"}, "y": recipe(2)["fields"]["y"]}}, "tokens"),
    ],
)
def test_a_rate_that_cannot_stay_aligned_is_refused(cfg, words):
    with pytest.raises(varlen.RecipeError, match=f"fields.y.follow_rate.*{words}"):
        varlen.load_recipe(cfg)


def test_a_follower_that_is_a_step_off_and_holds_no_numbers_is_blamed_on_its_sample():
    given = [{"x": [1], "y": [1, 2]}, {"x": [1, 2], "y": [1, None, 3]}]
    assert varlen.build_collator(recipe(2) | {"on_error": "reject"})(given).kept == [0]


@pytest.mark.parametrize("text", [{"targets": {"shift": True}}, {"eos": 2, "length": {"source": "noise", "max": 4}}])
def test_ranks_agree_on_the_labels_that_a_shift_or_a_cut_leaves(text):
    fields = {"x": {"kind": "text", **text}, "y": {"kind": "sequence_label", "follows": "x", "pad": {"value": 0}}}
    collate = varlen.build_collator({"fields": fields, "batching": {"max_tokens": 12, "loss_terms": "y"}})
    given = [{"x": [5] * length, "y": [1, 0, 2, 1, 1, 2][:length]} for length in (6, 2, 5, 3)]
    weights = [batch.weight for rank in range(2) for batch in collate.micro_batches(given, rank, 2)]
    assert sum(weights) == pytest.approx(2)
