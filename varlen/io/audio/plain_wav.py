"""A short cut for the commonest file, a 16-bit mono WAV with nothing but its 44-byte header.

Opening a file with libsndfile costs more than the features of a spoken word do. Any other file is left to it.
"""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")


class PlainWav(NamedTuple):
    rate: int
    samples: int


def read_header(path: Path) -> PlainWav | None:
    """What the header says, if the file is plain and whole."""
    with open(path, "rb", buffering=0) as file:
        header, size = file.read(_HEADER.size), file.seek(0, os.SEEK_END)
    rate, sound = int.from_bytes(header[24:28], "little"), size - _HEADER.size
    if not (0 < rate < 2**31 and 0 < sound < 2**31 and sound % 2 == 0):
        return None
    plain = _HEADER.pack(b"RIFF", size - 8, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", sound)
    return PlainWav(rate, sound // 2) if header == plain else None


def read_samples(path: Path, count: int) -> np.ndarray:
    """The first `count` samples, or as many as the file has, within ±1."""
    with open(path, "rb", buffering=0) as file:
        content = memoryview(file.read(_HEADER.size + 2 * count))[_HEADER.size :]
    return np.frombuffer(content, "<i2", len(content) // 2) * np.float32(2**-15)
