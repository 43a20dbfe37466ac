"""The kinds of field. Each declares its options and traits, and reads values into columns.

The built-in kinds are public so that a kind of your own can extend one.
"""

from varlen.kinds.base import Kind, register_kind

# Each registers itself, and messages list them in this order.
from varlen.kinds.array import Array  # isort: skip
from varlen.kinds.audio import Audio  # isort: skip
from varlen.kinds.image import Image, LineImage, Picture  # isort: skip
from varlen.kinds.text import Text  # isort: skip
from varlen.kinds.sequence_label import SequenceLabel  # isort: skip
from varlen.kinds.label import Label  # isort: skip
from varlen.kinds.spans import Span  # isort: skip
from varlen.kinds.meta import Meta  # isort: skip

__all__ = [
    "Array",
    "Audio",
    "Image",
    "Kind",
    "Label",
    "LineImage",
    "Meta",
    "Picture",
    "SequenceLabel",
    "Span",
    "Text",
    "register_kind",
]
