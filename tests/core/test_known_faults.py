"""Faults that people meet in other collators, each for every container that could carry it."""

import copy

import numpy as np
import pytest
import torch

import varlen
from tests.helpers import crop, lists, many, one

CAUSAL = {"objective": "causal"}
PARTS = [{"key": "prompt", "learn": False}, {"key": "answer"}]
TAGS = {"kind": "sequence_label", "follows": "x"}


@pytest.fixture(params=[list, np.array, torch.tensor], ids=["list", "array", "tensor"])
def ids(request):
    return request.param


def test_a_pad_id_that_equals_eos_hides_no_real_eos(ids):
    batch = one(pad={"value": 2}, targets=CAUSAL)([ids([5, 2]), ids([5, 6, 2])])
    assert batch["x_mask"].tolist() == [[True, True, False], [True, True, True]]
    assert batch["labels"].tolist() == [[-100, 2, -100], [-100, 6, 2]]


def test_labels_sit_under_their_tokens_on_the_left(ids):
    collate = many(x={"kind": "text", "pad": {"side": "left"}}, y=TAGS)
    batch = collate([(ids([1, 2]), ids([7, 8])), (ids([1, 2, 3, 4]), ids([5, 6, 7, 8]))])
    assert batch["y"].tolist() == [[-100, -100, 7, 8], [5, 6, 7, 8]]


def test_labels_take_a_fixed_width(ids):
    collate = many(x={"kind": "text", "length": {"max": 8}, "pad": {"to": "max"}}, y=TAGS)
    batch = collate([(ids([1] * n), ids([2] * n)) for n in (2, 3)])
    assert batch["x"].shape == batch["y"].shape == (2, 8)


def test_source_and_target_have_their_own_widths(ids):
    collate = many(x={"kind": "text"}, y={"kind": "sequence_label"})
    batch = collate([(ids([1] * 2), ids([1] * 6)), (ids([1] * 5), ids([1] * 3))])
    assert (batch["x"].shape, batch["y"].shape) == ((2, 5), (2, 6))


