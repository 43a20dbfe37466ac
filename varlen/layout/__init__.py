"""Place, fill and derive: from planned columns to tensors."""

from varlen.layout.field import FieldLayout, Laid
from varlen.layout.fill import BadSamples
from varlen.layout.place import Placement, Placer

__all__ = ["BadSamples", "FieldLayout", "Laid", "Placement", "Placer"]
