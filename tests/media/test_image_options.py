"""Intensities, channels, classes and the plane."""

import numpy as np
import pytest
import torch
from PIL import Image

import varlen
from tests.helpers import crop, import_monai, many, one, window
from tests.media.media import collated, refused, voxels
from tests.media.scans import saved
from varlen.io.images.stack import Stack

COLOURS = voxels(2, 48, 64, 3)


def watched(array, reads):
    """A stack that notes the shape of each read."""
    return Stack.of(array).map(lambda box: reads.append(box.shape) or box)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float64"])
def test_intensity_equals_monais_and_does_not_wrap(tmp_path, dtype):
    transforms = import_monai().transforms
    volume = voxels(5, 6, 7, dtype=dtype)
    expected = transforms.ScaleIntensityRange(50, 100, 0, 1, clip=True)(volume.astype(np.float32)).numpy()
    assert np.allclose(collated("image", volume, intensity=[50, 100]), expected)
    assert np.allclose(
        collated("image", saved(tmp_path / "a.nii", volume), intensity=[50, 100]), expected.transpose(2, 0, 1)
    )


def test_standardizing_is_by_the_whole_channel_whatever_is_cut():
    transforms = import_monai().transforms
    stack = voxels(6, 3, 4, 4) * np.array([1.0, 100, 0])[:, None, None]
    expected = transforms.NormalizeIntensity(channel_wise=True)(stack.swapaxes(0, 1)).numpy().swapaxes(0, 1)
    found = collated("image", stack, intensity="standardize", length=crop(2), crop_or_pad=[2, 2])
    assert np.allclose(found, expected[2:4, :, 1:3, 1:3], atol=1e-5)


