"""Any `[T, ...]` array: pen strokes, sensor rows."""

from varlen.kinds.base import Kind, register_kind


@register_kind("array")
class Array(Kind):
    """Takes values as they are."""
