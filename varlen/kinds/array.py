"""Any `[T, ...]` array: pen strokes, sensor rows."""

from __future__ import annotations

import os

from varlen.io.npy import open_npy
from varlen.io.paths import resolve
from varlen.kinds.base import Kind, register_kind


@register_kind("array")
class Array(Kind):
    """Takes arrays as they are, and the paths of `.npy` files."""

    def _open_value(self, value: object) -> object:
        if not isinstance(value, str | os.PathLike) or not os.fspath(value).lower().endswith(".npy"):
            return value
        stored = open_npy(resolve(value, self.root))
        return stored.read() if self.field.axis else stored
