"""Any `[T, ...]` array: pen strokes, sensor rows."""

from __future__ import annotations

import os

from varlen.errors import SampleError, brief
from varlen.io.npy import open_npy
from varlen.io.paths import resolve
from varlen.kinds.base import Kind, register_kind


@register_kind("array")
class Array(Kind):
    """Takes arrays as they are, and the paths of `.npy` files."""

    def _column_value(self, value: object) -> object:
        if not isinstance(value, str | os.PathLike):
            return super()._column_value(value)
        if not os.fspath(value).lower().endswith(".npy"):
            raise SampleError(
                f"found {brief(os.fspath(value), 200)}, and the only files that an array field reads are .npy files. "
                "Load it in your data set, or save it with numpy.save. For text, use kind: text",
                "wrong_type",
            )
        stored = open_npy(resolve(value, self.root))
        return super()._column_value(stored.read() if self.field.axis else stored)
