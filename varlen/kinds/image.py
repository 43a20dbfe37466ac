"""Stacks of slices, in memory or in files."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from varlen._util.arrays import as_array
from varlen.errors import SampleError
from varlen.io.images.volumes import open_volume
from varlen.io.source import Source, Steps
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.layout.columns import Column
from varlen.layout.planes import Planes
from varlen.recipe.options import option
from varlen.recipe.rules import Rules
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
    @dataclass(frozen=True, kw_only=True)
    class Options(Kind.Options):
        crop_or_pad: tuple[int, ...] | None = option("Height and width, around the centre.", None, least=1)

    options: Options
    ranks = (3, 4)
    spatial_axes = 2
    samples_per_read = 8
    stream_buffer = 128

    def __init__(self, field: Field, setup: Setup) -> None:
        super().__init__(field, setup)
        self.planes = Planes(self.options.crop_or_pad)
        self.step = self.options.crop_or_pad or (0, 0)

    @classmethod
    def settle(cls, field: Field, rules: Rules) -> Field:
        plane = field.options.crop_or_pad
        rules.need(plane is None or len(plane) == 2, "crop_or_pad", "expected two sizes, [height, width]")
        return field

    @classmethod
    def settle_among(cls, field: Field, fields: Mapping[str, Field], rules: Rules) -> Field:
        leader = fields.get(field.follows or "")
        if leader is None or not isinstance(leader.options, Image.Options):
            return field
        plane = leader.options.crop_or_pad
        message = f"a follower takes its plane from {leader.name}. Remove it"
        rules.need(field.options.crop_or_pad in (None, plane), "crop_or_pad", message)
        return replace(field, options=replace(field.options, crop_or_pad=plane))

    def _open_value(self, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return open_volume(value, self.root)
        if not isinstance(value, list | tuple) or not value:
            return value
        if isinstance(value[0], str | os.PathLike):
            return open_volume(list(value), self.root)
        # Nested lists are an array, to which `axis` applies; a list of arrays is a list of slices.
        return value if isinstance(value[0], list | tuple) else _Slices([as_array(each) for each in value])

    def read_column(self, values: Sequence[object], types: set[type]) -> Column:
        column = self._read_singly(values)
        for at, value in enumerate(column.values):
            if column.lengths[at] and len(value.shape) not in self.ranks:
                column.faults[at] = SampleError(
                    f"found the shape {value.shape}; expected [slices, height, width] or [slices, channels, "
                    "height, width]. One slice is a stack of one: value[None]",
                    "wrong_shape",
                )
        return column
