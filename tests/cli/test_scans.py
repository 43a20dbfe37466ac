"""What `check` and `show` say about stacks and their masks."""

import nibabel
import numpy as np
import pytest
from PIL import Image

import varlen
from tests.media.scans import converted, saved

MASK = {"kind": "image", "follows": "image", "dtype": "int64"}


def findings(samples, mask=MASK, augment=None, **image):
    fields = {"image": {"kind": "image", **image}} | ({"mask": mask} if mask else {})
    report = varlen.check({"fields": fields}, samples, spawn=False, augment=augment)
    return {finding.kind: finding for finding in report.findings}


def test_what_ct_series_cuts_off_a_real_head_is_counted(data, tmp_path):
    values, affine = converted(data / "volumes/ct_head")
    bone = saved(tmp_path / "bone.nii", (values > 300).astype(np.uint8), affine, "RAS")
    recipe = varlen.load_recipe("ct_series").to_dict()
    recipe["fields"]["mask"] = MASK
    report = varlen.check(recipe, [{"image": data / "volumes/ct_head", "mask": bone}], spawn=False)
    said = {finding.kind: finding.message for finding in report.findings}
    assert report.fields["image"]["cropped"] == 1
    assert "75%" in said["plane_cut"]
    assert f"{1 - (values[128:384, 128:384] > 300).sum() / (values > 300).sum():.0%}" in said["foreground_cut"]


def test_fixed_crops_lose_foreground_and_windows_do_not():
    mask = np.zeros((6, 4, 4), int)
    mask[0, 1, 1] = mask[3, 1, 1] = 1
    samples, length = [{"image": mask * 1.0, "mask": mask}] * 3, {"source": "noise", "max": 2}
    found = findings(samples, length=length)
    assert list(found) == ["foreground_cut"]
    assert "3 samples, which lose 50%" in found["foreground_cut"].message
    assert not findings(samples, length=length | {"policy": "window"}, crop_or_pad=[1, 1], plane={"policy": "window"})


def test_a_nan_that_only_another_window_would_keep():
    scan = np.zeros((1, 40, 40))
    scan[0, 0, 0] = np.nan
    assert list(findings([{"image": scan}], None, crop_or_pad=[2, 2], plane={"policy": "window"})) == ["not_finite"]


def test_a_mask_that_the_recipe_ignores(tmp_path):
    scan = saved(tmp_path / "a.nii", np.ones((3, 4, 5), np.uint8))
    for sample in ({"image": scan, "label": scan}, {"image": np.ones((2, 3, 3)), "mask": np.eye(3)[None].repeat(2, 0)}):
        found = findings([sample], None)
        assert list(found) == ["unread_mask"]
        assert "follows: image" in found["unread_mask"].message
    assert not findings([{"image": scan, "label": "tumour", "labels": 3}], None)


def test_a_mask_of_0_and_255_and_one_without_an_affine(tmp_path):
    volume = np.eye(4, dtype=np.uint8)[:, :, None] * 255
    nibabel.save(nibabel.Nifti1Image(volume, None), tmp_path / "mask.nii")
    samples = [{"image": saved(tmp_path / "a.nii", volume), "mask": tmp_path / "mask.nii"}]
    assert set(findings(samples)) == {"mask_values", "no_geometry"}
    assert set(findings(samples, MASK | {"classes": [0, 255]})) == {"no_geometry"}


def test_check_tries_the_augmentation():
    found = findings([{"image": np.ones((2, 3, 4))}], None, augment={"image": lambda array, rng: array.T})
    assert "changed the shape" in found["wrong_shape"].message


def extent(pixels):
    rows, columns = np.nonzero(pixels)
    return np.ptp(rows) + 1, np.ptp(columns) + 1


@pytest.mark.parametrize("codes", ["RAS", "SLP"])
def test_the_middle_slice_is_drawn_at_its_true_proportions_with_its_mask_and_its_cut(tmp_path, codes):
    """The mask is 10 x 20 voxels of 2 x 1 mm, so a square, and the crop is twice as high as it is wide."""
    mask, affine = np.zeros((30, 40, 3), np.uint8), np.diag([2, 1, 5, 1])
    mask[10:20, 10:30, 1] = 1
    sample = {
        "image": saved(tmp_path / "a.nii", mask * 0, affine),
        "mask": saved(tmp_path / "b.nii", mask, affine, codes),
    }
    recipe = {"fields": {"image": {"kind": "image", "crop_or_pad": [24, 24]}, "mask": MASK}}
    varlen.show(recipe, [sample]).plot(tmp_path / "batch.png")
    red, green, blue = np.asarray(Image.open(tmp_path / "batch.png").convert("RGB"), int)[:-70].transpose(2, 0, 1)
    height, width = extent((abs(red - 127) < 3) & (abs(green - 97) < 3) & (blue < 10))
    assert height > 80
    assert height == pytest.approx(width, abs=3)
    height, width = extent((red > 200) & (green < 60))
    assert height == pytest.approx(2 * width, abs=10)
