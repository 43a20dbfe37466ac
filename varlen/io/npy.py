"""`.npy` files, memory-mapped by NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from varlen.errors import SampleError
from varlen.io.guards import check_volume, check_whole, decoding, named
from varlen.io.source import Source, Steps


def open_npy(path: Path) -> NpyFile:
    """The array in a `.npy` file, of any rank, with its first axis varying. Nothing is unpickled."""
    with decoding(path, "a .npy array"), path.open("rb") as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, _, dtype = header(file)
        if not shape:
            raise SampleError(f"{named(path)} holds one number. Save an array of steps", "wrong_shape")
        check_volume(path, shape, dtype)
        check_whole(path, file.tell() + math.prod(shape) * dtype.itemsize)
    return NpyFile(path, shape, dtype)


class NpyFile(Source):
    """Each read maps the file anew, and touches only the pages that it keeps."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._path, self.shape, self.dtype = path, shape, dtype

    def take(self, steps: Steps) -> np.ndarray:
        return self.select(lambda array: array[steps])

    def select(self, part: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A copy of what `part` picks from the whole array. A view would keep the file open."""
        with decoding(self._path, "a .npy array"):
            return np.array(part(np.load(self._path, mmap_mode="r" if all(self.shape) else None)))
