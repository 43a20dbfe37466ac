"""Single pictures: padded or in buckets, as a sequence of patches, or as one of columns, such as a line of text."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from varlen.errors import SampleError
from varlen.io.images.geometry import NO_TURN
from varlen.io.images.photos import open_photo
from varlen.io.images.stack import Stack
from varlen.io.images.views import scaled
from varlen.io.images.volumes import Opener
from varlen.io.source import Source, Steps
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.kinds.image.picture_options import LineOptions, PictureOptions
from varlen.kinds.image.sizes import patch_grid
from varlen.kinds.image.stacks import Pixels, Planar, Value
from varlen.recipe.schema import Field

_Function = Callable[[np.ndarray], np.ndarray]


@dataclass(eq=False)
class _Sequence(Source):
    """A picture as a sequence of this `shape`, which `arrange` makes of its pixels."""

    picture: Stack
    shape: tuple[int, ...]
    arrange: _Function
    grid: tuple[int, int] = (0, 0)  # the number of rows and columns of patches
    scaled_from: tuple[int, ...] | None = None

    def take(self, steps: Steps) -> np.ndarray:
        return self.arrange(self.picture.read()[0])[steps]


@register_kind("line_image")
class LineImage(Pixels):
    """A picture's columns are its steps, each `[channels, height]`. By default they come last: `[B, C, H, W]`.

    >>> import varlen
    >>> varlen.build_collator({"fields": {"x": {"kind": "line_image", "height": 8}}})([np.ones((16, 60))])["x"].shape
    torch.Size([1, 1, 8, 30])
    """

    Options = LineOptions
    options: LineOptions
    ranks = (3,)
    common_keys = Kind.common_keys - {"axis", "shape"}

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self.step = (self.options.channels or 1, self.options.height or 0)
        self._opener = Opener(self.root, bool(self.options.channels_last))

    def _column_value(self, value: object) -> Any:
        picture = open_photo(value, self._opener, self.step[0], fractions=True)
        (height, width), wanted = picture.shape[-2:], self.options.height
        if wanted and wanted != height:
            picture = scaled(picture, (wanted, max(round(width * wanted / height), min(width, 1))))
        picture = self.options.with_intensity(picture, self.field)
        if "float" not in str(self.field.dtype):
            picture = picture.map(np.rint)
        columns = self._transformed(_columns(picture))
        if self.options.normalize is None or len(columns.shape) != 3:
            return columns
        if self._transform:
            picture = Stack.of(np.moveaxis(columns, 0, -1)[None])
        return _columns(self.options.normalize.lazily(picture, bool(self.augment)))


def _columns(picture: Stack) -> _Sequence:
    return _Sequence(picture, (picture.shape[-1], *picture.shape[1:-1]), lambda pixels: np.moveaxis(pixels, -1, 0))


@register_kind("picture")
class Picture(Planar):
    """A picture is a stack of one slice, whose axis the user never sees: not in the batch, a transform or `augment`.

    >>> import varlen
    >>> batch = varlen.build_collator({"fields": {"x": {"kind": "picture"}}})([np.ones((5, 9)), np.ones((8, 6))])
    >>> batch["x"].shape, batch["x_sizes"].tolist()
    (torch.Size([2, 3, 8, 9]), [[5, 9], [8, 6]])
    """

    Options = PictureOptions
    options: PictureOptions
    one_step = True
    samples_per_read = 16
    stream_buffer = 512
    common_keys = Kind.common_keys - {"axis", "out_axis", "shape"}

    @classmethod
    def for_options(cls, options: PictureOptions) -> type[Kind]:
        return Patches if options.is_sequence and cls is Picture else cls

    def augmented(self, value: np.ndarray | Source, augment: _Function) -> np.ndarray:
        return super().augmented(value, lambda stack: augment(stack[0])[None])

    def _opened(self, value: Any) -> Value:
        picture = open_photo(value, self._opener, None if self._is_mask else self.options.channels)
        if not picture.shape[-1]:
            raise SampleError(f"found the shape {picture.shape[1:]}; expected a picture with pixels", "wrong_shape")
        return picture.but(from_file=NO_TURN)  # predictions go back to the picture as a viewer shows it

    def _transformed(self, value: Any) -> np.ndarray:
        return super()._transformed(value.read()[0])[None]


class Patches(Picture):
    """A picture as `[patches, P * P * C]`, row by row, with each patch's pixels row by row and their channels last."""

    ranks = (2,)
    spatial_axes = 0
    one_step = False

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self._side = self.options.patches or 1
        self.step = (self._side**2 * (self.options.channels or 1),)

    def augmented(self, value: Any, augment: _Function) -> np.ndarray:
        return value.arrange(super().augmented(value.picture, augment)[0])

    def _scaled_size(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = patch_grid(height, width, self._side, self.options.most_patches, self.options.enlarges)
        return rows * self._side, columns * self._side

    def _finished(self, value: Value) -> _Sequence:
        picture, side = super()._finished(value), self._side
        rows, columns = picture.shape[-2] // side, picture.shape[-1] // side
        shape = (rows * columns, side * side * picture.channels)

        def cut(pixels: np.ndarray) -> np.ndarray:
            last = np.moveaxis(pixels, 0, -1) if pixels.ndim == 3 else pixels
            return last.reshape(rows, side, columns, -1).swapaxes(1, 2).reshape(shape)

        return _Sequence(picture, shape, cut, (rows, columns), picture.scaled_from)