def test_positions_do_not_count_padding(ids):
    batch = one(pad={"side": "left"}, outputs={"positions": "p"})([ids([7] * 3), ids([7] * 5)])
    assert batch["p"].tolist() == [[0, 0, 0, 1, 2], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize(("length", "width"), [(1, 8), (8, 8), (9, 10), (10, 10)])
def test_rounding_stops_at_the_limit(length, width):
    assert one(length={"max": 10}, pad={"multiple_of": 8})([[1] * length])["x"].shape == (1, width)


@pytest.mark.parametrize("policy", ["crop", "window", "subsample"])
def test_lengths_and_mask_follow_a_cut(ids, policy):
    batch = one(length=crop(120, policy=policy))([ids([1] * 256)])
    assert (batch["x_lengths"].item(), batch["x_mask"].sum().item(), batch["x"].shape[1]) == (120, 120, 120)


def test_an_empty_sample_on_the_left_is_all_padding(ids):
    batch = one(pad={"side": "left", "value": 9})([ids([]), ids([1, 2, 3])])
    assert batch["x"].tolist() == [[9, 9, 9], [1, 2, 3]]
    assert batch["x_mask"].tolist() == [[False] * 3, [True] * 3]


def test_nothing_left_to_learn_is_rejected_or_the_prompt_is_cut(ids):
    long, short = (ids(list(range(10))), ids([20, 21, 22])), (ids([1]), ids([2]))
    collate = one(parts=PARTS, eos=99, targets=CAUSAL, length=crop(8, anchor="head"))
    assert collate([long, short]).kept == [1]
    assert collate.stats().reasons == {"no_targets": 1}
    batch = one(parts=PARTS, eos=99, targets=CAUSAL, length=crop(8, anchor="head", cut_first="prompt"))([long])
    assert batch["x"].tolist() == [[6, 7, 8, 9, 20, 21, 22, 99]]
    assert batch["labels"].tolist() == [[-100] * 4 + [20, 21, 22, 99]]


def test_eos_survives_a_cut_unless_it_should_mean_complete(ids):
    head = crop(3, anchor="head")
    samples = [ids([5, 6]), ids([5, 6, 7]), ids([5, 6, 7, 8])]
    assert lists(one(eos=9, length=head)(samples)) == [[5, 6, 9]] * 3
    assert lists(one(tokenizer="bytes", eos="if_complete", length=head)(samples)) == [[5, 6, 255], [5, 6, 7], [5, 6, 7]]


def test_tokens_do_not_merge_across_the_seam():
    from tokenizers import Tokenizer, models

    merging = Tokenizer(models.BPE({"a": 1, "b": 2, "ab": 3}, [("a", "b")]))
    assert merging.encode("ab").ids == [3]
    batch = one(parts=PARTS, targets=CAUSAL, options={"tokenizer": merging})([("a", "b")])
    assert (batch["x"].tolist(), batch["labels"].tolist()) == ([[1, 2]], [[-100, 2]])


def test_samples_are_not_changed(ids):
    def in_place(array):
        array += 1
        return array

    sample = {"x": ids([1, 2]), "y": ids([3, 4])}
    before = copy.deepcopy(sample)
    collate = many(x={"kind": "text", "eos": 9, "targets": CAUSAL}, y=TAGS, options={"transforms": {"x": in_place}})
    for partner in (1, 5):
        batch = collate([sample, {"x": [1] * partner, "y": [1] * partner}])
        assert lists(batch)[0] == [2, 3, 9]
        for value in batch.values():
            value.zero_()
    assert {key: list(value) for key, value in sample.items()} == {key: list(value) for key, value in before.items()}


def test_the_dtype_is_the_recipes_and_not_the_first_samples(ids):
    with pytest.raises(varlen.SampleError, match=r"'x', sample 1 .* 2\.7"):
        one("label")([1, 2.7])
    frames = [ids(np.ones((2, 3), dtype).tolist()) if ids is list else ids(np.ones((2, 3), dtype)) for dtype in "df"]
    assert one("audio")(frames)["x"].dtype == torch.float32


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_unsigned_ids_are_exact(shift, wrap):
    batch = one(targets={"shift": shift})([wrap(np.array(ids, np.uint16)) for ids in ([1, 65535], [1, 2, 3])])
    assert batch["labels"].dtype == batch["x"].dtype == torch.int64
    assert batch["labels"][0].tolist() == ([65535, -100] if shift else [-100, 65535, -100])


def test_every_sample_filtered():
    fields = {
        "x": {"kind": "text", "targets": CAUSAL, "length": {"max": 6}, "pad": {"to": "max"}},
        "frames": {"kind": "audio", "dtype": "float16"},
        "scan": {"kind": "image", "crop_or_pad": [4, 5], "optional": True},
        "y": {"kind": "label"},
        "note": {"kind": "meta"},
    }
    with pytest.warns(UserWarning, match="no sample is left"):
        empty = many(**fields)([None, None])
    full = many(**fields)([([1, 2], np.ones((2, 3)), np.ones((1, 2, 2)), 1, "n")])
    assert list(empty) == list(full)
    assert (empty.pop("note"), empty.size) == ([], 0)
    assert all(empty[key].dtype == full[key].dtype and len(empty[key]) == 0 for key in empty)
    assert [empty[key].shape for key in ("x", "frames", "scan", "y")] == [(0, 6), (0, 0, 0), (0, 0, 4, 5), (0,)]
    with pytest.raises(varlen.SampleError, match="no sample is left"):
        many(**fields, top={"on_empty": "raise"})([None, None])


@pytest.mark.parametrize("pack", [4, "flat"])
def test_no_target_crosses_samples(ids, pack):
    top, samples = {"batching": {"pack": pack}}, [ids([1, 2]), ids([3, 4])]
    assert one(targets=CAUSAL, top=top)(samples)["labels"].tolist() == [[-100, 2, -100, 4]]
    shifted = one(targets={"shift": True}, top=top)(samples)
    assert (shifted["x"][0, :2].tolist(), shifted["labels"][0, :2].tolist()) == ([1, 3], [2, 4])


def test_overflow_never_vanishes(ids):
    top, samples = {"batching": {"pack": 4}}, [ids([1] * 7), ids([2])]
    with pytest.raises(varlen.SampleError, match=r"sample 0 .* 7 steps, and a packed row holds 4"):
        one(top=top)(samples)
    cutting, rejecting = one(top=top, length=crop(4)), one(top=top, length={"source": "outlier", "max": 4})
    assert (cutting(samples)["x_lengths"].tolist(), cutting.stats().fields["x"].cropped) == ([4, 1], 1)
    assert (rejecting(samples).kept, rejecting.stats().reasons) == ([1], {"too_long": 1})


@pytest.mark.parametrize(
    ("labels", "frames", "subsampling", "kept"),
    [([4, 4], 2, 1, False), ([4, 4], 3, 1, True), ([4, 5], 2, 1, True), ([4, 5], 3, 2, False), ([4, 5], 4, 2, True)],
)
def test_ctc_rows_can_align(ids, labels, frames, subsampling, kept):
    collate = many(y={"kind": "sequence_label", "ctc": {"input": "x", "subsampling": subsampling}}, x={"kind": "audio"})
    batch = collate([(ids(labels), np.ones((frames, 2))), (ids([1]), np.ones((9, 2)))])
    assert batch.kept == [0, 1][not kept :]
    assert collate.stats().reasons == ({} if kept else {"ctc": 1})
    with pytest.raises(varlen.SampleError, match="blank"):
        collate([(ids([1, 0]), np.ones((9, 2)))])


@pytest.mark.parametrize("policy", ["crop", "window", "subsample"])
def test_audio_is_never_cut_under_a_whole_transcript(policy):
    with pytest.raises(varlen.RecipeError, match=r"fields\.x\.length"):
        many(x={"kind": "audio", "length": crop(9, policy=policy)}, y={"kind": "sequence_label", "ctc": {"input": "x"}})
