"""What a header says about direction and scale is honoured, or the file is refused by name."""

import gzip
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, ImageOps

from tests.media.media import collated, dicom, refused, save, series, voxels

PYDICOM_FILES = Path(pydicom.__file__).parent / "data/test_files"


@pytest.mark.parametrize(
    ("dtype", "bits", "mirror"), [("uint8", 8, 255), ("uint16", 12, 4095), ("uint16", 16, 65535), ("int16", 12, -1)]
)
@pytest.mark.parametrize("scale", [{}, {"RescaleSlope": 2, "RescaleIntercept": -7}])
def test_monochrome1_and_monochrome2_give_the_same_picture(tmp_path, dtype, bits, mirror, scale):
    picture, tags = voxels(2, 6, 7, dtype=dtype), {"BitsStored": bits, "HighBit": bits - 1, **scale}
    usual = save(dicom(picture, **tags), tmp_path / "2.dcm")
    negative = save(dicom(mirror - picture, PhotometricInterpretation="MONOCHROME1", **tags), tmp_path / "1.dcm")
    assert np.array_equal(collated("image", negative), collated("image", usual))


@pytest.mark.parametrize(("dtype", "first"), [("uint16", 10), ("int16", -20)])
def test_a_modality_lut_is_applied_as_pydicom_applies_it(tmp_path, dtype, first):
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "SS" if first < 0 else "US", [64, first, 16])
    lut.add_new("LUTData", "OW", (np.arange(64, dtype="<u2") ** 2 + 5).tobytes())
    path = save(dicom(voxels(2, 6, 7, dtype=dtype), ModalityLUTSequence=[lut]), tmp_path / "a.dcm")
    stored = pydicom.dcmread(path)
    assert np.array_equal(collated("image", path), pydicom.pixels.apply_modality_lut(stored.pixel_array, stored))


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_a_dose_grid_is_scaled():
    stored = pydicom.dcmread(PYDICOM_FILES / "rtdose.dcm")
    dose = collated("image", PYDICOM_FILES / "rtdose.dcm", dtype="float64")
    assert np.array_equal(dose, stored.pixel_array * float(stored.DoseGridScaling))


def test_a_real_siemens_mosaic_is_refused_by_name(tmp_path):
    packed = Path(nibabel.__file__).parent / "nicom/tests/data/siemens_dwi_0.dcm.gz"
    (tmp_path / "dwi.dcm").write_bytes(gzip.decompress(packed.read_bytes()))
    refused("image", tmp_path / "dwi.dcm", "wrong_type", "Siemens mosaic.*NIfTI")


def test_slices_of_two_pixel_spacings_are_no_stack(tmp_path):
    folder = series(tmp_path / "ct", [0, 1], PixelSpacing=[1, 1])
    save(dicom(np.zeros((4, 5), "int16"), 2, PixelSpacing=[0.5, 0.5]), folder / "2.dcm")
    refused("image", folder, "wrong_shape", "pixel spacings")


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("form", [{"imagej": True}, {"ome": True, "photometric": "minisblack"}, {}])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tiff_of_channels_alone_is_one_slice(tmp_path, form, count):
    tifffile.imwrite(tmp_path / "a.tif", voxels(count, 6, 7), metadata={"axes": "CYX"}, **form)
    assert np.array_equal(collated("image", tmp_path / "a.tif"), voxels(1, count, 6, 7))


def test_a_white_is_zero_tiff_reads_as_pillow_shows_it(tmp_path):
    path = tmp_path / "a.tif"
    for pixels in (voxels(6, 8), voxels(6, 8) > 60):
        tifffile.imwrite(path, pixels, photometric="miniswhite", software="scanner")
        with Image.open(path) as shown:
            assert np.array_equal(collated("image", path)[0] > 0, np.asarray(shown) > 0)
    tifffile.imwrite(path, voxels(6, 8), photometric="miniswhite")
    assert np.array_equal(collated("image", path)[0], 255 - voxels(6, 8))
    tifffile.imwrite(path, voxels(6, 8) > 60)  # which tifffile marks WhiteIsZero unasked
    assert np.array_equal(collated("image", path)[0], voxels(6, 8) > 60)


def test_imagej_calibration(tmp_path):
    path, stored = tmp_path / "a.tif", voxels(2, 6, 7, dtype="uint16")
    tifffile.imwrite(path, stored, imagej=True, metadata={"axes": "ZYX", "cf": 0, "c0": -32768.0, "c1": 1.0})
    assert np.array_equal(collated("image", path), stored - 32768.0)
    tifffile.imwrite(path, stored, imagej=True, metadata={"axes": "ZYX", "cf": 4, "c0": 1.0, "c1": 1.0})
    refused("image", path, "wrong_type", "calibration")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_an_orientation_tag_is_applied_as_pillow_applies_it(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(voxels(6, 8, 3)).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as stored:
        shown = np.asarray(ImageOps.exif_transpose(stored))
    assert np.array_equal(collated("image", tmp_path / name)[0], shown.transpose(2, 0, 1))
