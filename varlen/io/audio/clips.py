"""From any form of audio to what a field hears of it: a mono float32 waveform at the recipe's rate."""

from __future__ import annotations

import io
import math
import numbers
import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np

from varlen._util.arrays import as_array
from varlen._util.extras import require
from varlen._util.limits import CLIP_BYTES
from varlen.errors import SampleError, brief
from varlen.io.audio.files import AudioFile
from varlen.io.audio.recordings import Recording, Waveform
from varlen.io.audio.segments import Segment, rate_of
from varlen.io.audio.soundtrack import Soundtrack
from varlen.io.guards import check_size, decoding, named
from varlen.io.images.files import video_container
from varlen.io.paths import resolve
from varlen.io.source import Source, Steps

_BLOCK = 1 << 22  # samples decoded at once, so that a long recording is never whole in memory at its file's rate
_MOST_RATIO = 1000  # soxr's time and memory grow with the ratio of rates, and no real pair comes near this
_FILTER_REACH = 512  # samples, at the lower rate, past which soxr's filter has no weight
_FILES = (str, os.PathLike, bytes, bytearray, memoryview)


class Stretches(Source):
    """Float32 steps of which `between(start, stop)` computes any stretch that is not empty."""

    def __init__(self, shape: tuple[int, ...], between: Callable[[int, int], np.ndarray]) -> None:
        self.shape, self._between = shape, between

    def take(self, steps: Steps) -> np.ndarray:
        if isinstance(steps, slice):
            start, stop, _ = steps.indices(self.shape[0])
            return self._between(start, stop) if start < stop else np.zeros((0, *self.shape[1:]), np.float32)
        first, last = (int(steps[0]), int(steps[-1])) if len(steps) else (0, -1)
        return self.take(slice(first, last + 1))[steps - first]


@dataclass(eq=False)
class Clip(Stretches):
    """The mean of a recording's `channels` over a `segment`, as `librosa.load` gives it at `rate`.

    A `speed` of 1.1 plays it a tenth faster and higher, as sox and Kaldi do. `change` then gets all the samples, once,
    when the first are taken. Without it, only the samples around those taken are decoded.

    If the segment has a duration, the recording is not opened until then either. Rounding at the file's own rate can
    make the real clip a sample or two longer or shorter than that, and the stated length wins.
    """

    opener: Callable[[], Recording]
    rate: int
    segment: Segment
    channels: tuple[int, ...] | None = None
    speed: float = 1.0
    change: Callable[[np.ndarray], np.ndarray] | None = None
    recording: Recording | None = None  # once it is open, so that a copy at another speed need not open it again

    def __post_init__(self) -> None:
        if self.segment.duration is None:
            self.shape = (self._locate(),)
        else:
            self.shape = (round(self.segment.duration / self.speed * self.rate),)
            check_size(CLIP_BYTES, f"a segment of {self.segment.duration:g} s", 4 * len(self))

    def played(self, speed: float, change: Callable[[np.ndarray], np.ndarray] | None = None) -> Clip:
        return Clip(self.opener, self.rate, self.segment, self.channels, speed, change, self.recording)

    def opened(self) -> Recording:
        if self.recording is None:
            self.recording = self.opener()
        return self.recording

    def _locate(self) -> int:
        """Find the segment in the recording, and return its length at the clip's rate."""
        recording, (offset, duration) = self.opened(), self.segment
        self.segment.check_within(recording.name, recording.length / recording.rate)
        self._first, self._old_rate = round(offset * recording.rate), round(recording.rate * self.speed, 6)
        self._count = recording.length - self._first if duration is None else round(duration * recording.rate)
        if self.channels and max(self.channels) >= recording.channels:
            raise SampleError(
                f"channel {max(self.channels)} was asked for, but the channels of {named(recording.name)} are "
                f"numbered from 0 to {recording.channels - 1}. Choose one of those, or set channel: mean",
                "out_of_range",
            )
        if not 1 / _MOST_RATIO <= self._old_rate / self.rate <= _MOST_RATIO:
            raise SampleError(
                f"{named(recording.name)} is at {recording.rate:,} Hz, too far from {self.rate:,} Hz to resample. "
                "Check its rate and the recipe's sample_rate",
                "too_large",
            )
        length = math.ceil(self._count * (self.rate / self._old_rate))
        if (size := 4 * max(length, self._count * recording.channels)) > CLIP_BYTES.value:
            check_size(CLIP_BYTES, f"{named(recording.name)}, decoded or resampled to {self.rate:,} Hz,", size)
        return length

    def identity(self) -> Hashable | None:
        """A key that only clips with the same samples share, or None if there is no cheap one."""
        file = None if self.change else self.opened().identity()
        return file and (file, self.rate, self.segment, self.channels, self.speed)

    def _between(self, start: int, stop: int) -> np.ndarray:
        if self.segment.duration is not None:
            self._locate()
        return self._changed[start:stop] if self.change else self._decode(start, stop)

    @cached_property
    def _changed(self) -> np.ndarray:
        return np.asarray(self.change(self._decode(0, len(self))), np.float32)  # type: ignore[misc]

    def _decode(self, start: int, stop: int) -> np.ndarray:
        if stop - start <= _BLOCK:
            return self._mono(start, stop) if self._old_rate == self.rate else self._resampled(start, stop)
        samples = np.empty(stop - start, np.float32)
        for first in range(start, stop, _BLOCK):
            samples[first - start : first - start + _BLOCK] = self._decode(first, min(first + _BLOCK, stop))
        return samples

    def _resampled(self, start: int, stop: int) -> np.ndarray:
        ratio = self._old_rate / self.rate
        reach = _FILTER_REACH * max(ratio, 1)
        first_old = first_new = 0
        if start * ratio > reach:
            # Begin where an old and a new sample coincide, so that the new ones fall where they do in the whole.
            old, new = (Fraction(str(self._old_rate)) / self.rate).as_integer_ratio()
            periods = int(start * ratio - reach) // old
            first_old, first_new = periods * old, periods * new
        samples = self._mono(first_old, min(math.ceil(stop * ratio + reach), self._count))
        soxr = require("soxr", "audio", "Resampling")
        samples = soxr.resample(np.ascontiguousarray(samples), self._old_rate, self.rate, quality="HQ")
        return zero_extended(samples[start - first_new :], stop - start)  # soxr rounds the length, librosa rounds up

    def _mono(self, start: int, stop: int) -> np.ndarray:
        """These samples of the segment, at the recording's rate."""
        recording = self.opened()
        end = min(self._first + self._count, recording.length)
        samples = recording.read(min(self._first + start, end), min(self._first + stop, end))
        if samples.ndim > 1:
            heard = [samples[:, number] for number in self.channels or range(recording.channels)]
            with np.errstate(all="ignore"):  # `mean` is ten times slower over so short an axis as two
                samples = reduce(np.add, heard) / len(heard)
        return zero_extended(samples, stop - start)


