"""The forms in which a sample may give a stack: paths, NIfTI images, PIL images and lists of slices."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import numpy as np

from varlen._util.arrays import as_array
from varlen.errors import SampleError
from varlen.io.images.nifti import NiftiStack
from varlen.io.images.pictures import open_picture
from varlen.io.images.stack import ArrayStack, SliceList, Stack
from varlen.io.images.volumes import open_volume


def is_picture(value: object) -> bool:
    """Whether the value is a PIL image. If Pillow was never imported it is not, so this imports nothing."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def open_stack(value: object, root: Path | None, channels_last: bool) -> Stack | None:
    """The stack that a value stands for; None for an array, a tensor or nested lists, to which `axis` applies."""
    if isinstance(value, str | os.PathLike):
        return open_volume(value, root, channels_last)
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "OU":
        value = value.tolist()  # a list, as pandas holds one
    if not isinstance(value, list | tuple):
        if isinstance(value, getattr(sys.modules.get("nibabel.analyze"), "AnalyzeImage", ())):
            return NiftiStack(value)  # type: ignore[arg-type]
        return open_picture(value) if is_picture(value) else None  # type: ignore[arg-type]
    if not value or isinstance(value[0], list | tuple):
        return None
    if isinstance(value[0], str | os.PathLike):
        return open_volume(list(value), root, channels_last)
    slices = [open_picture(each) if is_picture(each) else _slice(each, channels_last) for each in value]
    return SliceList(slices, [f"slice {at}" for at in range(len(slices))])


def _slice(value: object, channels_last: bool) -> Stack:
    array = as_array(value)
    if array.ndim not in (2, 3):
        raise SampleError(
            f"found a list of values of the shape {array.shape}; expected slices, [height, width] or "
            "[channels, height, width]",
            "wrong_shape",
        )
    return ArrayStack((np.moveaxis(array, -1, 0) if channels_last and array.ndim == 3 else array)[None])
