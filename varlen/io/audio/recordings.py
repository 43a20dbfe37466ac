"""Sound as it is stored, at its own rate and with all its channels, and the form of it that is in memory already."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from pathlib import Path

import numpy as np

from varlen._util.arrays import as_array
from varlen.errors import SampleError


class Recording(ABC):
    """A file or a waveform, of which only the header has been read."""

    name: Path | str  # for messages
    rate: float
    length: int
    channels = 1

    def __len__(self) -> int:
        return self.length

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """These samples as float32 `[T, channels]`, or `[T]` if there is one channel. It may be a read-only view."""

    def identity(self) -> Hashable | None:
        """A key that only recordings with the same samples share, or None if there is no cheap one."""
        return None


class Waveform(Recording):
    """Samples in memory. Only those that are read are scaled, and float32 is not even copied."""

    name = "the waveform"

    def __init__(self, value: object, rate: float) -> None:
        samples = as_array(value)
        if samples.ndim not in (1, 2):
            cause = f"the waveform has shape {samples.shape}"
            raise SampleError(f"{cause}. Give [T], [channels, T] or [T, channels]", "wrong_shape")
        if not samples.size:
            samples = samples.reshape(0)
        elif samples.shape[0] <= samples.shape[-1]:  # the shorter axis holds the channels
            samples = samples.T
        is_wide = samples.dtype.kind != "f" and samples.itemsize == 8
        # Narrow PCM that is held in 64 bits, as a list's integers are, would be scaled to silence.
        if samples.dtype == bool or (is_wide and samples.any() and -(2**32) < samples.min() <= samples.max() < 2**32):
            raise SampleError(
                "the waveform holds booleans, or Python or 64-bit integers, which do not tell the PCM's scale. "
                "Give it the dtype it was recorded in, as in np.asarray(waveform, np.int16), or floats within ±1",
                "wrong_type",
            )
        self._samples, self.rate = samples, rate
        self.length, self.channels = len(samples), math.prod(samples.shape[1:])

    def read(self, start: int, stop: int) -> np.ndarray:
        samples = self._samples[start:stop]
        try:
            with np.errstate(over="raise", invalid="ignore"):
                floats = samples.astype(np.float32, copy=False)
        except FloatingPointError:
            raise SampleError("the waveform has values past float32. Scale it to ±1", "lossy_cast") from None
        if samples.dtype.kind != "f":
            floats *= 2.0 ** (1 - 8 * samples.itemsize)
        return floats - 1 if samples.dtype.kind == "u" else floats
