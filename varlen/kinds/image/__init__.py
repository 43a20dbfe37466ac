"""The kinds whose values are pixels: stacks of slices or frames, pictures of any size, and lines of one height."""

from varlen.kinds.image.pictures import LineImage, Picture
from varlen.kinds.image.stacks import Image

__all__ = ["Image", "LineImage", "Picture"]
