import io
import shutil

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from tests.media.media import collated, cut, dicom, enhanced, refused, save, series, voxels
from varlen.errors import MissingExtraError
from varlen.io.images.volumes import open_volume

STACK = voxels(3, 6, 8, dtype="int16")


def order(value):
    """Which of the slices that `series` wrote comes at each place."""
    return collated("image", value)[:, 0, 0].tolist()


@pytest.mark.parametrize("name", ["{}.dcm", "IM{}", "1.2.840.{}", "{}.img"])
def test_slices_with_one_instance_number_are_ordered_by_position(tmp_path, name):
    folder = series(tmp_path / "ct", [10, -2.5, 2.5, 0], name=name)
    assert order(folder) == order([str(path) for path in folder.iterdir()]) == [1, 3, 2, 0]


def test_position_is_along_the_normal_and_outranks_the_instance_number(tmp_path):
    for place, (x, z) in enumerate([(1, 0), (3, 1), (2, 2)]):
        sagittal = {"ImagePositionPatient": [x, 0, z], "ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}
        save(dicom(np.full((2, 2), place, "uint8"), InstanceNumber=place, **sagittal), tmp_path / f"{place}")
    assert order(tmp_path) == [1, 2, 0]  # the normal is -x


def test_without_positions_numbers_and_then_names_give_the_order(tmp_path):
    assert order(series(tmp_path / "numbered", [None] * 3, [2, 3, 1])) == [2, 0, 1]
    assert order(series(tmp_path / "named", [None] * 12)) == list(range(12))


def test_each_slice_has_its_own_slope_and_intercept(tmp_path):
    for z, (slope, intercept) in enumerate([(1, 0), (2.5, 0), (1, -1024), (0.1, 0.2)]):
        dataset = dicom(np.full((2, 2), 10, "uint16"), z, RescaleSlope=slope, RescaleIntercept=intercept)
        save(dataset, tmp_path / f"{z}.dcm")
    assert collated("image", tmp_path, dtype="float64")[:, 0, 0].tolist() == [10, 25, -1014, 1.2]


def test_enhanced_frames_are_ordered_and_rescaled_one_by_one(tmp_path):
    path = save(enhanced(STACK, [5, 1, 3], [1, 2, 2.5]), tmp_path / "scan")
    expected = np.stack([STACK[1] * 2, STACK[2] * 2.5, STACK[0]]) - 1
    assert np.array_equal(collated("image", path), expected)
    assert np.array_equal(open_volume(path, None).take(np.array([0, 2])), expected[[0, 2]])


@pytest.mark.parametrize("z", [None, 7])
@pytest.mark.parametrize(
    "syntax",
    [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless],
)
def test_frames_without_positions_keep_their_order_in_any_transfer_syntax(tmp_path, syntax, z):
    dataset = dicom(STACK, z)
    if syntax.is_compressed:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax
    path = save(dataset, tmp_path / "scan.dcm")
    assert np.array_equal(collated("image", path), STACK)
    assert np.array_equal(collated("image", path, length={"source": "noise", "max": 1}), STACK[1:2])
    refused("image", cut(path, 0.9), "corrupt_file", "scan.dcm")


def test_old_files_without_a_preamble_and_colour_files(tmp_path):
    dataset = dicom(STACK)
    del dataset.file_meta
    dataset.save_as(tmp_path / "old", implicit_vr=True)
    assert np.array_equal(collated("image", tmp_path / "old"), STACK)
    colours = voxels(2, 6, 8, 3)
    path = save(dicom(colours, colour=True), tmp_path / "colour.dcm")
    assert np.array_equal(collated("image", path), colours.transpose(0, 3, 1, 2))


def test_compressed_pixels_are_decoded_or_name_their_plugin(tmp_path):
    pixels, encoded = voxels(6, 8), io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG2000", no_jp2=True)
    dataset = dicom(pixels, PixelData=pydicom.encaps.encapsulate([encoded.getvalue()]))
    dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    assert np.array_equal(collated("image", save(dataset, tmp_path / "a.dcm")), pixels[None])
    if not pydicom.pixels.get_decoder(uid.JPEGLSLossless).is_available:
        dataset.file_meta.TransferSyntaxUID = uid.JPEGLSLossless
        with pytest.raises(MissingExtraError, match=r"JPEG-LS.*pyjpegls"):
            collated("image", save(dataset, tmp_path / "b.dcm"))


def test_stray_files_are_passed_over(tmp_path):
    folder = series(tmp_path / "ct", [0, 1, 2])
    for name in (".DS_Store", "._0.dcm", "README", "notes.txt", "Thumbs.db", "mask.nii.gz"):
        (folder / name).write_text("not a slice")
    (folder / "reports").mkdir()
    Image.new("L", (5, 4)).save(folder / "preview.png")
    for name, kind in [("DICOMDIR", uid.MediaStorageDirectoryStorage), ("rs.dcm", uid.RTStructureSetStorage)]:
        other = pydicom.Dataset()
        other.SOPClassUID, other.SOPInstanceUID = kind, "1.2"
        other.save_as(folder / name, implicit_vr=True, enforce_file_format=True)
    assert order(folder) == [0, 1, 2]
    refused("image", [folder / "0.dcm", folder / "rs.dcm"], "corrupt_file", "rs.dcm")


@pytest.mark.parametrize(
    ("intruder", "words"),
    [
        (dicom(STACK[0, :4, :5], 3, SeriesInstanceUID="1.9"), "2 series"),
        (dicom(STACK[0, :4, :5], 1), "one position"),
        (dicom(STACK[0, :4, :5]), "slices without"),
        (dicom(STACK[0, :4, :5], 3, ImageOrientationPatient=[0, 1, 0, 0, 0, -1]), "orientations"),
        (dicom(STACK[0], 3), "shapes"),
    ],
)
def test_a_folder_that_is_not_one_stack(tmp_path, intruder, words):
    save(intruder, series(tmp_path / "ct", [0, 1, 2]) / "other.dcm")
    refused("image", tmp_path / "ct", "wrong_shape", f"{words}.*other.dcm")


@pytest.mark.parametrize(
    ("heights", "numbers"),
    [
        ([0, 2, 6], [1, 2, 4]),
        ([8, 4, 2, 0], [1, 3, 4, 5]),
        ([0, 2, 6, 8], None),
        ([0, 2, 4, 6, 8, 12], None),
        ([None] * 4, [1, 2, 4, 5]),
    ],
)
def test_a_missing_slice_is_an_error_unless_the_files_are_listed(tmp_path, heights, numbers):
    folder = series(tmp_path / "ct", heights, numbers)
    refused("image", folder, "missing_file", "missing slice between")
    assert len(order(list(folder.iterdir()))) == len(heights)


@pytest.mark.parametrize(
    ("heights", "numbers"),
    [([0, 2, 6, 8], [1, 2, 3, 4]), ([0, 2, 4, 6], [1, 2, 5, 6]), ([0, 1, 2, 3, 5, 7], None), ([0, 1, 2, 10], None)],
)
def test_uneven_spacing_or_numbering_alone_is_no_missing_slice(tmp_path, heights, numbers):
    assert order(series(tmp_path / "ct", heights, numbers)) == list(range(len(heights)))


def test_any_inner_slice_lost_from_a_real_uneven_series_is_noticed(data, tmp_path):
    paths = sorted((data / "volumes/ct_head").iterdir())
    for lost in paths[1:-1]:
        folder = tmp_path / lost.stem
        folder.mkdir()
        for path in set(paths) - {lost}:
            (folder / path.name).symlink_to(path)
        refused("image", folder, "missing_file", f"'{int(lost.stem) - 1}.dcm' and '{int(lost.stem) + 1}.dcm'")


@pytest.mark.parametrize("name", ["{}.dcm", "IM{}"])
def test_a_slice_cut_at_any_byte_never_gives_a_shorter_stack(tmp_path, name):
    last = series(tmp_path / "ct", [0, 1], name=name) / name.format(1)
    content = last.read_bytes()
    for size in range(0, len(content), 7):
        last.write_bytes(content[:size])
        refused("image", last.parent, "corrupt_file", last.name)


@pytest.mark.parametrize("count", [2, 4, -1])
def test_a_frame_count_that_disagrees_with_the_pixels(tmp_path, count):
    refused("image", save(dicom(STACK, NumberOfFrames=count), tmp_path / "a.dcm"), "corrupt_file", "a.dcm")


def test_only_the_slices_taken_are_read(tmp_path):
    source = open_volume(series(tmp_path / "ct", range(4)), None)
    (tmp_path / "ct/0.dcm").unlink()
    assert source.take(slice(1, 3))[:, 0, 0].tolist() == [1, 2]
    shutil.rmtree(tmp_path / "ct")
    with pytest.raises(ValueError, match=r"1\.dcm.*cannot be opened"):
        source.take(slice(1, 3))


def test_a_deflated_file_is_measured_before_it_is_inflated(tmp_path, monkeypatch):
    dataset = dicom(STACK, EncapsulatedDocument=bytes(1 << 20))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    monkeypatch.setenv("VARLEN_MAX_VOLUME_BYTES", "100000")
    refused("image", save(dataset, tmp_path / "a.dcm"), "too_large", "inflated")
