"""A clip at another sample rate or speed."""

from __future__ import annotations

import math
from collections.abc import Hashable
from fractions import Fraction

import numpy as np

from varlen._util.extras import require
from varlen._util.limits import CLIP_BYTES
from varlen.errors import SampleError
from varlen.io.audio.base import Clip, zero_extended
from varlen.io.guards import check_size, named

_MOST_RATIO = 1000  # soxr's time and memory grow with the ratio of rates, and no real pair comes near this
_FILTER_REACH = 512  # samples, at the lower rate, past which soxr's filter has no weight


def resample(clip: Clip, rate: int, speed: float = 1.0) -> Clip:
    """`clip` at `rate`. A `speed` of 1.1 plays it a tenth faster and higher, as sox and Kaldi do."""
    return clip if clip.rate * speed == rate else _Resampled(clip, rate, speed)


class _Resampled(Clip):
    """The whole equals `librosa.resample`. A stretch of it decodes only that stretch and the filter's reach."""

    def __init__(self, clip: Clip, rate: int, speed: float) -> None:
        self._clip, self._old_rate = clip, round(clip.rate * speed, 6)
        self.name, self.rate = clip.name, rate
        if not 1 / _MOST_RATIO <= self._old_rate / rate <= _MOST_RATIO:
            raise SampleError(
                f"{named(clip.name)} is at {clip.rate:,} Hz, too far from {rate:,} Hz to resample. "
                "Check its rate and the recipe's sample_rate",
                "too_large",
            )
        self.shape = (math.ceil(len(clip) * (rate / self._old_rate)),)
        check_size(CLIP_BYTES, f"{named(clip.name)}, resampled to {rate:,} Hz,", 4 * len(self))

    def identity(self) -> Hashable | None:
        inner = self._clip.identity()
        return inner and (inner, self._old_rate, self.rate)

    def decode(self, start: int, stop: int) -> np.ndarray:
        ratio = self._old_rate / self.rate
        reach = _FILTER_REACH * max(ratio, 1)
        first_old = first_new = 0
        if start * ratio > reach:
            # Begin where an old and a new sample coincide, so that the new ones fall where they do in the whole.
            old, new = (Fraction(str(self._old_rate)) / self.rate).as_integer_ratio()
            periods = int(start * ratio - reach) // old
            first_old, first_new = periods * old, periods * new
        samples = self._clip.take(slice(first_old, min(math.ceil(stop * ratio + reach), len(self._clip))))
        soxr = require("soxr", "audio", "Resampling")
        samples = soxr.resample(np.ascontiguousarray(samples), self._old_rate, self.rate, quality="HQ")
        return zero_extended(samples[start - first_new :], stop - start)  # soxr rounds the length, librosa rounds up
