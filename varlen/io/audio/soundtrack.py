"""The sound of a video file, by PyAV. Time counts from the first picture, so that sound and frames stay together."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from varlen._util.extras import require
from varlen.errors import SampleError
from varlen.io.audio.recordings import Recording
from varlen.io.guards import corrupt, decoding, named
from varlen.io.images.files import MemoryFile
from varlen.io.images.video import open_container

_LEAD_IN = 1.0  # seconds that a decoder needs after a seek, before it gives what it would without one
_SEEK_FROM = 60.0  # earlier sound is decoded from the start, which is exact and still cheap
_ROUNDING = 0.05  # seconds by which time stamps may differ from the count of samples, before that is a gap


class Soundtrack(Recording):
    """The main audio stream of an MP4, MOV, Matroska, WebM or AVI file. Measuring it decodes nothing."""

    def __init__(self, content: Path | bytes) -> None:
        self._file = content if isinstance(content, Path) else MemoryFile(content)
        self.name = content if isinstance(content, Path) else str(self._file)
        with self._opened() as (container, stream):
            self.rate, self.channels = stream.codec_context.rate, stream.codec_context.channels
            first = next((each for each in container.streams.video if each.start_time is not None), stream)
            self._zero = float((first.start_time or 0) * first.time_base)
            if stream.duration and container.format.name != "avi":
                end = (stream.start_time or 0) + stream.duration
            else:
                end = max((each.pts + each.duration for each in container.demux(stream) if each.size), default=0)
            self.length = max(self._sample_at(float(end * stream.time_base)), 0)

    def _sample_at(self, seconds: float) -> int:
        return round((seconds - self._zero) * self.rate)

    def read(self, start: int, stop: int) -> np.ndarray:
        samples, reached = np.zeros((stop - start, self.channels), np.float32), 0
        with self._opened() as (container, stream):
            # Time stamps in milliseconds, as Matroska has them, cannot tell the very sample at which a seek lands.
            if start > _SEEK_FROM * self.rate and stream.time_base * self.rate <= 1:
                container.seek(int((self._zero + start / self.rate - _LEAD_IN) / stream.time_base), stream=stream)
            for first, block in self._blocks(container, stream):
                low, reached = max(first, start), first + len(block)
                if low < (high := min(reached, stop)):
                    samples[low - start : high - start] = block[low - first : high - first]
                if reached >= stop:
                    break
        if reached < stop - 2 * _ROUNDING * self.rate:
            raise corrupt(self.name, f"is truncated: its sound has {reached:,} samples, and promises {len(self):,}")
        return samples

    def _blocks(self, container: Any, stream: Any) -> Iterator[tuple[int, np.ndarray]]:
        """Decoded samples as `[T, channels]`, each block with the number of its first."""
        to_floats = require("av", "video", "Reading a video's sound").AudioResampler("flt", rate=self.rate)
        place = None
        for decoded in itertools.chain(container.decode(stream), [None]):
            stamped = None if decoded is None or decoded.time is None else self._sample_at(decoded.time)
            if place is None or (stamped is not None and abs(stamped - place) > _ROUNDING * self.rate):
                place = stamped or 0
            for frame in to_floats.resample(decoded):
                yield place, frame.to_ndarray().reshape(-1, self.channels)
                place += frame.samples

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        with decoding(self.name, "a video's sound"), open_container(self._file) as container:
            if (stream := container.streams.best("audio")) is None:
                raise SampleError(
                    f"{named(self.name)} has no sound. Give None in an optional field, or skip such samples with "
                    "on_error: reject",
                    "wrong_type",
                )
            yield container, stream
