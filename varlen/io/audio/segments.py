"""The numbers by which a sample says where its sound is: a segment, channels and a rate."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from varlen.errors import SampleError, brief
from varlen.io.guards import named

_MOST_SECONDS = 1e9
_END_TOLERANCE = 0.05  # seconds by which a segment may pass its recording's end, since manifests round


class Segment(NamedTuple):
    """A start and a length in seconds. Without a `duration`, it runs to the recording's end."""

    offset: float = 0.0
    duration: float | None = None

    @classmethod
    def parse(cls, offset: object, duration: object) -> Segment:
        """The segment that a sample's two values name. Either may be None, or an empty cell."""
        return cls(_seconds(offset, "offset") or 0.0, _seconds(duration, "duration"))

    def check_within(self, recording: object, total: float) -> None:
        """Refuse a segment that passes the end of this sound or video, which lasts `total` seconds."""
        end = self.offset + (self.duration or 0)
        if end > total + _END_TOLERANCE or self.offset > total:
            stretch = f"from {self.offset:g} s" + ("" if self.duration is None else f" to {end:g} s")
            raise SampleError(
                f"the segment {stretch} is past the end of {named(recording)}, which lasts {total:g} s. "
                "Give an offset and a duration (not an end time) in seconds, within the recording",
                "out_of_range",
            )


def channel_numbers(value: Any) -> tuple[int, ...] | None:
    """A sample's channel, or its list of channels to average. None, or an empty cell, stands for all."""
    listed = value.tolist() if hasattr(value, "tolist") else value
    if listed is None or listed == "":
        return None
    channels = list(map(_number, listed if isinstance(listed, list | tuple) else [listed]))
    if not channels or not all(each is not None and each >= 0 and each.is_integer() for each in channels):
        raise SampleError(f"the channel is {brief(value)}. Give its number, counted from 0", "wrong_type")
    return tuple(map(int, channels))  # type: ignore[arg-type]


def _seconds(value: object, what: str) -> float | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    if (seconds := _number(value)) is None:
        raise SampleError(f"the {what} is {brief(value)}. Give a number of seconds", "wrong_type")
    if seconds < 0 or seconds >= _MOST_SECONDS:
        cause = "negative" if seconds < 0 else "longer than any recording"
        raise SampleError(f"the {what} is {seconds:g} s, which is {cause}. Give seconds, 0 or more", "out_of_range")
    return None if math.isnan(seconds) else seconds


def rate_of(value: object) -> float:
    if not (rate := _number(value)) or not 0 < rate < 2**32:
        raise SampleError(f"the sample rate is {brief(value)}. Give a positive number of Hz", "wrong_type")
    return int(rate) if rate.is_integer() else rate


def _number(value: Any) -> float | None:
    """The real number that a scalar or a table's cell holds, or None."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    try:
        return None if isinstance(value, bool | bytes) or getattr(value, "ndim", None) else float(value)
    except (ValueError, TypeError, OverflowError):
        return None
