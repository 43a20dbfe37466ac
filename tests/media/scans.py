"""NIfTI files in every orientation, made by nibabel, and NIfTI files made from a DICOM series."""

import itertools

import nibabel
import numpy as np
import pydicom

ORIENTATIONS = [
    "".join(codes) for axes in itertools.permutations(["RL", "AP", "SI"]) for codes in itertools.product(*axes)
]
OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, -0.2, 0.1) * [0.7, 0.9, 2.5], [-40, 7, 12])


def reoriented(image, codes):
    orientations = nibabel.orientations
    return image.as_reoriented(
        orientations.ornt_transform(orientations.io_orientation(image.affine), orientations.axcodes2ornt(codes))
    )


def saved(path, array, affine=OBLIQUE, codes=None):
    image = nibabel.Nifti1Image(array, affine)
    nibabel.save(reoriented(image, codes) if codes else image, path)
    return path


def converted(folder, step="mean"):
    """A series' values as `[column, row, slice]` and their affine, with the slice step that a converter might take."""
    slices = sorted(map(pydicom.dcmread, folder.iterdir()), key=lambda each: each.ImagePositionPatient[2])
    values = np.stack([pydicom.pixels.apply_modality_lut(each.pixel_array, each).T for each in slices], -1)
    positions = np.array([each.ImagePositionPatient for each in slices], float)
    along_row, along_column = np.reshape(np.array(slices[0].ImageOrientationPatient, float), (2, 3))
    steps = {
        "mean": (positions[-1] - positions[0]) / (len(slices) - 1),
        "first": positions[1] - positions[0],
        "normal": np.cross(along_row, along_column) * float(slices[0].SliceThickness),
    }
    between_rows, between_columns = map(float, slices[0].PixelSpacing)
    axes = np.transpose([along_row * between_columns, along_column * between_rows, steps[step]])
    return values, np.diag([-1, -1, 1, 1]) @ nibabel.affines.from_matvec(axes, positions[0])
