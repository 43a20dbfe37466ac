"""NIfTI volumes: nibabel reads the header, and the voxels are mapped or inflated."""

from __future__ import annotations

import gzip
import math
from pathlib import Path

import numpy as np

from varlen._util.extras import require
from varlen.errors import SampleError
from varlen.io.guards import check_volume, check_whole, corrupt, decoding, named
from varlen.io.source import Source, Steps

SUFFIXES = (".nii", ".nii.gz", ".hdr", ".img")


class Nifti(Source):
    """Axes (X, Y, Z) as [Z, X, Y]. Further axes, and the colours of an RGB volume, give [Z, C, X, Y]."""

    def __init__(self, path: Path) -> None:
        nibabel = require("nibabel", "image", "Reading NIfTI")
        with decoding(path, "NIfTI"):
            voxels = nibabel.load(path).dataobj
            self._path = Path(voxels.file_like)  # the .img of a .hdr
            self._offset, self._scale = int(voxels.offset), (float(voxels.slope), float(voxels.inter))
            colours = len(voxels.dtype.names or "1")
            self.dtype = voxels.dtype[0] if voxels.dtype.names else voxels.dtype
            if min(voxels.shape, default=0) < 1:
                raise corrupt(path, f"gives its shape as {voxels.shape}")
            if len(voxels.shape) < 2:
                raise SampleError(f"{named(path)} has one axis. Give a volume or a slice", "wrong_shape")
            x, y, z, *more = (*map(int, voxels.shape), *[1] * (3 - len(voxels.shape)))
            self._layout = (math.prod(more), z, y, x, colours)  # as it lies in the file
            self.shape = (z, math.prod(more) * colours, x, y) if more or colours > 1 else (z, x, y)
            check_volume(path, self.shape, self.dtype)
            if self._scale != (1, 0):
                check_volume(path, self.shape, np.dtype(np.float64))
            self._size = math.prod(self.shape) * self.dtype.itemsize
            self._gzipped = self._path.suffix.lower() == ".gz"
            if not self._gzipped:
                check_whole(self._path, self._offset + self._size)

    def take(self, steps: Steps) -> np.ndarray:
        with decoding(self._path, "NIfTI"):
            if self._gzipped:
                kept = self._inflate()[:, steps]
            else:
                kept = np.array(np.memmap(self._path, self.dtype, "r", self._offset, self._layout)[:, steps])
            slices = kept.transpose(1, 0, 4, 3, 2).reshape(kept.shape[1], *self.shape[1:])
            if self._scale == (1, 0):
                return slices
            with np.errstate(invalid="ignore", over="ignore"):
                scaled = np.multiply(slices, self._scale[0], dtype=np.float64)
                return np.add(scaled, self._scale[1], out=scaled)

    def _inflate(self) -> np.ndarray:
        with gzip.open(self._path) as file:
            file.seek(self._offset)
            content = file.read(self._size)
            file.read(1 << 20)  # gzip compares its checksum only on reaching the end
        if len(content) < self._size:
            raise corrupt(self._path, f"is truncated: it has {len(content):,} of {self._size:,} bytes of voxels")
        return np.frombuffer(content, self.dtype).reshape(self._layout)
