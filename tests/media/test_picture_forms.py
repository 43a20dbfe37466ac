"""One value means the same in every form, and a file is read whole and true or refused."""

import base64
import functools
import gzip
import io
import struct
import zlib
from pathlib import Path

import datasets
import imagecodecs
import nibabel
import numpy as np
import pyarrow as pa
import pydicom
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

import varlen
from tests.helpers import crop, one
from tests.media.media import collated, dicom, refused, save, voxels
from tests.media.videos import video
from varlen.io.images.photos import Photo

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF")
XMP = '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
COLLATORS = {"picture": one("picture"), "image": one("image"), "line_image": one("line_image", channels=3)}
COLOURS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def encoded(image, form, **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def in_mode(mode, height, width, seed):
    rng = np.random.default_rng(seed)
    if mode in ("F", "I"):
        return Image.fromarray(
            rng.random((height, width), np.float32) if mode == "F" else voxels(height, width, dtype="i4")
        )
    image = Image.frombytes(mode, (width, height), rng.bytes(4 * height * width))
    if mode in ("P", "PA"):
        image.putpalette(rng.bytes(768))
    return image


@functools.cache
def can_write(mode, form):
    try:
        Image.open(io.BytesIO(encoded(in_mode(mode, 5, 5, 0), form))).load()
    except (OSError, ValueError, KeyError):
        return False
    return True


def outcome(kind, value):
    """The pixels that a field, or a chat's processor, gets."""
    if kind == "chat":
        return np.asarray(Photo(value, None).read())
    return COLLATORS[kind]([{"x": value}])["x"][0].numpy()


def on_white(image):
    """What Pillow shows."""
    paper = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB"))


@pytest.mark.parametrize("form", FORMATS)
@settings(max_examples=2, deadline=None, derandomize=True)
@given(
    height=st.integers(5, 9),
    width=st.integers(5, 9),
    seed=st.integers(0, 99),
    orientation=st.sampled_from([6, 1, 3, 5]),
)
def test_all_forms_of_a_picture_give_one_batch(tmp_path_factory, form, height, width, seed, orientation):
    path, exif = tmp_path_factory.mktemp("forms") / "picture", Image.Exif()
    exif[274] = orientation
    written = set()
    for mode in filter(lambda mode: can_write(mode, form), Image.MODES):
        path.write_bytes(content := encoded(in_mode(mode, height, width, seed), form, exif=exif))
        if (stored := Image.open(io.BytesIO(content)).mode) in written and form in ("AVIF", "WEBP"):
            continue  # these convert every mode to one of a few
        written.add(stored)
        decoded = datasets.Image().decode_example({"bytes": content, "path": None})
        for kind in ("picture", "line_image", "image", "chat"):
            forms = [content, {"bytes": content, "path": "gone.png"}, {"bytes": None, "path": str(path)}]
            forms += [pa.scalar(content), f"data:image/png;base64,{base64.b64encode(content).decode()}"]
            forms += [Image.open(io.BytesIO(content))]
            if (kind, mode, form) != ("image", "RGBX", "TIFF"):  # whose fourth channel a stack keeps and Pillow drops
                forms += [decoded]
            expected = outcome(kind, path)
            for value in forms:
                assert np.array_equal(outcome(kind, value), expected), (mode, kind, type(value))
        if decoded.mode[0] not in "IF":
            assert np.abs(outcome("chat", path).astype(int) - on_white(decoded)).max() <= 1, mode
        if decoded.mode in ("1", "L", "LA", "RGB", "RGBA", "I;16", "F"):
            array = np.array(decoded.convert("L")) > 0 if decoded.mode == "1" else np.array(decoded)
            tensor = torch.from_numpy(array).movedim(-1, 0) if array.ndim == 3 else torch.from_numpy(array)
            for kind in ("picture", "chat"):
                for value in (array, tensor):
                    assert np.array_equal(outcome(kind, value), outcome(kind, path)), (mode, kind, type(value))


def test_a_column_of_the_datasets_library_is_read_as_its_files(tmp_path):
    pages = [Image.fromarray(page) for page in voxels(5, 6, 7)]
    content = encoded(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    (tmp_path / "a.tif").write_bytes(content)
    rows = [{"bytes": content, "path": None}, {"bytes": None, "path": str(tmp_path / "a.tif")}]
    dataset = datasets.Dataset.from_dict({"x": rows}).cast_column("x", datasets.Image())
    [batch] = varlen.build_loader({"fields": {"x": {"kind": "image"}}, "batching": {"batch_size": 2}}, dataset)
    for found in (*batch["x"], *one("image")(list(dataset))["x"], collated("image", Image.open(io.BytesIO(content)))):
        assert np.array_equal(found, voxels(5, 6, 7))
    refused("picture", dataset[0]["x"], "wrong_shape", "5 slices")


def test_pictures_and_videos_of_the_datasets_library_are_opened_by_varlen(tmp_path):
    """So only their headers are read while measuring, and a damaged one is rejected like any file."""
    files = {"x": b"P5 2 1 4095\n" + struct.pack(">HH", 1000, 4095), "v": video(tmp_path / "a.mp4", 3).read_bytes()}
    columns = {
        name: [{"bytes": each, "path": None}, {"bytes": each[:-2], "path": None}] for name, each in files.items()
    }
    dataset = datasets.Dataset.from_dict(columns).cast_column("x", datasets.Image())
    for name, data in (("x", dataset), ("v", dataset.cast_column("v", datasets.Video()))):
        recipe = {"fields": {name: {"kind": "image"}}, "on_error": "reject", "batching": {"batch_size": 2}}
        [batch] = varlen.build_loader(recipe, data)
        assert np.array_equal(batch[name], [collated("image", files[name])])


def test_scans_as_bytes(tmp_path):
    stack = voxels(3, 6, 7, dtype="int16")
    nifti = nibabel.Nifti1Image(np.moveaxis(stack, 0, 2), np.eye(4)).to_bytes()
    np.save(tmp_path / "a.npy", stack)
    slices = [save(dicom(stack[z], z), tmp_path / "a.dcm").read_bytes() for z in (2, 0, 1)]
    whole = [save(dicom(stack), tmp_path / "a.dcm").read_bytes(), (tmp_path / "a.npy").read_bytes(), nifti]
    for value in (*whole, gzip.compress(nifti), slices):
        assert np.array_equal(collated("image", value), stack)
    for content in (*whole, gzip.compress(nifti)):
        refused("image", content[:-20], "corrupt_file", "file in memory")


def test_a_picture_that_was_drawn_on_is_not_read_from_its_file(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        image.putpixel((0, 0), 9)
        assert collated("image", image)[0, 0, 0] == 9


def test_a_list_of_pil_images_keeps_its_order(tmp_path):
    for shade in range(3):
        Image.new("L", (4, 4), shade).save(tmp_path / f"{shade}.png")
    slices = [Image.open(tmp_path / "2.png"), {"path": str(tmp_path / "0.png")}, Image.open(tmp_path / "1.png").copy()]
    assert collated("image", slices)[:, 0, 0].tolist() == [2, 0, 1]


def test_a_palette_gives_colours_unless_the_field_is_a_mask():
    red = Image.new("P", (4, 4), 0)
    red.putpalette([255, 0, 0])
    for form in ("PNG", "TIFF", "GIF", "BMP"):
        assert collated("image", encoded(red, form), intensity=[0, 255])[0, :, 0, 0].tolist() == [1, 0, 0]
        assert collated("image", encoded(red, form), classes=["a"]).tolist() == np.zeros((1, 4, 4)).tolist()


def test_dicom_with_a_palette_and_a_dose_with_a_slope_of_one(tmp_path):
    path = Path(pydicom.__file__).parent / "data/test_files/examples_palette.dcm"
    stored = pydicom.dcmread(path)
    colours = pydicom.pixels.apply_color_lut(stored.pixel_array, stored) >> 8
    assert np.array_equal(collated("image", path)[0], colours.transpose(2, 0, 1))
    assert np.array_equal(collated("line_image", path, channels=3), colours.transpose(2, 0, 1))
    assert np.array_equal(collated("image", path, dtype="int64")[0], stored.pixel_array)
    dose = dicom(np.full((2, 2), 1254, np.uint16), DoseGridScaling=1e-3, RescaleSlope=1, RescaleIntercept=0)
    assert np.allclose(collated("image", save(dose, tmp_path / "dose.dcm")), 1.254)
    dose.RescaleSlope = 2
    refused("image", save(dose, tmp_path / "dose.dcm"), "wrong_type", "DoseGridScaling")


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(height, width, depth, rows):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_every_depth_is_read_as_stored_and_a_picture_scales_it_to_its_own_white(tmp_path):
    deep = np.random.default_rng(0).integers(0, 2**16, (5, 6, 3), np.uint16)
    for content, stored, white in [
        (b"P5 2 1 4095\n" + struct.pack(">HH", 1000, 4095), [[[1000, 4095]]], 4095),
        (b"P2 2 1 100\n7 99\n", [[[7, 99]]], 100),
        (b"P6 1 1 15\n\1\2\17", [[[[1]], [[2]], [[15]]]], 15),
        (png(1, 4, 2, b"\0\x1b"), [[[0, 1, 2, 3]]], 3),
        (imagecodecs.png_encode(deep), deep.transpose(2, 0, 1)[None], 65535),
        (imagecodecs.jpeg2k_encode(deep, codecformat="jp2"), deep.transpose(2, 0, 1)[None], 65535),
        (imagecodecs.jpeg2k_encode(deep[..., 0] >> 4, bitspersample=12), deep[None, ..., 0] >> 4, 4095),
    ]:
        assert np.array_equal(collated("image", content), stored)
        assert np.array_equal(collated("image", Image.open(io.BytesIO(content))), stored)
        if b"jP" not in content[:8]:
            (tmp_path / "deep").write_bytes(content)
            with Image.open(tmp_path / "deep") as decoded:
                decoded.load()
                assert np.array_equal(collated("image", decoded), stored)
        assert np.allclose(collated("picture", content), np.divide(stored, white)[0], atol=2e-3)
    assert np.array_equal(
        collated("image", imagecodecs.png_encode(deep[..., :2].copy()))[0], deep[..., :2].transpose(2, 0, 1)
    )
    refused("image", b"P6 1 1 65535\n" + bytes(6), "wrong_type", "over 8 bits")
    for array in (np.full((5, 5), 1000), np.full((5, 5), 200.0)):
        refused("picture", array, "out_of_range", "intensity")


def test_orientation_in_xmp_and_after_a_pngs_pixels():
    image, exif = Image.fromarray(COLOURS), Image.Exif()
    exif[274] = 6
    plain = encoded(image, "PNG")
    late = [chunk(b"eXIf", exif.tobytes()[6:]), chunk(b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + XMP.encode())]
    files = [plain[:-12] + each + plain[-12:] for each in late] + [plain[:33] + late[1] + plain[33:]]
    files += [encoded(image, form, xmp=XMP.encode()) for form in ("JPEG", "WEBP")]
    for content in (*files, encoded(image, "TIFF", tiffinfo={700: XMP.encode()})):
        shown = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
        assert Photo(content, None).size == shown.shape[:2] == (8, 6)
        assert np.array_equal(collated("picture", content, dtype="uint8"), shown.transpose(2, 0, 1))


@pytest.mark.parametrize("form", FORMATS)
def test_a_truncated_picture_is_refused_whatever_pillow_is_told(form, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    content = encoded(in_mode("RGB", 48, 48, 0), form)
    for share in (0.05, 0.5, 0.9):
        refused("picture", content[: int(len(content) * share)], "corrupt_file", "file in memory")
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_pixels_that_end_early_in_good_order_are_refused_and_blank_ones_are_not():
    refused("picture", png(4, 2, 8, b"\0\7\7" * 3), "corrupt_file", "end before")
    assert collated("image", png(4, 2, 8, bytes(12))).shape == (1, 4, 2)
    content = encoded(in_mode("RGB", 48, 48, 0), "JPEG")
    refused("picture", content[: len(content) // 2] + b"\xff\xd9", "corrupt_file", "end before")
    grey = encoded(Image.new("RGB", (48, 48), (128,) * 3), "JPEG")
    assert (collated("picture", grey, dtype="uint8") == 128).all()


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}])
def test_every_kind_of_jpeg_has_pillows_pixels_and_is_refused_in_part(options):
    content = encoded(in_mode("RGB", 45, 61, 0), "JPEG", **options)
    for whole in (content, content + b"a camera's trailer"):
        assert np.array_equal(outcome("chat", whole), Image.open(io.BytesIO(content)))
    refused("picture", content[:-200], "corrupt_file", "truncated")


def test_a_fourth_channel_that_is_no_alpha_is_not_taken_for_one(tmp_path):
    bands = np.dstack([COLOURS, np.zeros((6, 8), np.uint8)])
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb", extrasamples=[0])
    assert np.array_equal(collated("picture", tmp_path / "a.tif", dtype="uint8"), COLOURS.transpose(2, 0, 1))
    assert np.array_equal(collated("picture", tmp_path / "a.tif", dtype="uint8", channels=4), bands.transpose(2, 0, 1))
    assert (collated("image", Image.fromarray(bands), channels=3) == 255).all()


def test_only_the_first_and_the_kept_frames_of_a_folder_are_opened(tmp_path):
    for number in range(30):
        content = encoded(Image.new("L", (4, 4), number), "PNG") if number in (0, 14, 15) else b"never opened"
        (tmp_path / f"{number}.png").write_bytes(content)
    for value in (tmp_path, list(tmp_path.iterdir())):
        assert collated("image", value, length=crop(2))[:, 0, 0].tolist() == [14, 15]


def test_what_would_give_other_values_than_meant(tmp_path):
    scan = voxels(2, 3, 4)
    shifted = one("image", options={"transforms": {"x": lambda x: (x - 100) / 50}})([scan])["x"][0]
    assert np.allclose(shifted, (scan - 100.0) / 50)
    refused("image", np.where(scan == scan.max(), np.nan, scan), "not_finite", "standardize", intensity="standardize")
    frames = voxels(5, 20, 24, 3)
    refused("image", frames, "wrong_shape", "channels_last", out_axis=2)
    refused("image", frames[..., 0], "wrong_shape", "channels: 1", out_axis=2)
    assert collated("image", frames, out_axis=2, channels_last=True).shape == (3, 5, 20, 24)
    np.save(tmp_path / "a.npy", scan)
    assert np.array_equal(collated("image", tmp_path / "a.npy", axis=2), collated("image", scan, axis=2))
    tifffile.imwrite(tmp_path / "a.tif", scan, photometric="minisblack")
    refused("image", tmp_path / "a.tif", "wrong_shape", "axis: 2", axis=2)


def test_a_picture_keeps_the_fractions_that_its_header_rescales_it_to():
    image = nibabel.Nifti1Image(stored := voxels(6, 7, dtype="int16"), np.eye(4))
    image.header.set_slope_inter(2**-7, 0)
    for field in ({}, {"intensity": "stored"}):
        assert np.array_equal(collated("picture", image.to_bytes(), **field), [stored / 128] * 3)


def test_channels_of_different_depths_are_each_scaled_by_their_own_white():
    sample = {"grey": np.full((1, 2, 2), 255, np.uint8), "depth": np.full((1, 2, 2), 65535, np.uint16)}
    for keys in (["grey", "depth"], ["depth", "grey"]):
        assert (one("image", key=keys, intensity="full_range")([sample])["x"] == 1).all()


@pytest.mark.parametrize("count", [2, 4])
def test_the_channels_of_a_microscope_are_one_picture_and_none_is_dropped(tmp_path, count):
    bands = voxels(count, 6, 7)
    tifffile.imwrite(tmp_path / "1.tif", bands, imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite(tmp_path / "2.tif", bands, photometric="minisblack", planarconfig="separate")
    for path in tmp_path.iterdir():
        assert np.array_equal(collated("picture", path, channels=count, dtype="uint8"), bands)
        refused("picture", path, "wrong_shape", "Set channels")
    assert np.array_equal(collated("image", tmp_path), [bands, bands])
