"""Patches from large scans on disk."""

import atexit
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

import varlen
from benchmarks.harness import Case

LOW, HIGH, SIDE = -175, 250, 96


def generated_scans(count, shape):
    """Uncompressed NIfTI files of int16 noise, as large as an abdominal CT."""
    import nibabel

    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    for number in range(count):
        voxels = np.random.default_rng(number).integers(-1000, 1000, shape[::-1], np.int16).T
        nibabel.save(nibabel.Nifti1Image(voxels, np.diag([0.8, 0.8, 1.5, 1])), folder / f"{number}.nii")
    return sorted(map(str, folder.iterdir()))


def windowed_patch(shape=(512, 512, 300)):
    """The central patch, so that all give the same voxels. MONAI keeps the stored dtype and crops before it scales."""
    import nibabel
    from monai import transforms

    field = {"length": {"source": "noise", "max": SIDE}, "crop_or_pad": [SIDE, SIDE], "intensity": [LOW, HIGH]}
    collate = varlen.build_collator({"fields": {"x": {"kind": "image", **field}}})
    steps = [
        transforms.LoadImage("NibabelReader", image_only=True, dtype=None, ensure_channel_first=True),
        transforms.CenterSpatialCrop(SIDE),
        transforms.ScaleIntensityRange(LOW, HIGH, 0, 1, clip=True),
    ]

    def with_monai(path):
        for step in steps:  # without Compose's bookkeeping
            path = step(path)
        return path.as_tensor().permute(0, 3, 1, 2)

    def by_hand(path):
        box = tuple(slice((size - SIDE) // 2, (size + SIDE) // 2) for size in shape)
        patch = torch.from_numpy(nibabel.load(path).dataobj[box].astype(np.float32))
        return ((patch - LOW) / (HIGH - LOW)).clamp(0, 1).permute(2, 0, 1)[None].contiguous()

    return Case(
        lambda path: collate([path])["x"],
        {"MONAI": with_monai, "by hand, from nibabel's dataobj": by_hand},
        generated_scans(2, shape),
        {"MONAI": 20},
        same=torch.testing.assert_close,
        least_rounds=4,
    )


CASES = {"a windowed 96³ patch of a 150 MB .nii": windowed_patch}
