"""PNG, JPEG and other single pictures, by Pillow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from varlen._util.extras import require
from varlen.errors import SampleError
from varlen.io.guards import check_volume, corrupt, decoding, named
from varlen.io.source import Source, Steps

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".pgm", ".ppm", ".pbm", ".jp2")
# Pillow's other formats include one that runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "PPM", "JPEG2000")


class Picture(Source):
    """A stack of one slice, [1, H, W] or [1, C, H, W]. A palette picture gives indices, not colours."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as image:
            mode = require("PIL.ImageMode", "image", "Reading a picture").getmode(image.mode)
            channels = [len(mode.bands)] if len(mode.bands) > 1 else []
            self.shape = (1, *channels, image.height, image.width)
            self.dtype = np.dtype(mode.typestr)
            check_volume(path, self.shape, self.dtype)
            if channels and image.format == "PNG" and ";16" in str(image.tile):
                raise SampleError(
                    f"{named(path)} has 16-bit colours, of which Pillow reads only 8 bits. Save it as TIFF",
                    "wrong_type",
                )
            if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO: a photo and its preview
                raise SampleError(
                    f"{named(path)} is an animation. Save its frames as a TIFF or a folder", "wrong_shape"
                )

    def take(self, steps: Steps) -> np.ndarray:
        with self._opened() as image:
            image.verify()  # decoding alone skips a PNG's checksums
        with self._opened() as image:
            pixels = np.asarray(image)
        if pixels.dtype == bool:
            pixels = pixels.view(np.uint8) != 0  # Pillow's true is the byte 255
        stack = (np.moveaxis(pixels, 2, 0) if pixels.ndim == 3 else pixels)[None]
        if stack.shape != self.shape:
            raise corrupt(self._path, f"has pixels of shape {stack.shape[1:]}, and promises {self.shape[1:]}")
        return stack[steps]

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        pillow = require("PIL.Image", "image", "Reading a picture")
        with decoding(self._path, "a NIfTI, DICOM, TIFF, .npy or picture file"):
            try:
                image = pillow.open(self._path, formats=_FORMATS)
            except pillow.DecompressionBombError as error:
                raise SampleError(
                    f"{named(self._path)} is over Pillow's limit of {2 * pillow.MAX_IMAGE_PIXELS:,} pixels. "
                    "If that is meant, raise PIL.Image.MAX_IMAGE_PIXELS",
                    "too_large",
                ) from error
            with image:
                yield image
