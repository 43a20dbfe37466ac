"""The faults that real collators have had, and what check_batch says of each."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import varlen
from tests.helpers import crop, many, one, window
from tests.properties import extensions  # noqa: F401 (it registers its policies and kind)
from varlen.testing import check_batch

TAGS = {"kind": "sequence_label", "follows": "x"}


def refuses(collate, samples, batch, message, **options):
    with pytest.raises(AssertionError, match=message):
        check_batch(collate.recipe, samples, batch, **options)


def good(collate, samples, **options):
    batch = collate(samples)
    for form in (batch, dict(batch), varlen.Batch(dict(batch))):
        check_batch(collate.recipe, samples, form, **options)
    return dict(batch)


def test_the_message_names_field_sample_and_difference():
    collate, samples = one(), [None, [5, 6, 7], [8]]
    batch = good(collate, samples)
    batch["x"][1, 0] = 9
    refuses(collate, samples, batch, r"^field 'x', sample 2, key 'x': found 9 at \[1, 0\], expected 8; 1 of 6")
    batch["x"][1] = torch.tensor([8, 0, 3])
    refuses(collate, samples, batch, "the padding in the row of sample 2, key 'x': found 3")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ({}, {"pad": {"side": "left"}}),
        ({}, {"pad": {"value": 1}}),
        ({}, {"pad": {"multiple_of": 4}}),
        ({}, {"dtype": "int32"}),
        ({}, {"eos": 2}),
        ({"length": crop(4)}, {"length": crop(4, anchor="head")}),
        ({"length": crop(4)}, {"length": crop(4, keep_last=1)}),
        ({"length": crop(4, policy="subsample")}, {"length": crop(4)}),
        ({"length": window(4)}, {"length": crop(4, policy="subsample")}),
        ({"length": window(4, keep_first=1)}, {"length": crop(4, anchor="tail")}),
        ({"length": crop(4, policy="every_other")}, {"length": crop(4)}),
        ({"length": crop(4, policy="scatter", keep_last=1)}, {"length": crop(4)}),
        ({"targets": {}}, {"targets": {"shift": True}}),
    ],
)
def test_the_batch_of_another_recipe_is_refused(right, wrong):
    samples = [list(range(10, 19)), [3, 4]]
    good(one(**right), samples)
    refuses(one(**right), samples, one(**wrong)(samples), "field 'x'")


def test_wrongly_kept_and_wrongly_dropped_samples():
    samples = [[1], [1, 2, 3], [4, 5]]
    dropping, keeping = one(length={"source": "outlier", "max": 2}), one()
    refuses(
        dropping, samples, keeping(samples), r"kept the samples \[0, 1, 2\].*sample 1 is dropped.*more than length.max"
    )
    refuses(dropping, samples, dict(keeping(samples)), r"should hold the samples \[0, 2\]")
    refuses(keeping, samples, dict(dropping(samples)), r"should hold the samples \[0, 1, 2\]")
    refuses(dropping, samples, dropping(samples), "sample 1 should be a SampleError", train=False)
    refuses(keeping, [[2.7]], keeping([[2]]), "sample 0 should be a SampleError: field 'x': .*would change")
    with pytest.warns(UserWarning, match="sample"):
        refuses(one(top={"on_empty": "raise"}), [None], keeping([None]), "on_empty")


def test_a_bad_value_may_go_unseen_only_where_it_is_cut_away():
    strict = one("array", finite=True, length=crop(2, anchor="head"), top={"on_error": "reject"})
    samples = [[1, 2, np.nan], [np.nan, 3, 4]]
    good(strict, samples)
    refuses(strict, samples, one("array", length=crop(2, anchor="head"))(samples), "sample 1 is dropped.*NaN")


@pytest.mark.parametrize("length", [window(4), window(5, keep_first=1, protect="p"), crop(4, policy="scatter")])
def test_one_draw_must_explain_a_leader_and_its_follower(length):
    collate = many(x={"kind": "text", "length": length}, tags=TAGS)
    samples = [{"x": list(range(40)), "tags": list(range(100, 140)), "p": np.arange(40) == 20}] * 3
    first, second = good(collate, samples), good(collate, samples)
    refuses(collate, samples, {**first, "tags": second["tags"]}, "field 'tags'.*follower takes")


def test_a_follower_tells_apart_windows_that_the_leader_cannot():
    collate = many(x={"kind": "text", "length": window(3)}, tags=TAGS)
    samples = [{"x": [7, 8] * 5, "tags": list(range(10))}]
    batch = {**good(collate, samples), "x": torch.tensor([[7, 8, 7]])}
    check_batch(collate.recipe, samples, {**batch, "tags": torch.tensor([[4, 5, 6]])})
    refuses(collate, samples, {**batch, "tags": torch.tensor([[3, 4, 5]])}, "sample 0")


def test_a_window_in_a_long_waveform_is_found_and_checked_whole():
    collate, samples = one("audio", length=window(16_000)), [np.random.default_rng(0).normal(size=80_000)]
    batch = good(collate, samples)
    batch["x"][0, 7777] += 1
    refuses(collate, samples, batch, r"at \[0, 7777\].* 1 of 16000")
    refuses(collate, samples, {**batch, "x": batch["x"] + 100}, "16000 of 16000")
    refuses(collate, [np.zeros(80_000)], {**batch, "x": torch.eye(1, 16_000).roll(77)}, "1 of 16000")


def test_a_crop_by_energy_must_be_the_loudest():
    samples = [np.array([[0.1], [3], [-4], [0.1], [0.2], [0.1], [0.1]])]
    collate = one("audio", length=crop(2, anchor="energy"))
    good(collate, samples)
    refuses(collate, samples, one("audio", length=crop(2))(samples), "field 'x'")


@pytest.mark.parametrize(
    ("ids", "labels", "message"),
    [
        ([254, 253, 98, 255], [-100, 97, -100, -100], None),
        ([254, 97, 5, 255], [-100, 97, 98, -100], None),
        ([254, 97, 98, 255], [-100] * 4, "no token is masked"),
        ([254, 253, 98, 255], [-100, 253, -100, -100], "found 253 .* expected 97"),
        ([253, 97, 98, 255], [254, -100, -100, -100], "never a special token"),
        ([254, 253, 253, 255], [-100, 97, -100, -100], "key 'x': found 253"),
        ([254, 256, 98, 255], [-100, 97, -100, -100], "key 'x': found 256"),
    ],
)
def test_masked_tokens(ids, labels, message):
    collate = one(tokenizer="bytes", bos=True, eos=True, targets={"objective": "masked"})
    batch = {**good(collate, ["ab"]), "x": torch.tensor([ids]), "labels": torch.tensor([labels])}
    if message:
        refuses(collate, ["ab"], batch, message)
    else:
        check_batch(collate.recipe, ["ab"], batch)


def test_a_target_may_not_cross_packed_samples():
    collate, samples = one(targets={}, top={"batching": {"pack": 4}}), [[1, 2], [3, 4]]
    batch = {**good(collate, samples), "labels": torch.tensor([[-100, 2, 3, 4]])}
    refuses(collate, samples, batch, "sample 1, key 'labels': found 3")


def test_a_filler_passes():
    collate = one(top={"batching": {"batch_size": 2}})
    [filler] = collate.micro_batches([[1, 2]], rank=1, world_size=2)
    assert filler["x"].numel() and not filler.indices
    check_batch(collate.recipe, [], filler)


def test_meta_values_may_be_copies_but_not_others():
    collate = one("meta")
    samples = [{"x": value} for value in (np.arange(3), {"a": [torch.ones(2), np.nan]}, SimpleNamespace(a=1), None)]
    check_batch(collate.recipe, samples, copy.deepcopy(dict(collate(samples))))
    refuses(collate, samples, {"x": collate(samples)["x"][::-1]}, "sample 0")


def test_files_under_a_root_and_transforms(tmp_path):
    import soundfile

    np.save(tmp_path / "scan.npy", np.arange(60).reshape(5, 3, 4))
    soundfile.write(tmp_path / "clip.wav", np.sin(np.arange(4000) / 7), 8000)
    options = {"root": tmp_path, "transforms": {"scan": lambda stack: stack[1:] / 2}}
    collate = many(scan={"kind": "image", "length": crop(3)}, clip={"kind": "audio"}, options=options)
    samples = [{"scan": "scan.npy", "clip": "clip.wav"}]
    batch = good(collate, samples, **options)
    refuses(collate, samples, batch, "field 'scan'", root=tmp_path)


def test_it_fails_under_python_O_and_needs_no_hypothesis():
    script = """
