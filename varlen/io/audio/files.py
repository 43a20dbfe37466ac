"""WAV, FLAC, OGG, MP3 and whatever else libsndfile decodes, from a path or from bytes."""

from __future__ import annotations

import functools
import io
import re
import struct
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from varlen._util.extras import require
from varlen._util.limits import CLIP_BYTES
from varlen.io.audio import completeness
from varlen.io.audio.recordings import Recording
from varlen.io.guards import check_size, corrupt, decoding, named

if TYPE_CHECKING:
    from soundfile import SoundFile

_LOSSLESS = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")  # FLAC counts as PCM
_LEAD_IN = 1 << 15  # samples that a lossy decoder needs after a seek, before it gives what it would without one
_SEEK_FROM = 1 << 21  # earlier samples of a lossy file are decoded from its start, which is exact and still cheap
_BLOCK = 1 << 20
_OPENINGS = {"OGG": rb"OggS\0\x02\0{8}", "FLAC": rb"fLaC[\0\x80]\0\0\x22"}  # how a stream begins
_WAV_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")


class AudioFile(Recording):
    """A file's samples. The file is open only during a call."""

    _format, _lossless, _states_length = "WAV", True, True

    def __init__(self, content: Path | bytes) -> None:
        self._content = content
        self.name = content if isinstance(content, Path) else f"the audio file of {len(content):,} bytes"
        require("soundfile", "audio", "Reading an audio file")  # at once, and not at the first file that is not plain
        self._plain = self._read_plain_header()
        if self._plain:
            return
        with self._opened() as file, self._stream() as stream:
            self.rate, self.channels, self.length = file.samplerate, file.channels, file.frames
            self._format, self._lossless = file.format, file.subtype.startswith(_LOSSLESS)
            if flaw := completeness.flaw_in_header(file, stream):
                raise corrupt(self.name, flaw)
            self._states_length = self._format != "MP3" or completeness.xing_header(stream) is not None
        if self._format == "OGG":
            self._refuse_joined()
        if not self._states_length:
            self.length = self._count_by_decoding()

    def _read_plain_header(self) -> bool:
        """Whether this is the commonest file, a whole 16-bit mono WAV with nothing but its 44-byte header.

        Such a file is read without libsndfile, in which opening costs more than the features of a spoken word do.
        """
        with decoding(self.name, "audio"), self._stream() as file:
            header, size = file.read(_WAV_HEADER.size), file.seek(0, io.SEEK_END)
        rate, sound = int.from_bytes(header[24:28], "little"), size - _WAV_HEADER.size
        if not (0 < rate < 2**31 and 0 < sound < 2**31 and sound % 2 == 0):
            return False
        self.rate, self.length = rate, sound // 2
        plain = _WAV_HEADER.pack(b"RIFF", size - 8, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", sound)
        return header == plain

    def identity(self) -> Hashable | None:
        if not isinstance(self._content, Path):
            return None
        with decoding(self.name, "audio"):
            status = self._content.stat()
        return self._content.absolute(), status.st_mtime_ns, status.st_size

    def read(self, start: int, stop: int) -> np.ndarray:
        first = start if self._lossless else start - _LEAD_IN if start > _SEEK_FROM else 0
        if self._format == "FLAC" and stop == len(self):  # the search reads the whole file, which measuring must not
            self._refuse_joined()
        if self._plain and stop - start == self.length:
            with decoding(self.name, "audio"), self._stream() as stream:
                sound = memoryview(stream.read(_WAV_HEADER.size + 2 * stop))[_WAV_HEADER.size :]
            samples = np.frombuffer(sound, "<i2", len(sound) // 2) * np.float32(2**-15)
        else:
            with self._opened() as file:
                first = file.seek(first) if first and file.seekable() else 0  # GSM, for one, cannot seek
                samples = file.read(stop - first, dtype="float32")
        if len(samples) < stop - first:
            found = first + len(samples)
            raise corrupt(self.name, f"is truncated: it has {found:,} samples, and promises {len(self):,}")
        return samples[start - first :]

    def _stream(self) -> BinaryIO:
        return io.BytesIO(self._content) if isinstance(self._content, bytes) else open(self._content, "rb", buffering=0)

    @contextmanager
    def _opened(self) -> Iterator[SoundFile]:
        import soundfile

        with decoding(self.name, "audio"):
            origin = self._content if isinstance(self._content, Path) else self._stream()
            try:
                file = soundfile.SoundFile(origin if self._states_length else _Overstated(_bytes(self._content)))
            except soundfile.LibsndfileError as error:
                self._stream().close()  # raises the system's own error, which libsndfile does not pass on
                cause = f"is not readable WAV, FLAC, OGG or MP3 audio ({error.error_string})"
                raise corrupt(self.name, cause) from error
            with file:
                yield file

    def _refuse_joined(self) -> None:
        with decoding(self.name, "audio"):
            search = _is_joined if isinstance(self._content, Path) else _is_joined.__wrapped__
            if search(self._content, self._format, self.identity()):
                raise corrupt(self.name, completeness.JOINED)

    def _count_by_decoding(self) -> int:
        count = 0
        with self._opened() as file:
            while block := len(file.read(_BLOCK, dtype="float32")):
                count += block
                check_size(CLIP_BYTES, f"{named(self.name)}, decoded,", 4 * count * self.channels)
                if block < _BLOCK:
                    break
        return count


def _bytes(content: Path | bytes) -> bytes:
    return content if isinstance(content, bytes) else content.read_bytes()


@functools.lru_cache(maxsize=4096)
def _is_joined(content: Path | bytes, form: str, identity: Hashable) -> bool:
    """Whether the file opens more than one stream. Remembered, since a long recording is opened for every segment."""
    return len(re.findall(_OPENINGS[form], _bytes(content))) > 1


class _Overstated(io.BytesIO):
    """An MP3 without a Xing header, which claims to be much larger than it is.

    libsndfile estimates such a file's length from its size and its first frame's bit rate, and stops there. With an
    estimate that is surely too long, it decodes to the real end.
    """

    _ID3V1 = 128  # the decoder looks for a tag of this size at the end

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._claimed = 64 * len(content) + self._ID3V1  # bit rates differ by at most a factor of 56

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return super().seek(self._claimed + offset) if whence == io.SEEK_END else super().seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        if self.tell() < self._claimed - self._ID3V1:
            return super().readinto(buffer)
        buffer[:] = bytes(len(buffer))
        self.seek(len(buffer), io.SEEK_CUR)
        return len(buffer)
