"""Masks and channels come out in their scan's axes, or there is an error that says how the grids differ."""

import nibabel
import numpy as np
import pydicom
import pytest
import torch

import varlen
from tests.helpers import many, rows
from tests.media.media import collated, refused, series, voxels
from tests.media.scans import OBLIQUE, ORIENTATIONS, converted, reoriented, saved

VOLUME = voxels(5, 6, 7)
MASK = {"kind": "image", "follows": "image", "dtype": "int64"}


def pair(image, mask, options=None, **leader):
    batch = many(image={"kind": "image", **leader}, mask=MASK, options=options)([{"image": image, "mask": mask}])
    return batch["image"][0].numpy(), batch["mask"][0].numpy()


def test_a_real_mask_in_all_48_orientations(data, tmp_path):
    root, row = data / "volumes", rows(data / "volumes/manifest.jsonl")[0]
    truth = nibabel.load(root / row["mask"])
    for codes in ORIENTATIONS:
        nibabel.save(reoriented(truth, codes), tmp_path / "mask.nii")
        _, mask = pair(root / row["image"], tmp_path / "mask.nii")
        assert np.array_equal(mask, np.moveaxis(truth.get_fdata(), 2, 0)), codes


@pytest.mark.parametrize("policy", ["window", "subsample"])
def test_an_oblique_mask_in_all_48_orientations_under_cuts(tmp_path, policy):
    scan = saved(tmp_path / "scan.nii", VOLUME, codes="PIR")
    cuts = {"length": {"source": "noise", "policy": policy, "max": 3}, "crop_or_pad": [4, 5]}
    for codes in ORIENTATIONS:
        image, mask = pair(
            scan, saved(tmp_path / "mask.nii.gz", VOLUME, codes=codes), plane={"policy": "window"}, **cuts
        )
        assert np.array_equal(image, mask), codes


@pytest.mark.parametrize("step", ["mean", "first", "normal"])
@pytest.mark.parametrize("codes", [None, "RAS", "ILP"])
def test_a_real_tilted_uneven_series_and_a_nifti_mask_made_from_it(data, tmp_path, step, codes):
    folder = data / "volumes/ct_head"
    values, affine = converted(folder, step)
    path = saved(tmp_path / "bone.nii", (values > 300).astype(np.uint8), affine, codes)
    image, mask = pair(folder, path)
    assert mask.any()
    assert np.array_equal(image > 300, mask)


def test_a_real_series_follows_a_nifti_and_refuses_a_shifted_one(data, tmp_path):
    folder = data / "volumes/ct_head"
    values, affine = converted(folder)
    assert np.array_equal(*pair(saved(tmp_path / "a.nii", values, affine, "ASR"), folder))
    for moved in (affine + np.outer([0, 0, 4, 0], [0, 0, 0, 1]), affine * [1, 1, 2, 1], affine * [1, 1, -1, 1]):
        with pytest.raises(varlen.SampleError, match="grid differs"):
            pair(folder, saved(tmp_path / "a.nii", values, moved))


def test_dicom_with_unequal_pixel_spacings_lies_where_nibabel_puts_it(tmp_path):
    wrappers = pytest.importorskip("nibabel.nicom.dicomwrappers")
    folder = series(tmp_path / "ct", [0, 3, 6], PixelSpacing=[0.5, 2], SliceThickness=3)
    first = wrappers.wrapper_from_data(pydicom.dcmread(folder / "0.dcm"))
    affine = np.diag([-1, -1, 1, 1]) @ first.affine * [1, 1, -1, 1]
    _, mask = pair(folder, saved(tmp_path / "a.nii", voxels(4, 5, 3), affine, "RAS"))
    assert np.array_equal(mask, np.moveaxis(voxels(4, 5, 3), 2, 0))


@pytest.mark.parametrize(
    ("volume", "affine", "words"),
    [
        (VOLUME[:, :, :6], OBLIQUE, "6 x 5 x 6 voxels against 7 x 5 x 6"),
        (VOLUME, OBLIQUE * [1, 1.1, 1, 1], r"spacing is 2\.5 x 0\.7 x 0\.99 against 2\.5 x 0\.7 x 0\.9"),
        (VOLUME, OBLIQUE @ nibabel.affines.from_matvec(np.eye(3), [0.5, 0, 0]), r"shifted by 0\.5 voxels"),
        (VOLUME, nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2)) @ OBLIQUE, "rotated by 11"),
    ],
)
def test_grids_that_differ_are_an_error_also_while_measuring(tmp_path, volume, affine, words):
    sample = {"image": saved(tmp_path / "a.nii", VOLUME), "mask": saved(tmp_path / "b.nii", volume, affine, "LSA")}
    recipe = {"fields": {"image": {"kind": "image"}, "mask": MASK}}
    for run in (varlen.build_collator(recipe), lambda samples: varlen.measure(recipe, samples)):
        with pytest.raises(varlen.SampleError, match=words) as caught:
            run([sample])
        assert (caught.value.reason, caught.value.field) == ("geometry", "mask")


