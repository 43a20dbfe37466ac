"""What every form of audio becomes: a mono float32 clip that is decoded only where it is read."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable
from pathlib import Path

import numpy as np

from varlen.io.source import Source, Steps

_BLOCK = 1 << 22  # samples decoded at once, so that a long recording is never whole in memory at its file's rate


class Clip(Source):
    """A mono float32 waveform. Its steps are samples."""

    name: Path | str  # for messages
    rate: float
    channels = 1  # before they are averaged

    @abstractmethod
    def decode(self, start: int, stop: int) -> np.ndarray:
        """The samples from `start` to `stop`, which are within the clip. The result may be a read-only view."""

    def identity(self) -> Hashable | None:
        """A key that only clips with the same samples share, or None if there is no cheap one."""
        return None

    def take(self, steps: Steps) -> np.ndarray:
        if not isinstance(steps, slice):
            first, last = (int(steps[0]), int(steps[-1])) if len(steps) else (0, -1)
            return self.take(slice(first, last + 1))[steps - first]
        start, stop, _ = steps.indices(self.shape[0])
        if stop - start <= _BLOCK:
            return self.decode(start, stop)
        samples = np.empty(stop - start, np.float32)
        for first in range(start, stop, _BLOCK):
            samples[first - start : first - start + _BLOCK] = self.decode(first, min(first + _BLOCK, stop))
        return samples


def to_mono(samples: np.ndarray) -> np.ndarray:
    """The mean of the channels of `[T, channels]`. `[T]` stays as it is."""
    if samples.ndim == 1:
        return samples
    with np.errstate(invalid="ignore", over="ignore"):
        if samples.shape[1] == 2:  # equal to the mean, which is ten times slower over so short an axis
            return (samples[:, 0] + samples[:, 1]) / np.float32(2)
        return samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)


def zero_extended(samples: np.ndarray, length: int) -> np.ndarray:
    """Exactly `length` samples: the first of `samples`, and zeros where it has too few."""
    missing = length - len(samples)
    return np.concatenate([samples, np.zeros(missing, np.float32)]) if missing > 0 else samples[:length]