def zero_extended(samples: np.ndarray, length: int) -> np.ndarray:
    """Exactly `length` samples: the first of `samples`, and zeros where it has too few."""
    missing = length - len(samples)
    return np.concatenate([samples, np.zeros(missing, np.float32)]) if missing > 0 else samples[:length]


def unwrapped(value: Any) -> Any:
    """A bare array or list as a NumPy array, and an Arrow scalar as what it holds. Any other value stays as it is."""
    if hasattr(value, "as_py"):
        value = value.as_py()
    if isinstance(value, (list, tuple)):
        has_rate = len(value) == 2 and not _is_scalar(value[0]) and _is_scalar(value[1])
        return value if has_rate else as_array(value)
    return as_array(value) if getattr(value, "ndim", 1) and hasattr(value, "__array__") else value


def open_recording(value: Any, root: Path | None, default_rate: int) -> Recording:
    """All of the audio that an `unwrapped` value holds or names, at its own rate, or else at `default_rate`."""
    if isinstance(value, np.ndarray):
        return Waveform(value, default_rate)
    if isinstance(value, _FILES):
        return _open_file(resolve(value, root) if isinstance(value, (str, os.PathLike)) else bytes(value))
    if isinstance(value, list | tuple):
        return Waveform(value[0], rate_of(value[1]))
    if hasattr(value, "get_all_samples"):  # datasets 4 gives a decoder, whose header has no exact length
        with decoding("the audio decoder's clip", "audio"):
            samples = value.get_all_samples()
        return Waveform(samples.data, rate_of(samples.sample_rate))
    if isinstance(value, Mapping):
        if value.get("array") is not None:
            rate = value.get("sampling_rate", value.get("sample_rate"))
            return Waveform(value["array"], default_rate if rate is None else rate_of(rate))
        for key in ("bytes", "path"):
            if isinstance(value.get(key), _FILES):
                return open_recording(value[key], root, default_rate)
    forms = "a waveform, (waveform, rate), a datasets audio value or the path of an audio file"
    raise SampleError(f"found {brief(value)}. Give {forms}", "wrong_type")


def _open_file(content: Path | bytes) -> Recording:
    """An audio file is tried first, so that the usual case opens its file no more than it must."""
    try:
        return AudioFile(content)
    except SampleError as error:
        if error.reason != "corrupt_file":
            raise
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
            if not video_container(file.read(16)):
                raise
    return Soundtrack(content)


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0
