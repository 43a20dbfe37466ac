"""A picture for a model's processor, from a path, bytes, a Pillow image or an array. Its size needs no decoding."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from varlen._util.arrays import as_array
from varlen._util.extras import require
from varlen.errors import SampleError, brief
from varlen.io.guards import decoding
from varlen.io.images.pictures import FORMATS, open_picture
from varlen.io.paths import resolve

if TYPE_CHECKING:
    from PIL.Image import Image

_KEYS = ("bytes", "image", "path", "url", "image_url", "base64")  # where a mapping holds its picture
_CHANNELS = (1, 3, 4)


class Photo:
    """`size` is the height and width as a viewer shows the picture."""

    def __init__(self, value: object, root: Path | None) -> None:
        self._source = self._find(value, root)
        with self._opened() as image:
            height, width = open_picture(image).shape[-2:]
        self.size = height, width

    def read(self) -> Image:
        """The picture in RGB, turned upright."""
        with self._opened() as image:
            return _pillow("ImageOps").exif_transpose(image).convert("RGB")

    @contextmanager
    def _opened(self) -> Iterator[Image]:
        source = self._source
        with decoding(source if isinstance(source, Path) else "the picture", "a picture"):
            if not isinstance(source, Path | bytes):
                yield source
                return
            file = source if isinstance(source, Path) else io.BytesIO(source)
            with _pillow("Image").open(file, formats=(*FORMATS, "TIFF")) as image:
                yield image

    def _find(self, value: object, root: Path | None) -> Path | bytes | Image:
        if isinstance(value, Mapping) and (held := picture_in(value)) is not None:
            is_encoded = isinstance(held, str) and held is value.get("base64")
            return self._find(f"data:,{held}" if is_encoded else held, root)
        if isinstance(value, str) and value.startswith("data:"):
            with decoding("the picture", "base64"):
                return base64.b64decode(value.partition(",")[2])
        if isinstance(value, str | os.PathLike):
            return resolve(value, root)
        if isinstance(value, bytes | _pillow("Image").Image):
            return value
        array = as_array(value) if hasattr(value, "shape") else np.zeros(0)
        if array.ndim == 3 and array.shape[0] in _CHANNELS and array.shape[2] not in _CHANNELS:
            array = np.moveaxis(array, 0, 2)
        if array.dtype == np.uint8 and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
            return _pillow("Image").fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
        raise SampleError(
            f"found the picture {brief(value)}; expected a path, a file's bytes, a Pillow image or an array of uint8",
            "wrong_type",
        )


def picture_in(mapping: Mapping[str, object]) -> object:
    """What a message's part, or a value of the `datasets` library, holds as its picture; None if nothing."""
    return next((mapping[key] for key in _KEYS if mapping.get(key) is not None), None)


def _pillow(module: str) -> ModuleType:
    return require(f"PIL.{module}", "image", "A picture in a chat")
