"""NIfTI volumes, by nibabel: a plain file is memory-mapped, and a gzipped one is inflated whole."""

from __future__ import annotations

import gzip
import math
from pathlib import Path
from typing import Any

import numpy as np

from varlen._util.extras import require
from varlen.io.guards import check_volume, check_whole, corrupt, decoding
from varlen.io.images.files import File
from varlen.io.images.geometry import FROM_NIFTI, grid
from varlen.io.images.stack import Stack
from varlen.io.images.views import rescaled
from varlen.io.source import Steps

_MILLIMETRES = {1: 1000.0, 2: 1.0, 3: 0.001}  # by the header's code for metres, millimetres and microns


def open_nifti(file: File) -> Stack:
    nibabel = require("nibabel", "image", "Reading NIfTI")
    with decoding(file, "NIfTI"):
        if isinstance(file, Path):
            return nifti_stack(nibabel.load(file, mmap="r"), file)
        stream: Any = file.open("rb")
        if file.content.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=stream)
        form = nibabel.Nifti2Image if stream.read(7).endswith(b"n+2") else nibabel.Nifti1Image
        return nifti_stack(form.from_stream(stream), file)


def nifti_stack(image: Any, origin: File | str = "the NIfTI image") -> Stack:
    """Axes (X, Y, Z) as `[Z, X, Y]`. Further axes, and the colours of an RGB volume, give `[Z, C, X, Y]`."""
    voxels, header = image.dataobj, image.header  # an array, or nibabel's proxy of one in a file
    if len(voxels.shape) < 2 or min(voxels.shape) < 1:
        raise corrupt(origin, f"gives its shape as {voxels.shape}, which is no volume and no slice")
    x, y, z, *more = (*map(int, voxels.shape), *[1] * (3 - len(voxels.shape)))
    colours = voxels.dtype.names or ()
    shape = (z, math.prod(more) * (len(colours) or 1), x, y) if more or colours else (z, x, y)
    stored = voxels.dtype[0] if colours else voxels.dtype
    scale = float(getattr(voxels, "slope", 1)), float(getattr(voxels, "inter", 0))
    check_volume(origin, shape, dtype := stored if scale == (1, 0) else np.result_type(stored, np.float64))
    file = str(getattr(voxels, "file_like", ""))  # the .img of a .hdr
    if file.lower().endswith((".nii", ".img")):
        check_whole(Path(file), int(voxels.offset) + math.prod(shape) * stored.itemsize)

    def crop(steps: Steps, rows: Steps, columns: Steps) -> np.ndarray:
        with decoding(origin, "NIfTI"):
            whole = voxels if isinstance(voxels, np.ndarray) else _unscaled(voxels)
            kept = np.atleast_3d(whole)[rows, columns, steps]
            kept = np.array(kept) if isinstance(whole, np.memmap) else kept  # a view would keep the file open
        kept = np.stack([kept[name] for name in colours], 3) if colours else kept
        channels = kept.reshape((*kept.shape[:3], *shape[1:-2]), order="F")
        return rescaled(np.moveaxis(channels, (0, 1), (-2, -1)), *scale)

    geometry = None  # where the header sets neither of its two affines, and for Analyze files, whose flips are a guess
    if image.affine is not None and (header.get("sform_code") or header.get("qform_code")):
        unit = _MILLIMETRES.get(int(header["xyzt_units"]) % 8)
        geometry = grid(image.affine[:, [*FROM_NIFTI.axes, 3]], (z, x, y), unit)
    return Stack(shape, dtype, crop, alpha=False, geometry=geometry, from_file=FROM_NIFTI)


def _unscaled(voxels: Any) -> np.ndarray:
    file = voxels.file_like
    if isinstance(file, str) and file.lower().endswith(".gz"):
        with gzip.open(file) as stream:
            return _unscaled(type(voxels)(stream, (voxels.shape, voxels.dtype, voxels.offset), mmap=False))
    array = voxels.get_unscaled()
    if isinstance(file, gzip.GzipFile):
        file.read(1 << 20)  # gzip compares its checksum only on reaching the end, where nibabel does not go
    return array
