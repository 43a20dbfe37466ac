"""The kinds whose values are pictures: stacks of slices, and single pictures whose width varies."""

from varlen.kinds.image.stacks import Image

from varlen.kinds.image.lines import LineImage  # isort: skip

__all__ = ["Image", "LineImage"]