import sys
sys.modules["hypothesis"] = None
import varlen
cfg = {"fields": {"x": {"kind": "text"}}}
batch = varlen.build_collator(cfg)([[1, 2]])
varlen.testing.check_batch(cfg, [[1, 2]], batch)
for call in (lambda: varlen.testing.check_batch(cfg, [[1, 3]], batch), lambda: varlen.testing.samples(cfg)):
    try:
        call()
    except Exception as error:
        print(type(error).__name__, error)
"""
    output = subprocess.run([sys.executable, "-O", "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.startswith("AssertionError field 'x', sample 0")
    assert "varlen[testing]" in output


def test_words_get_their_space_from_a_transformers_tokenizer_too():
    recipe = {"fields": {"x": {"kind": "text", "tokenizer": "openai-community/gpt2"}}}
    batch = varlen.build_collator(recipe)([["the", "sat"]])
    assert batch["x"].tolist() == [[262, 3332]]  # " the", " sat"
    check_batch(recipe, [["the", "sat"]], batch)


@pytest.mark.parametrize(
    ("field", "sample"),
    [
        ({"outputs": {"offsets": "told"}}, "aaaaaaaaa"),
        ({"outputs": {"word_ids": "told"}}, list("aaaaaaaaa")),
        ({"outputs": {"learned": "told"}, "parts": [{"key": 0, "learn": False}, {"key": 1}]}, ("aaaa", "aaaaa")),
    ],
)
def test_windows_with_the_same_ids_are_told_apart_by_their_extras(field, sample):
    collate, samples = one(tokenizer="bytes", length=window(3), **field), [sample] * 48
    batch = good(collate, samples)
    assert len(batch["told"].unique(dim=0)) > 1
    batch["told"] = batch["told"].flip(1)
    refuses(collate, samples, batch, "key '(x|told)'")


def test_under_a_window_a_sample_with_nothing_to_mask_is_judged_whole():
    targets = {"objective": "masked", "mask_id": 3}
    collate = one(bos=1, eos=2, vocab_size=9, targets=targets, length=window(3, keep_last=1))
    assert good(collate, [[5, 2, 2], [2, 2]])["x"].tolist() == [[1, 2, 2]]
    assert collate.stats().reasons == {"no_targets": 1}


@pytest.mark.parametrize("policy", ["window", "sample"])
def test_the_windows_of_two_fields_are_both_found_also_under_masking(policy):
    masked = {"tokenizer": "bytes", "targets": {"objective": "masked"}, "outputs": {"offsets": "offsets"}}
    fields = {"x": masked, "y": {}}
    collate = many(**{name: {"kind": "text", "length": crop(4, policy=policy), **own} for name, own in fields.items()})
    samples = [{"x": "abababab", "y": list(range(30))}] * 4
    batch = good(collate, samples)
    refuses(collate, samples, {**batch, "y": batch["y"].flip(1)}, "field 'y'")


def test_draws_that_the_keys_do_not_show_need_the_batch():
    collate = one(length=window(9), top={"batching": {"pack": 4, "packing": "concat"}})
    samples = [list(range(99))] * 4
    check_batch(collate.recipe, samples, batch := collate(samples))
    with pytest.raises(varlen.VarlenError, match="own Batch"):
        check_batch(collate.recipe, samples, dict(batch))
