"""A set of item numbers as one bit for each item, and as short text for a state."""

from __future__ import annotations

import base64
import re

import numpy as np

from varlen.errors import VarlenError

TEXT = re.compile(r"(\d{1,15}:[A-Za-z0-9+/]*={0,2})?")


def add(bits: np.ndarray, items: np.ndarray) -> None:
    np.bitwise_or.at(bits, items >> 3, (128 >> (items & 7)).astype(np.uint8))


def encode(bits: np.ndarray) -> str:
    """The count of leading bytes that are full, and the others in Base64. The empty set is the empty text.

    >>> encode(np.packbits([1] * 17 + [0] * 100))
    '2:gA=='
    """
    data = bits.tobytes().rstrip(b"\0")
    rest = data.lstrip(b"\xff")
    return f"{len(data) - len(rest)}:{base64.b64encode(rest).decode()}" if data else ""


def prefix(count: int) -> str:
    """What `encode` gives for the first `count` items.

    >>> prefix(17)
    '2:gA=='
    """
    full, rest = divmod(count, 8)
    return f"{full}:{base64.b64encode(bytes([0xFF00 >> rest & 255]) if rest else b'').decode()}" if count else ""


def count(text: str, size: int) -> int:
    """The inverse of `prefix`, among `size` items."""
    full, _, rest = text.partition(":")
    items = 8 * int(full or 0) + int.from_bytes(base64.b64decode(rest + "=="), "big").bit_count()
    if items > size or prefix(items) != text:
        raise VarlenError(f"the state does not list the first of this loader's {size} rows. Pass it unchanged")
    return items


def decode(text: str, size: int) -> np.ndarray:
    """The bits of a set among `size` items."""
    bits = np.zeros(-(-size // 8), dtype=np.uint8)
    count, _, rest = text.partition(":")
    full, others = int(count or 0), np.frombuffer(base64.b64decode(rest + "=="), np.uint8)
    if full + len(others) > len(bits):
        raise VarlenError(
            f"the state lists more samples than the {size} that this loader has to batch. "
            "Pass what state_dict() gave for this data, unchanged"
        )
    bits[:full], bits[full : full + len(others)] = 255, others
    return bits


def absent(text: str, size: int) -> np.ndarray:
    """True for each of `size` items that is not in the set."""
    return np.unpackbits(~decode(text, size), count=size).view(bool)
