"""Tiles of the plane, and a model whose output is strided."""

import nibabel
import numpy as np
import pytest
import torch

import varlen
from tests.helpers import import_monai, one
from varlen.merger import MergedSample


def tiled(kind="image", **field):
    image = {"kind": kind, "crop_or_pad": [8, 8], "plane": {"policy": "split", "overlap": 2}, **field}
    return {"fields": {"x": image}, "batching": {"batch_size": 3}}


SLABS = {"channels": 1, "out_axis": 2, "length": {"policy": "split", "max": 4, "overlap": 1}}


@torch.no_grad()
def test_merged_tiles_equal_monais_sliding_window_in_the_files_own_axes(tmp_path):
    sliding_window = import_monai().inferers.sliding_window_inference
    network, rng = torch.nn.Conv3d(1, 2, 3, padding=1), np.random.default_rng(0)
    scans = [rng.normal(size=size).astype(np.float32) for size in [(19, 13, 9), (8, 21, 4), (5, 8, 11), (8, 8, 4)]]
    for at, scan in enumerate(scans):
        nibabel.save(nibabel.Nifti1Image(scan, np.diag([-1.0, 1, 1, 1])), tmp_path / f"{at}.nii.gz")
    paths = [f"{at}.nii.gz" for at in range(len(scans))]
    loader = varlen.build_loader(tiled(**SLABS, orient="RAS"), paths, root=tmp_path, train=False)
    merger, merged, under_way = varlen.Merger("x"), {}, []
    for batch in loader:
        merger.add(batch, network(batch["x"]))
        merged |= merger.pop_complete(original=True)
        under_way.append(len(merger._samples))
    assert max(under_way) == 1 and merger.result() == {} and loader.stats().fields["x"].cropped == 0
    plain = varlen.build_collator({"fields": {"x": {"kind": "image", "orient": "RAS"}}}, root=tmp_path)
    for at, path in enumerate(paths):
        whole = plain([path])
        expected = sliding_window(whole["x"][:, None], (4, 8, 8), 2, network, overlap=0.25)
        [in_file] = whole.unpad(expected, like="x", original=True)
        assert merged[at].shape == (*scans[at].shape, 2)
        torch.testing.assert_close(merged[at], in_file, atol=1e-5, rtol=0)


@pytest.mark.parametrize("field", [{}, SLABS])
def test_a_mask_is_tiled_with_its_scan_in_any_order(field):
    scans = [np.arange(np.prod(size)).reshape(size) for size in [(6, 17, 9), (2, 3, 20)]]
    recipe = tiled(**field)
    recipe["fields"]["mask"] = {"kind": "image", "follows": "x", "dtype": "int64"}
    merger = varlen.Merger("mask")
    for batch in varlen.build_loader(recipe, [(scan, scan) for scan in scans]):
        assert torch.equal(batch["x"].long().flatten(), batch["mask"].flatten())
        merger.add(batch, batch["mask"])
    assert [each.tolist() for each in merger.result(original=True).values()] == [scan.tolist() for scan in scans]


def test_a_picture_is_tiled_too():
    picture = np.random.default_rng(0).random((3, 13, 20), np.float32)
    batch, merger = varlen.build_collator(tiled("picture"))([picture]), varlen.Merger("x")
    merger.add(batch, batch["x"])
    assert batch["x"].shape == (6, 3, 8, 8) and merger.result()[0].tolist() == picture.tolist()


def test_parts_that_ranks_have_merged_give_the_mean_over_all_pieces():
    def piece(number, value):
        return MergedSample({number}, 4, torch.full((2,), float(value)), np.array([0, 1]) + number // 2, 3)

    first, second = piece(0, 1), piece(2, 6)
    first.add(piece(1, 2), "")
    second.add(piece(3, 7), "")
    first.add(second, "")
    assert first.known()[1].tolist() == [1.5, 4, 6.5]


@pytest.mark.parametrize(
    ("field", "key"),
    [
        ({"plane": {"policy": "split", "overlap": 8}}, "plane.overlap"),
        ({"plane": {"overlap": 2}}, "plane.overlap"),
        ({"crop_or_pad": None}, "plane.policy"),
        ({"length": {"source": "noise", "max": 4}}, "length.policy"),
        ({"key": {"each": "x"}}, "plane.policy"),
    ],
)
def test_what_cannot_be_tiled_is_refused(field, key):
    with pytest.raises(varlen.RecipeError, match=f"fields.x.{key}"):
        varlen.load_recipe(tiled(**field))


def test_classes_that_differ_in_an_overlap_have_no_mean():
    batch, merger = one("image", length=SLABS["length"])([np.zeros((7, 1, 1))]), varlen.Merger("x")
    with pytest.raises(varlen.VarlenError, match="Merge the scores"):
        merger.add(batch, torch.tensor([0, 2]).reshape(2, 1, 1, 1).expand(2, 4, 1, 1))


def test_a_label_outranks_the_ignored_id_of_another_piece():
    batch, merger = one(length=SLABS["length"], targets={})([range(7)]), varlen.Merger("labels")
    merger.add(batch, batch["labels"])
    assert merger.result()[0].tolist() == [-100, 1, 2, 3, 4, 5, 6]


def test_original_refuses_a_scan_that_a_transform_has_cropped():
    batch = one("image", options={"transforms": {"x": lambda scan: scan[:, 1:]}})([np.ones((2, 3, 3))])
    with pytest.raises(varlen.VarlenError, match="cannot undo the transform"):
        batch.unpad("x", original=True)


@torch.no_grad()
@pytest.mark.parametrize("kernel", [4, 5])  # with 5, a piece gives a step less than its strides, as wav2vec2 does
def test_strided_outputs_are_those_of_the_whole_clip(kernel):
    network, clips = torch.nn.Conv1d(1, 3, kernel, stride=4), [torch.randn(45 + kernel - 1), torch.randn(16)]
    recipe = {"fields": {"x": {"kind": "array", "length": {"policy": "split", "max": 16, "overlap": 4}}}}
    merger = varlen.Merger("x", stride=4)
    for batch in varlen.build_loader({**recipe, "batching": {"batch_size": 1}}, clips):
        merger.add(batch, network(batch["x"][:, None]).mT)
    for clip, merged in zip(clips, merger.result().values()):
        torch.testing.assert_close(merged, network(clip[None]).T)


@pytest.mark.parametrize(
    ("field", "steps", "words"),
    [
        ({"length": {"policy": "split", "max": 8, "overlap": 1}}, 2, "multiples"),
        ({"length": {"policy": "split", "max": 8}}, 1, "gaps"),
        ({"pad": {"side": "left"}}, 4, "Pad on the right"),
        ({}, 16, "every 4 of its steps"),
    ],
)
def test_a_stride_that_does_not_fit_is_refused(field, steps, words):
    batch, merger = one("array", **field)([range(16), range(3)]), varlen.Merger("x", stride=4)
    with pytest.raises(varlen.VarlenError, match=words):
        merger.add(batch, torch.zeros(batch.size, steps))
        merger.result()
