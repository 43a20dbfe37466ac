"""Small audio and scan files, and one value's way through a collator."""

import numpy as np
import pydicom
import pytest
import soundfile
from pydicom.dataset import Dataset, FileMetaDataset

import varlen

AXIAL = [1, 0, 0, 0, 1, 0]


def collator(kind, root=None, **options):
    return varlen.build_collator({"fields": {"x": {"kind": kind, **options}}}, root=root)


def collated(kind, value, root=None, **options):
    """What a one-field recipe makes of one value, as an array."""
    return collator(kind, root, **options)([{"x": value}])["x"][0].numpy()


def refused(kind, value, reason, words, root=None, **options):
    with pytest.raises(varlen.SampleError, match=words) as caught:
        collated(kind, value, root, **options)
    assert (caught.value.reason, caught.value.field) == (reason, "x")
    return caught.value


def noise(*shape):
    return np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype(np.float32)


def voxels(*shape, dtype="uint8"):
    return np.random.default_rng(0).integers(0, 120, shape).astype(dtype)


def sound_file(path, samples, rate=16000, **options):
    soundfile.write(path, samples, rate, **options)
    return path


def cut(path, share=0.6):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    return path


def dicom(pixels, z=None, colour=False, **tags):
    """A data set of one frame or several, at height `z` if there is one."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    dataset.SOPClassUID = pydicom.uid.CTImageStorage
    dataset.set_pixel_data(pixels, "RGB" if colour else "MONOCHROME2", 8 * pixels.itemsize)
    dataset.SOPInstanceUID, dataset.SeriesInstanceUID = "1.2.3.4", "1.2.3"
    if z is not None:
        dataset.ImagePositionPatient, dataset.ImageOrientationPatient = [0, 0, z], AXIAL
    dataset.update(tags)
    return dataset


def save(dataset, path):
    dataset.save_as(path, enforce_file_format=True)
    return path


def series(folder, heights, numbers=None, name="{}.dcm", **tags):
    """A file for each height, whose pixels all hold its place in `heights`."""
    folder.mkdir(exist_ok=True)
    for place, z in enumerate(heights):
        number = numbers[place] if numbers else 1
        dataset = dicom(np.full((4, 5), place, np.int16), z, InstanceNumber=number, **tags)
        save(dataset, folder / name.format(place))
    return folder


def group(**sequences):
    """A functional group of an enhanced file: each keyword is a sequence with one item."""
    holder = Dataset()
    for name, tags in sequences.items():
        item = Dataset()
        item.update(tags)
        setattr(holder, name, [item])
    return holder


def enhanced(pixels, heights, slopes):
    frames = [
        group(
            PlanePositionSequence={"ImagePositionPatient": [0, 0, z]},
            PixelValueTransformationSequence={"RescaleSlope": slope, "RescaleIntercept": -1},
        )
        for z, slope in zip(heights, slopes)
    ]
    shared = [group(PlaneOrientationSequence={"ImageOrientationPatient": AXIAL})]
    return dicom(pixels, PerFrameFunctionalGroupsSequence=frames, SharedFunctionalGroupsSequence=shared)