def test_only_the_patch_is_read_and_nothing_while_measuring():
    reads = []
    scan, mask = watched(voxels(9, 8, 7), reads), watched(voxels(9, 8, 7) // 60, reads)
    patch = {"length": window(3), "crop_or_pad": [4, 5], "plane": {"policy": "window"}, "channels": 1}
    fields = {
        "scan": {"kind": "image", "intensity": [0, 9], **patch},
        "mask": {"kind": "image", "follows": "scan", "classes": ["a", "b"]},
    }
    samples = [{"scan": scan, "mask": mask}]
    varlen.measure({"fields": fields | {"scan": fields["scan"] | {"foreground": {"of": "mask"}}}}, samples)
    assert many(**fields)(samples)["scan"].shape == (1, 3, 1, 4, 5)
    assert reads == [(3, 4, 5)] * 2


def test_colour_slices_in_every_form_come_out_as_from_files(tmp_path):
    pictures = list(map(Image.fromarray, COLOURS))
    for at, picture in enumerate(pictures):
        picture.save(tmp_path / f"{at}.png")
    expected = collated("image", tmp_path, crop_or_pad=[32, 32])
    assert np.array_equal(expected, COLOURS.transpose(0, 3, 1, 2)[..., 8:40, 16:48])
    assert np.array_equal(collated("image", pictures, crop_or_pad=[32, 32]), expected)
    assert np.array_equal(collated("image", pictures[0], crop_or_pad=[32, 32]), expected[:1])
    np.save(tmp_path / "all.npy", COLOURS)
    for value in (COLOURS, list(COLOURS), torch.from_numpy(COLOURS), tmp_path / "all.npy"):
        assert np.array_equal(collated("image", value, crop_or_pad=[32, 32], channels_last=True), expected)
        refused("image", value, "wrong_shape", "channels_last: true", crop_or_pad=[32, 32])
        refused("image", value, "wrong_shape", "48 channels", channels=3)
    assert collated("image", COLOURS, crop_or_pad=[32, 32], channels_last=False).shape == (2, 48, 32, 32)


def test_channels_first_with_one_channel_also_where_no_sample_has_the_field():
    collate = one("image", channels=1, out_axis=2, crop_or_pad=[4, 4], optional=True)
    assert collate([{"x": voxels(3, 5, 6)}, {"x": voxels(2, 1, 4, 4)}])["x"].shape == (2, 1, 3, 4, 4)
    assert collate([{"x": None}])["x"].shape == (1, 1, 0, 4, 4)


def test_classes_of_a_mask():
    mask = np.array([[[0, 255, 255, 0]]], np.uint8)
    refused("image", mask, "out_of_range", r"holds 255.*classes: \[0, 255\]", classes=["background", "organ"])
    assert collated("image", mask, classes=[0, 255]).tolist() == [[[0, 1, 1, 0]]]
    assert collated("image", [[[4, 0, 2, 1, -100]]], classes=[0, 1, 2, 4]).tolist() == [[[3, 0, 2, 1, -100]]]
    assert collated("image", mask, classes=["a"], pad={"value": 255}).tolist() == mask.tolist()
    refused("image", mask / 510, "lossy_cast", "0.5", classes=["a", "b"])
    batch = one("image", classes=["a", "b"], options={"transforms": {"x": lambda mask: mask > 0}})(
        [mask, mask[..., :2]]
    )
    assert (batch["x"].dtype, batch["x"][1].tolist()) == (torch.int64, [[[0, 1, -100, -100]]])


def test_a_plane_window_visits_every_place_and_is_central_in_evaluation():
    stack, field = np.arange(20).reshape(1, 4, 5), {"crop_or_pad": [2, 3], "plane": {"policy": "window"}}
    torch.manual_seed(0)
    patches = one("image", **field)([stack] * 200)["x"]
    assert set(patches[:, 0, 0, 0].tolist()) == set(stack[0, :3, :3].ravel())
    assert torch.equal(patches - patches[..., :1, :1], torch.tensor(stack[:, :2, :3]).float().expand(200, 1, 2, 3))
    assert one("image", options={"train": False}, **field)([stack])["x"][0, 0, 0, 0] == 6


def test_the_plane_is_rounded_up_and_a_follower_with_it():
    collate = many(x={"kind": "image", "plane": {"multiple_of": 8}}, y={"kind": "image", "follows": "x"})
    batch = collate([{"x": stack, "y": stack} for stack in (voxels(2, 9, 3), voxels(2, 4, 8))])
    assert batch["x"].shape == batch["y"].shape == (2, 2, 16, 8)
    assert np.array_equal(batch.unpad("y")[0], voxels(2, 9, 3))


def test_cuts_in_the_plane_are_counted():
    collate = one("image", length=crop(3), crop_or_pad=[4, 4])
    collate([voxels(2, 5, 4), voxels(5, 9, 9), voxels(5, 4, 4), voxels(3, 2, 4)])
    assert collate.stats().fields["x"].cropped == 3


def patches(share, length=None):
    patch = {"length": length or window(3), "crop_or_pad": [3, 5], "plane": {"policy": "window"}}
    mask = {"kind": "image", "follows": "x", "optional": True}
    torch.manual_seed(0)
    return many(x={"kind": "image", "foreground": {"of": "y", "share": share}, **patch}, y=mask)


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0, 3), (0.3, 95, 145), (1, 400, 400)])
def test_a_share_of_the_windows_is_centred_on_the_foreground(share, least, most):
    mask = np.zeros((20, 20, 20))
    mask[5, 6, 7] = 1
    batch = patches(share)([{"x": mask, "y": mask}] * 400)
    assert torch.equal(batch["x"], batch["y"])
    assert least <= batch["y"][:, 1, 1, 2].sum() <= most


