"""WAV, FLAC, OGG, MP3 and whatever else libsndfile decodes, from a path or from bytes."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from varlen.extras import require
from varlen.limits import CLIP_BYTES
from varlen.readers.guards import check_size, corrupt, decoding, named
from varlen.readers.source import Source, Steps

_EXACT_SEEK = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")  # FLAC counts as PCM
_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_STREAMED = 0x7F000000  # a writer that cannot seek back leaves a size of at least this in the header


class AudioFile(Source):
    """A file's samples, mixed to mono, at its own `rate`. The file is open only during a call."""

    def __init__(self, content: Path | bytes) -> None:
        self._content = content
        self.name = content if isinstance(content, Path) else f"the audio file of {len(content):,} bytes"
        with self._opened() as file:
            self.rate: int = file.samplerate
            self._seeks = file.subtype.startswith(_EXACT_SEEK)
            check_size(CLIP_BYTES, f"{named(self.name)}, decoded,", 4 * file.frames * file.channels)
            self._check_ending(file.extra_info)
            estimated = file.format == "MP3" and not self._mp3_states_length()
            self.shape = (len(file.read(file.frames, dtype="float32")) if estimated else file.frames,)

    def take(self, steps: Steps) -> np.ndarray:
        if not isinstance(steps, slice):
            first, last = (int(steps[0]), int(steps[-1])) if len(steps) else (0, -1)
            return self.take(slice(first, last + 1))[steps - first]
        start, stop, _ = steps.indices(len(self))
        first = start if self._seeks else 0
        with self._opened() as file:
            if first:
                file.seek(first)
            samples = file.read(stop - first, dtype="float32")
        if len(samples) < stop - first:
            found = first + len(samples)
            raise corrupt(self.name, f"is truncated: it has {found:,} samples, and promises {len(self):,}")
        samples = samples[start - first :]
        with np.errstate(invalid="ignore", over="ignore"):
            return samples if samples.ndim == 1 else samples.mean(axis=1)

    def _stream(self) -> BinaryIO:
        return io.BytesIO(self._content) if isinstance(self._content, bytes) else self._content.open("rb")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        soundfile = require("soundfile", "audio", "Reading an audio file")
        with decoding(self.name, "WAV, FLAC, OGG or MP3 audio"):
            try:
                file = soundfile.SoundFile(
                    self._stream() if isinstance(self._content, bytes) else self._content
                )
            except soundfile.LibsndfileError:
                self._stream().close()  # raises the system's own error, which libsndfile does not pass on
                raise
            with file:
                yield file

    def _check_ending(self, log: str) -> None:
        """libsndfile shortens a truncated clip to what is there, and says so only in its log."""
        short = _SHORT_CHUNK.search(log)
        if short and int(short[2]) < int(short[1]) < _STREAMED:
            promised, found = map(int, short.groups())
            raise corrupt(
                self.name, f"is truncated: it has {found:,} bytes of sound, and promises {promised:,}"
            )

    def _mp3_states_length(self) -> bool:
        """Whether the first frame is a Xing header. Without one, only decoding tells the length."""
        with self._stream() as stream:
            tag = stream.read(10)
            size = sum(byte << shift for byte, shift in zip(tag[6:], (21, 14, 7, 0)))
            stream.seek(10 + size if tag.startswith(b"ID3") else 0)
            frame = stream.read(48)
        return b"Xing" in frame or b"Info" in frame
