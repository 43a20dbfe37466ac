"""One picture as a viewer shows it, from a value in any form. Line images, chats and picture fields all start here."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from varlen.errors import SampleError
from varlen.io.images.pictures import pillow
from varlen.io.images.stack import Stack
from varlen.io.images.views import in_range
from varlen.io.images.volumes import Opener

if TYPE_CHECKING:
    from PIL.Image import Image

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as in Pillow


def open_photo(value: object, opener: Opener, channels: int | None, fractions: bool = False) -> Stack:
    """The picture as `[1, channels, H, W]`: upright, on white, and grey or in colour. Only its header is read.

    With `channels` None it must have one, as a mask does, and gets no such axis. `fractions` is as for `on_white`.
    """
    stack = opener.slice(value)
    if opener.channels_last is None and stack.alpha is None and len(stack.shape) == 4:
        # The channels of an array are where they can be. If that is both ends, torch has them first and NumPy last.
        first, last = (size in (1, 3, 4, channels) for size in (stack.shape[1], stack.shape[3]))
        if (last and not (first and isinstance(value, Tensor))) or stack.shape[3] == 2 < stack.shape[1] - 2:
            stack = opener._replace(channels_last=True).slice(value)
    own = stack.channels
    if channels is None:
        if own > 1:
            raise SampleError(
                f"the mask has {own} channels; expected one class for each pixel. Save it in grey or with a palette",
                "wrong_shape",
            )
        return stack.map(lambda pixels: pixels[:, 0], shape=stack.size) if len(stack.shape) == 4 else stack
    # A second or fourth channel may go only if it is an opacity, or is spare beside three colours.
    converts = own in (1, 3) or (own in (2, 4) and (stack.alpha is not False or stack.is_rgb))
    if not stack.shape[-2] or not (own == channels or (converts and channels in (1, 3))):
        raise SampleError(
            f"found the shape {stack.shape[1:]}; expected one picture, [height, width] or [{channels}, height, width]. "
            "Set channels to the number that it has or, if an array has them last, set channels_last: true",
            "wrong_shape",
        )
    return on_white(stack, channels, fractions)


def on_white(stack: Stack, channels: int, fractions: bool = False) -> Stack:
    """The stack on white paper, with 1 or 3 `channels`. Pictures of under 8 bits are stretched to 0..255.

    What is computed is rounded to the stored dtype, or with `fractions` given in float32.
    """
    stack, own, white = stack.with_channel_axis(), stack.channels, stack.white
    stretch = 255 / white if white < 255 and stack.dtype.kind != "f" else 1
    dtype = np.dtype(np.float32 if fractions else np.uint8 if stretch > 1 else stack.dtype)
    if (own, dtype, stretch) == (channels, stack.dtype, 1):
        return stack

    def paint(pixels: np.ndarray) -> np.ndarray:
        if own != channels and own in (2, 4):
            opacity = 1 if stack.alpha is False else pixels[:, -1:].astype(np.float32) / white
            pixels = pixels[:, :-1] * opacity + white * (1 - opacity)
        if pixels.shape[1] > channels:
            pixels = np.tensordot(_LUMA, pixels, (0, 1))[:, None]
        if stretch > 1:
            pixels = pixels * np.float32(stretch)
        if pixels.dtype.kind == "f" and dtype.kind != "f":
            pixels = np.rint(pixels)
        return np.broadcast_to(pixels.astype(dtype, copy=False), (len(pixels), channels, *pixels.shape[2:]))

    return stack.map(paint, shape=(len(stack), channels, *stack.shape[-2:]), dtype=dtype, white=round(white * stretch))


class Photo:
    """A picture for a model's processor. `size` is its height and width as a viewer shows it."""

    def __init__(self, value: object, root: Path | None) -> None:
        self._stack = in_range(open_photo(value, Opener(root), 3), np.dtype(np.uint8))
        self.size = self._stack.shape[-2:]

    def read(self) -> Image:
        """The picture in RGB of 8 bits."""
        return pillow().fromarray(np.moveaxis(self._stack.read()[0], 0, -1))
