"""A stretch of a recording, as the `offset` and `duration` of a manifest's row name it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from varlen._util.limits import CLIP_BYTES
from varlen.errors import SampleError, brief
from varlen.io.audio.base import Clip, zero_extended
from varlen.io.guards import check_size, named

END_TOLERANCE = 0.05
"""Seconds by which a segment may pass its recording's end, since manifests round. That part is silence."""

_MOST_SECONDS = 1e9


class Segment(NamedTuple):
    """A start and a length in seconds. Without a `duration`, it runs to the recording's end."""

    offset: float = 0.0
    duration: float | None = None

    @classmethod
    def parse(cls, offset: object, duration: object) -> Segment:
        """The segment that a sample's two values name. Either may be None, or an empty cell."""
        return cls(_seconds(offset, "offset") or 0.0, _seconds(duration, "duration"))


def _seconds(value: object, what: str) -> float | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    number = value.item() if hasattr(value, "item") and getattr(value, "ndim", None) == 0 else value
    try:
        if isinstance(number, bool) or not isinstance(number, (numbers.Number, str)):
            raise ValueError
        seconds = float(number)  # type: ignore[arg-type]
    except (ValueError, TypeError, OverflowError):
        raise SampleError(f"the {what} is {brief(value)}. Give a number of seconds", "wrong_type") from None
    if math.isnan(seconds):
        return None
    if not 0 <= seconds < _MOST_SECONDS:
        cause = "negative" if seconds < 0 else "longer than any recording"
        raise SampleError(f"the {what} is {seconds:g} s, which is {cause}. Give seconds, 0 or more", "out_of_range")
    return seconds


class Excerpt(Clip):
    """One segment of a recording, at the recording's rate."""

    def __init__(self, recording: Clip, segment: Segment) -> None:
        self._recording, self._start = recording, round(segment.offset * recording.rate)
        self.name, self.rate, self.channels = recording.name, recording.rate, recording.channels
        offset, duration = segment
        total = len(recording) / self.rate
        end = offset + (duration or 0)
        if end > total + END_TOLERANCE or offset > total:
            stretch = f"from {offset:g} s" + ("" if duration is None else f" to {end:g} s")
            raise SampleError(
                f"the segment {stretch} is past the end of {named(self.name)}, which lasts {total:g} s. "
                "Give an offset and a duration (not an end time) in seconds, within the recording",
                "out_of_range",
            )
        self.shape = (len(recording) - self._start if duration is None else round(duration * self.rate),)

    def identity(self) -> Hashable | None:
        inner = self._recording.identity()
        return inner and (inner, self._start, len(self))

    def decode(self, start: int, stop: int) -> np.ndarray:
        end = len(self._recording)
        samples = self._recording.decode(min(self._start + start, end), min(self._start + stop, end))
        return zero_extended(samples, stop - start)


class Unopened(Clip):
    """A clip whose length a manifest has stated, so that its file is opened only when samples are taken.

    Rounding at the file's own rate can make the real clip a sample or two longer or shorter. The stated length wins.
    """

    name = "the segment"

    def __init__(self, open_clip: Callable[[], Clip], seconds: float, rate: int) -> None:
        self._open, self.rate = open_clip, rate
        self.shape = (round(seconds * rate),)
        check_size(CLIP_BYTES, f"a segment of {seconds:g} s", 4 * self.shape[0])

    @cached_property
    def _clip(self) -> Clip:
        return self._open()

    def identity(self) -> Hashable | None:
        return self._clip.identity()

    def decode(self, start: int, stop: int) -> np.ndarray:
        end = len(self._clip)
        return zero_extended(self._clip.decode(min(start, end), min(stop, end)), stop - start)
