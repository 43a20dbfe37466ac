"""Read: from a sample's value to an array and its marks."""

from varlen.kinds import array, audio, image, text, sequence_label, label, meta  # noqa: F401, I001 (they register themselves, in this order)
from varlen.kinds.base import Kind, Setup, register_kind
from varlen.kinds.reader import Reader

__all__ = ["Kind", "Reader", "Setup", "register_kind"]
