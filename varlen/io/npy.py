"""`.npy` files, and any other array that lies in a file as it would in memory."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Literal

import numpy as np

from varlen.errors import SampleError
from varlen.io.guards import check_volume, check_whole, decoding, named
from varlen.io.source import Source, Steps


def open_npy(path: Path) -> Source:
    """The array in a `.npy` file, of any rank, with its first axis varying. Nothing is unpickled."""
    with decoding(path, "a .npy array"), path.open("rb") as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = header(file)
        if not shape:
            raise SampleError(f"{named(path)} holds one number. Save an array of steps", "wrong_shape")
        return Mapped(path, file.tell(), dtype, shape, "F" if fortran else "C")


class Mapped(Source):
    """An array at `offset` in a file. Each `take` maps it anew, and touches only the pages that it keeps."""

    def __init__(
        self, path: Path, offset: int, dtype: np.dtype, shape: tuple[int, ...], order: Literal["C", "F"] = "C"
    ) -> None:
        check_volume(path, shape, dtype)
        check_whole(path, offset + math.prod(shape) * dtype.itemsize)
        self._path, self._offset, self.dtype, self._order = path, offset, dtype, order
        self.shape = shape

    def take(self, steps: Steps) -> np.ndarray:
        if 0 in self.shape:
            return np.zeros(self.shape, self.dtype)[steps]
        with decoding(self._path, "an array"):
            mapped = np.memmap(self._path, self.dtype, "r", self._offset, self.shape, self._order)
            return np.array(mapped[steps])  # a view would keep the file open
