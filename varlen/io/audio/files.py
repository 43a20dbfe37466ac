"""WAV, FLAC, OGG, MP3 and whatever else libsndfile decodes, from a path or from bytes."""

from __future__ import annotations

import io
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from varlen._util.extras import require
from varlen._util.limits import CLIP_BYTES
from varlen.io.audio import plain_wav
from varlen.io.audio.base import Clip, to_mono
from varlen.io.guards import check_size, corrupt, decoding, named

if TYPE_CHECKING:
    from soundfile import SoundFile

_LOSSLESS = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")  # FLAC counts as PCM
_LEAD_IN = 1 << 15  # samples that a lossy decoder needs after a seek, before it gives what it would without one
_SEEK_FROM = 1 << 21  # earlier samples of a lossy file are decoded from its start, which is exact and still cheap
_SHORT_CHUNK = re.compile(r"^ *(?:data|SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)", re.M)
_SHORT_OGG = re.compile(r"lacks an end-of-stream bit.*Junk after the last page", re.S)
_UNFINISHED_WAV = re.compile(rb"data\0{4}(?![ -~]{4})....", re.S)  # no sound, and then no further chunk
_UNKNOWN_LENGTH = 2**63 - 1
_STREAMED = 0x7F000000  # a writer that cannot seek back leaves a size of at least this in the header


class AudioFile(Clip):
    """A file's samples, mixed to mono, at its own `rate`. The file is open only during a call."""

    def __init__(self, content: Path | bytes) -> None:
        self._content = content
        self.name = content if isinstance(content, Path) else f"the audio file of {len(content):,} bytes"
        require("soundfile", "audio", "Reading an audio file")  # at once, and not at the first file that is not plain
        with decoding(self.name, "audio"):
            plain = plain_wav.read_header(content) if isinstance(content, Path) else None
        self._plain = self._lossless = plain is not None
        if plain:
            self.rate, self.shape = plain.rate, (plain.samples,)
            return
        with self._opened() as file:
            self.rate, self.channels = file.samplerate, file.channels
            self._lossless = file.subtype.startswith(_LOSSLESS)
            self._check_whole(file)
            self.shape = (self._mp3_length(file) if file.format == "MP3" else file.frames,)

    def identity(self) -> Hashable | None:
        if not isinstance(self._content, Path):
            return None
        with decoding(self.name, "audio"):
            status = self._content.stat()
        return self._content.absolute(), status.st_mtime_ns, status.st_size

    def decode(self, start: int, stop: int) -> np.ndarray:
        first = start if self._lossless else start - _LEAD_IN if start > _SEEK_FROM else 0
        if self._plain and isinstance(self._content, Path) and stop - start == len(self):
            with decoding(self.name, "audio"):
                samples = plain_wav.read_samples(self._content, stop)
        else:
            with self._opened() as file:
                if first:
                    file.seek(first)
                samples = file.read(stop - first, dtype="float32")
        if len(samples) < stop - first:
            found = first + len(samples)
            raise corrupt(self.name, f"is truncated: it has {found:,} samples, and promises {len(self):,}")
        return to_mono(samples[start - first :])

    def _stream(self) -> BinaryIO:
        return io.BytesIO(self._content) if isinstance(self._content, bytes) else self._content.open("rb")

    @contextmanager
    def _opened(self, stream: BinaryIO | None = None) -> Iterator[SoundFile]:
        import soundfile

        origin = stream or (self._content if isinstance(self._content, Path) else self._stream())
        with decoding(self.name, "audio"):
            try:
                file = soundfile.SoundFile(origin)
            except soundfile.LibsndfileError as error:
                self._stream().close()  # raises the system's own error, which libsndfile does not pass on
                cause = f"is not readable WAV, FLAC, OGG or MP3 audio ({error.error_string})"
                raise corrupt(self.name, cause) from error
            with file:
                yield file

    def _check_whole(self, file: SoundFile) -> None:
        """libsndfile shortens a damaged clip to what it can find, and says so at most in its log."""
        log = file.extra_info
        short = _SHORT_CHUNK.search(log)
        if short and int(short[2]) < int(short[1]) < _STREAMED:
            promised, found = map(int, short.groups())
            raise corrupt(self.name, f"is truncated: it has {found:,} bytes of the {promised:,} promised")
        if file.format == "OGG" and _SHORT_OGG.search(log):
            raise corrupt(self.name, "is truncated: it ends in the middle of a page")
        if file.frames == _UNKNOWN_LENGTH:
            raise corrupt(self.name, "does not state its length: it is truncated, or was written to a pipe")
        if file.frames == 0:
            with self._stream() as stream:
                if _UNFINISHED_WAV.search(stream.read(8192)):
                    raise corrupt(self.name, "was never finished: it has sound, but its header says none")

    def _mp3_length(self, header: SoundFile) -> int:
        """An MP3 states its length in a Xing header. Without one, only decoding tells it."""
        estimate = header.frames
        with self._stream() as stream:
            tag = stream.read(10)
            tag_size = sum(byte << shift for byte, shift in zip(tag[6:], (21, 14, 7, 0)))
            stream.seek(10 + tag_size if tag.startswith(b"ID3") else 0)
            if re.search(b"Xing|Info", stream.read(48)):
                return estimate
            check_size(CLIP_BYTES, f"{named(self.name)}, decoded,", 4 * estimate * header.channels)
            stream.seek(0)
            with self._opened(stream) as file:
                length = len(file.read(estimate, dtype="float32"))
                reached, size = stream.tell(), stream.seek(0, io.SEEK_END)
        # libsndfile stops at its estimate, which a varying bit rate can put well before the end.
        if length == estimate and size - reached > 4096 + size // 100:
            raise corrupt(self.name, "cannot be decoded to its end: its bit rate varies, with no Xing header")
        return length