def test_rounded_headers_and_other_units_are_the_same_grid():
    scan, mask = nibabel.Nifti1Image(VOLUME, OBLIQUE), nibabel.Nifti1Image(VOLUME, OBLIQUE.round(3))
    assert np.array_equal(*pair(scan, mask))
    in_microns = nibabel.Nifti1Image(VOLUME, OBLIQUE * [[1000], [1000], [1000], [1]])
    scan.header.set_xyzt_units("mm"), in_microns.header.set_xyzt_units("micron")
    assert np.array_equal(*pair(scan, reoriented(in_microns, "ILP")))


def test_orient_gives_what_nibabel_gives_and_an_array_follows_as_it_was_stored(tmp_path):
    stored = reoriented(nibabel.Nifti1Image(VOLUME, OBLIQUE), "SLA")
    for codes in ORIENTATIONS:
        image, mask = pair(stored, np.moveaxis(stored.dataobj, 2, 0), orient=codes)
        assert np.array_equal(image, np.moveaxis(reoriented(stored, codes).dataobj, 2, 0))
        assert np.array_equal(image, mask)
    refused("image", VOLUME, "geometry", "orient: RAS", orient="RAS")
    nibabel.save(nibabel.Nifti1Image(VOLUME, None), tmp_path / "nowhere.nii")
    refused("image", tmp_path / "nowhere.nii", "geometry", "orient: RAS", orient="RAS")


def test_transforms_get_aligned_arrays_and_may_resample(tmp_path):
    scan, mask = saved(tmp_path / "a.nii", VOLUME), saved(tmp_path / "b.nii", VOLUME, codes="ILP")
    assert np.array_equal(*pair(scan, mask, {"transforms": dict.fromkeys(["image", "mask"], lambda a: a[1:, ::2])}))
    fine = saved(tmp_path / "c.nii", VOLUME.repeat(2, 0), OBLIQUE * [0.5, 1, 1, 1], "ILP")
    assert np.array_equal(*pair(scan, fine, {"transforms": {"mask": lambda mask: mask[:, ::2]}}))


def test_a_list_of_keys_gives_channels_in_the_axes_of_the_first(tmp_path):
    sample = {
        "t1": saved(tmp_path / "t1.nii", VOLUME),
        "t2": saved(tmp_path / "t2.nii.gz", VOLUME + 1, codes="ILP"),
        "both": reoriented(nibabel.Nifti1Image(np.stack([VOLUME + 2, VOLUME + 3], -1), OBLIQUE), "ASL"),
        "array": np.moveaxis(VOLUME, 2, 0) + 4.0,
    }
    collate = many(x={"kind": "image", "key": list(sample), "out_axis": 2})
    expected = torch.from_numpy(np.stack([np.moveaxis(VOLUME, 2, 0) + add for add in range(5)])).float()
    assert torch.equal(collate([sample])["x"][0], expected)
    assert torch.equal(collate([tuple(sample.values())])["x"][0], expected)
    for key, other in (("t2", saved(tmp_path / "far.nii", VOLUME, np.eye(4))), ("array", VOLUME)):
        with pytest.raises(varlen.SampleError, match=f"'{key}'.*'t1'") as caught:
            collate([sample | {key: other}])
        assert caught.value.reason == "geometry"
    with pytest.raises(varlen.SampleError, match="'t2' is None"):
        collate([sample | {"t2": None}])
    assert collated("image", VOLUME, key=["x"]).shape == (5, 1, 6, 7)


def test_two_uneven_series_must_have_the_same_gaps(tmp_path):
    scan, same, other = (
        series(tmp_path / name, heights, [1, 2, 3, 4], PixelSpacing=[1, 1])
        for name, heights in {"scan": [0, 1, 3, 7], "same": [0, 1, 3, 7], "other": [0, 2, 3, 7]}.items()
    )
    assert np.array_equal(*pair(scan, same))
    with pytest.raises(varlen.SampleError, match="gaps between its slices"):
        pair(scan, other)