def test_every_foreground_voxel_is_drawn_also_at_an_edge_and_an_empty_mask_gets_any_window():
    mask, scan = np.zeros((9, 9, 9)), np.arange(729).reshape(9, 9, 9)
    mask[0, 0, 8], mask[8, 4, 0], mask[8, 8, 8] = 1, 2, 3
    assert set(patches(1)([{"x": scan, "y": mask}] * 40)["y"].amax((1, 2, 3)).tolist()) == {1, 2, 3}
    for nothing in (mask * 0, None):
        assert len(patches(1)([{"x": scan, "y": nothing}] * 40)["x"][:, 0, 0, 0].unique()) > 20
    slabs = patches(1, {"policy": "split", "max": 3})([{"x": scan, "y": mask}])["y"].amax((1, 2, 3)).tolist()
    assert slabs in ([1, 0, 2], [1, 0, 3])


@pytest.mark.parametrize(
    ("leader", "follower", "words"),
    [
        ({"intensity": [5, 5]}, {}, "x.intensity"),
        ({"intensity": [0, 1], "dtype": "int16"}, {}, "x.intensity"),
        ({"intensity": [0, 1], "classes": ["a"]}, {}, "x.intensity"),
        ({"orient": "RAL"}, {}, "x.orient"),
        ({"key": []}, {}, "x.key"),
        ({"plane": {"policy": "window"}}, {}, "x.plane.policy"),
        ({"plane": {"multiple_of": 2}, "crop_or_pad": [3, 3]}, {}, "x.plane.multiple_of"),
        ({"foreground": {"of": "y"}}, {}, "x.foreground"),
        ({"foreground": {"of": "x"}, "length": window(3)}, {}, "x.foreground.of"),
        ({"foreground": {"of": "y"}, "length": window(3, keep_first=1)}, {}, "x.length.keep_first"),
        ({}, {"orient": "RAS"}, "y.orient"),
        ({}, {"plane": {"multiple_of": 2}}, "y.plane"),
        ({"kind": "array", "key": ["a", "b"]}, {}, "x.key.*each"),
    ],
)
def test_options_that_cannot_work(leader, follower, words):
    with pytest.raises(varlen.RecipeError, match=f"fields.{words}"):
        many(x={"kind": "image", **leader}, y={"kind": "image", "follows": "x", **follower})


@pytest.mark.parametrize("transforms", [None, {"x": lambda stack: stack}])
def test_the_way_back_keeps_the_order_of_an_arrays_or_a_files_own_axes(tmp_path, transforms):
    def back(value, **field):
        return one("image", options={"transforms": transforms}, **field)([value]).unpad("x", original=True)[0]

    array = voxels(5, 6, 7, 8)
    np.save(tmp_path / "a.npy", array)
    for axis, last, channels in [(0, False, 1), (1, False, 0), (-1, False, 0), (2, True, 3), (3, True, 2)]:
        for value in (array, tmp_path / "a.npy"):
            assert np.array_equal(back(value, axis=axis, channels_last=last), np.moveaxis(array, channels, -1))
    assert np.array_equal(back(saved(tmp_path / "a.nii", array[0], affine=None)), array[0])


def test_slices_of_several_dtypes_never_pass_white(tmp_path):
    slices = [np.full((2, 2), 255, np.uint8), np.full((2, 2), 65535, np.uint16)]
    assert collated("image", slices, intensity="full_range").max() == 1
    for at, each in enumerate(slices):
        np.save(tmp_path / f"{at}.npy", each)
    refused("image", tmp_path, "out_of_range", "65535", intensity="full_range")


@pytest.mark.parametrize(
    ("field", "form"),
    [
        ({}, np.asarray),
        ({"intensity": [0, 1]}, list),
        ({"key": ["x", "x"]}, np.asarray),
        ({"kind": "line_image"}, lambda stack: stack[0]),
    ],
)
def test_the_later_slabs_of_a_refilled_array_are_its_own(field, form):
    class Refilling:
        array = np.zeros((6, 6, 6), np.float32)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.array[...] = index / 8
            return {"x": form(self.array)}

    fields = {"x": {"kind": "image", "length": {"policy": "split", "max": 2}, **field}}
    for batch in varlen.build_loader({"fields": fields, "batching": {"batch_size": 1}}, Refilling()):
        assert (batch["x"] == batch.indices[0] / 8).all()
