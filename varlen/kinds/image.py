"""Stacks of slices, in memory or in files."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from varlen._util.arrays import as_array
from varlen.errors import SampleError
from varlen.io.images.volumes import open_volume
from varlen.io.source import Source, Steps
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.layout.columns import Column
from varlen.recipe.schema import Field


class _Slices(Source):
    """A list of slices, of which only the kept ones are ever stacked."""

    def __init__(self, slices: list[np.ndarray]) -> None:
        shapes = sorted({each.shape for each in slices})
        if len(shapes) > 1:
            raise SampleError(
                f"its slices have the shapes {shapes[0]} and {shapes[1]}; resize them to one", "wrong_shape"
            )
        self.shape = (len(slices), *shapes[0])
        self._slices = slices

    def take(self, steps: Steps) -> np.ndarray:
        kept = [self._slices[at] for at in np.arange(len(self))[steps]]
        return np.stack(kept) if kept else np.zeros((0, *self.shape[1:]))


@register_kind("image")
class Image(Kind):
    accepts = Kind.accepts | {"crop_or_pad"}
    ranks = (3, 4)

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self.step = field.crop_or_pad or (0, 0)

    def read(self, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return open_volume(value, self.root)
        if not isinstance(value, list | tuple) or not value:
            return value
        if isinstance(value[0], str | os.PathLike):
            return open_volume(list(value), self.root)
        # Nested lists are an array, to which `axis` applies; a list of arrays is a list of slices.
        return value if isinstance(value[0], list | tuple) else _Slices([as_array(each) for each in value])

    def read_column(self, values: list[Any], types: set[type]) -> Column:
        column = super().read_column(values, types)
        for at, value in enumerate(column.values):
            if column.lengths[at] and len(value.shape) not in self.ranks:
                column.faults[at] = SampleError(
                    f"found the shape {value.shape}; expected [slices, height, width] or [slices, channels, "
                    "height, width]. One slice is a stack of one: value[None]",
                    "wrong_shape",
                )
        return column
