"""Random access to the bytes of many files, from any thread or process, without keeping them open."""

from __future__ import annotations

import gzip
import mmap
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from varlen.errors import DataError

CHUNK = 1 << 20
_ALIGNMENT = 64  # of each copy's start, as Arrow's buffers need
_SEEKING = threading.Lock()

Unpack = Callable[[Path], Iterator[bytes]]
"""Gives a file's content, in chunks, in a form that allows random access."""


def stamp(status: os.stat_result) -> str:
    """A text that changes when the file is written."""
    return f"{status.st_size}-{status.st_mtime_ns}"


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def unzipped(path: Path, size: int | None = None) -> Iterator[bytes]:
    """The file in chunks, decompressed if its first bytes say gzip, whatever its name says."""
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            while chunk := file.read(size or CHUNK):
                yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"the gzip stream is cut short or damaged ({error}). Copy the file again") from None


@dataclass(frozen=True)
class StampedFile:
    """A file as it was when the data set was opened."""

    path: Path
    stamp: str

    @classmethod
    def of(cls, path: Path) -> StampedFile:
        return cls(path, stamp(path.stat()))

    def check(self, descriptor: int | None = None) -> None:
        """Raise `DataError` if the file has been written since."""
        if stamp(os.stat(self.path if descriptor is None else descriptor)) != self.stamp:
            raise DataError("the file has changed since it was opened. Open it again", path=self.path)


class Storage:
    """A file that is read in place. It is open only during a read, which fails if the file has changed."""

    def __init__(self, file: StampedFile) -> None:
        self.file = file

    def scan(self) -> Iterator[bytes]:
        """Every chunk, in order."""
        return unzipped(self.file.path)

    def read(self, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        """The bytes from each start to its stop."""
        with open(self.file.path, "rb", buffering=0) as source:
            pieces = [_read_at(source, start, stop) for start, stop in spans]
            self.file.check(source.fileno())
        return pieces


class UnpackedStorage(Storage):
    """A file that is read through an unpacked copy. The first `scan` writes the copy."""

    def __init__(self, file: StampedFile, unpack: Unpack, scratch: Scratch) -> None:
        super().__init__(file)
        self._unpack, self._scratch = unpack, scratch

    def scan(self) -> Iterator[bytes]:
        return self._scratch.add(self.file, self._unpack)

    def read(self, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        return self._scratch.read(self.file, spans)

    def view(self) -> memoryview:
        """The whole copy, memory-mapped."""
        return self._scratch.view(self.file)


class Scratch:
    """One temporary file that holds all the unpacked copies of a data set.

    It has no name, so even a killed process leaves nothing behind. Forked workers share it. A spawned
    worker writes its own when it first reads.
    """

    def __init__(self, sources: dict[StampedFile, Unpack] | None = None) -> None:
        self._sources = sources or {}
        self._copies: _Copies | None = None

    def __reduce__(self) -> tuple[type[Scratch], tuple[dict[StampedFile, Unpack]]]:
        return Scratch, (self._sources,)

    def add(self, file: StampedFile, unpack: Unpack) -> Iterator[bytes]:
        """Pass the chunks on while copying them, so a reader that refuses the file also stops the copy."""
        self._copies = self._copies or _Copies()
        self._sources[file] = unpack
        return self._copies.append(file, unpack)

    def _written(self) -> _Copies:
        if self._copies is None:
            copies = _Copies()
            for file, unpack in self._sources.items():
                file.check()
                for _ in copies.append(file, unpack):
                    pass
            self._copies = copies
        return self._copies

    def read(self, file: StampedFile, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        copies = self._written()
        base = copies.places[file].start
        return [_read_at(copies.file, base + start, base + stop) for start, stop in spans]

    def view(self, file: StampedFile) -> memoryview:
        copies = self._written()
        place = copies.places[file]
        if len(copies.mapped) < place.stop:
            copies.mapped = memoryview(mmap.mmap(copies.file.fileno(), 0, access=mmap.ACCESS_READ))
        return copies.mapped[place]


class _Copies:
    """The temporary file of one process, and where each copy lies in it."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.places: dict[StampedFile, slice] = {}
        self.mapped = memoryview(b"")
        self._size = 0

    def append(self, source: StampedFile, unpack: Unpack) -> Iterator[bytes]:
        self._write(bytes(-self._size % _ALIGNMENT))
        start = self._size
        for chunk in unpack(source.path):
            self._write(chunk)
            yield chunk
        self.places[source] = slice(start, self._size)

    def _write(self, chunk: bytes) -> None:
        try:
            self.file.seek(self._size)
            self._size += self.file.write(chunk)
            self.file.flush()
        except OSError as error:
            raise DataError(
                f"its unpacked copy cannot be written to {tempfile.gettempdir()} ({error.strerror}). "
                "Set TMPDIR to a folder with more room"
            ) from None


def _read_at(file: IO[bytes], start: int, stop: int) -> bytes:
    """Forked workers share a file's position, so a read names its own offset."""
    if hasattr(os, "pread"):
        return os.pread(file.fileno(), stop - start, start)
    with _SEEKING:  # Windows, which has no fork either
        file.seek(start)
        return file.read(stop - start)
