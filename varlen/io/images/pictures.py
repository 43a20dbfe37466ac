"""PNG, JPEG and other single pictures, by Pillow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from varlen._util.extras import require
from varlen.errors import SampleError
from varlen.io.guards import check_volume, corrupt, decoding, named
from varlen.io.images.geometry import NO_TURN, AxisTurn
from varlen.io.images.stack import Stack
from varlen.io.images.views import turned
from varlen.io.source import Steps

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".pgm", ".ppm", ".pbm", ".jp2")
# Pillow's other formats include one that runs Ghostscript.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "PPM", "JPEG2000")
_IN_COLOUR = {"P": "RGBA", "PA": "RGBA", "CMYK": "RGB", "YCbCr": "RGB", "HSV": "RGB"}
ORIENTATION = 274  # the tag, in EXIF and in TIFF
_UPRIGHT = {
    2: AxisTurn((0, 1, 2), (False, False, True)),
    3: AxisTurn((0, 1, 2), (False, True, True)),
    4: AxisTurn((0, 1, 2), (False, True, False)),
    5: AxisTurn((0, 2, 1), (False, False, False)),
    6: AxisTurn((0, 2, 1), (False, False, True)),
    7: AxisTurn((0, 2, 1), (False, True, True)),
    8: AxisTurn((0, 2, 1), (False, True, False)),
}


def upright(stack: Stack, orientation: int) -> Stack:
    """The stack as a viewer shows it, given the value of its orientation tag."""
    return turned(stack, _UPRIGHT.get(orientation, NO_TURN))


def open_picture(picture: Path | Image, colours: bool = False) -> Stack:
    """A picture file, or a picture that Pillow has opened, as an upright stack of one slice.

    A palette picture gives its indices, as a mask needs. With `colours`, it and CMYK give red, green and blue.
    """
    stack = _Picture(picture, colours)
    return upright(stack, stack.orientation)


class _Picture(Stack):
    """`[1, H, W]` or `[1, C, H, W]`."""

    def __init__(self, picture: Path | Image, colours: bool) -> None:
        self._picture = picture
        self._origin = origin = picture if isinstance(picture, Path) else "the picture"
        with self._opened() as image:
            self._mode = _IN_COLOUR.get(image.mode, image.mode) if colours else image.mode
            mode = require("PIL.ImageMode", "image", "Reading a picture").getmode(self._mode)
            channels = [len(mode.bands)] if len(mode.bands) > 1 else []
            self.shape = (1, *channels, image.height, image.width)
            self.dtype = np.dtype(mode.typestr)
            check_volume(origin, self.shape, self.dtype)
            # Asked for EXIF data that its header does not have, a PNG would be decoded in search of it.
            self.orientation = image.getexif().get(ORIENTATION, 1) if "exif" in image.info else 1
            if isinstance(picture, Path):
                _check_file(picture, image, len(image.getbands()) > 1)

    def crop(self, steps: Steps, rows: slice, columns: slice) -> np.ndarray:
        if isinstance(self._picture, Path):
            with self._opened() as image:
                image.verify()  # decoding alone skips a PNG's checksums
        with self._opened() as image:
            pixels = np.asarray(image if image.mode == self._mode else image.convert(self._mode))
        if pixels.dtype == bool:
            pixels = pixels.view(np.uint8) != 0  # Pillow's true is the byte 255
        stack = (np.moveaxis(pixels, 2, 0) if pixels.ndim == 3 else pixels)[None]
        if stack.shape != self.shape:
            raise corrupt(self._origin, f"has pixels of shape {stack.shape[1:]}, and promises {self.shape[1:]}")
        return stack[..., rows, columns][steps]

    @contextmanager
    def _opened(self) -> Iterator[Image]:
        if not isinstance(self._picture, Path):
            with decoding(self._origin, "a picture"):
                yield self._picture
            return
        pillow = require("PIL.Image", "image", "Reading a picture")
        with decoding(self._picture, "a NIfTI, DICOM, TIFF, .npy or picture file"):
            try:
                image = pillow.open(self._picture, formats=FORMATS)
            except pillow.DecompressionBombError as error:
                raise SampleError(
                    f"{named(self._picture)} is over Pillow's limit of {2 * pillow.MAX_IMAGE_PIXELS:,} pixels. "
                    "If that is meant, raise PIL.Image.MAX_IMAGE_PIXELS",
                    "too_large",
                ) from error
            with image:
                yield image


def _check_file(path: Path, image: Image, coloured: bool) -> None:
    """Refuse a file of which Pillow would give only a part."""
    if coloured and image.format == "PNG" and ";16" in str(getattr(image, "tile", "")):
        raise SampleError(
            f"{named(path)} has 16-bit colours, of which Pillow reads only 8 bits. Save it as TIFF", "wrong_type"
        )
    if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO: a photo and its preview
        raise SampleError(f"{named(path)} is an animation. Save its frames as a TIFF or a folder", "wrong_shape")
