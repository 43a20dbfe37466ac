"""Lazy stacks: any box of a turned stack is that box of what nibabel gives."""

import nibabel
import numpy as np
import pytest

from tests.media.media import voxels
from tests.media.scans import OBLIQUE, ORIENTATIONS, reoriented, saved
from varlen.io.images.volumes import open_volume


@pytest.mark.parametrize("shape", [(5, 6, 7), (5, 6, 7, 2)])
def test_any_box_in_any_orientation(tmp_path, shape):
    stored = open_volume(saved(tmp_path / "a.nii", voxels(*shape)), None)
    for codes in ORIENTATIONS:
        image = reoriented(nibabel.Nifti1Image(voxels(*shape), OBLIQUE), codes)
        expected = np.moveaxis(np.asarray(image.dataobj), (0, 1), (-2, -1))
        stack = stored.turned(stored.geometry.turn_to_codes(codes))
        assert stack.shape == expected.shape
        assert np.allclose(stack.geometry.affine, image.affine[:, [2, 0, 1, 3]], atol=1e-4)
        for steps in (slice(1, 3), np.array([0, 1, 4]), slice(0, 0), np.zeros(0, int)):
            assert np.array_equal(stack.crop(steps, slice(1, 4), slice(0, 2)), expected[steps][..., 1:4, 0:2])
        back = stack.from_file.inverse().apply(stack.read())
        assert np.array_equal(np.moveaxis(back, 1, -1) if len(shape) == 4 else back, voxels(*shape))
