"""Random access to a file's bytes, from any thread or process."""

from __future__ import annotations

import collections
import gzip
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from varlen.io.tables.rows import DataError

CHUNK = 1 << 20
_SEEKING = threading.Lock()


def stamp(path: Path) -> str:
    """Changes when the file is written."""
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}"


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def unzipped(path: Path) -> Iterator[bytes]:
    """The file in chunks, decompressed if its first bytes say gzip, whatever its name says."""
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            while chunk := file.read(CHUNK):
                yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"the gzip stream is cut short or damaged ({error}). Copy the file again") from None


class Storage:
    """The file itself or, given `convert`, a temporary copy of what that makes of it.

    The copy has no name, so nothing is left behind even by a killed process. Forked workers share it;
    a spawned one makes its own on its first read. Reads name their offset and so share no position.
    """

    def __init__(self, path: Path, convert: Callable[[Path], Iterator[bytes]] | None = None) -> None:
        self.path = path
        self._convert = convert
        self._stamp = stamp(self.path)
        self._file: IO[bytes] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_file": None}

    def _changed(self) -> DataError:
        return DataError("the file has changed since it was opened. Open it again")

    def _start(self) -> IO[bytes]:
        if stamp(self.path) != self._stamp:
            raise self._changed()
        file: IO[bytes] = tempfile.TemporaryFile() if self._convert else self.path.open("rb")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def scan(self) -> Iterator[bytes]:
        """Every chunk in order. The copy is written on the way, so a reader that stops early stops it too."""
        file = self._start()
        if self._convert is None:
            yield from iter(lambda: file.read(CHUNK), b"")
        else:
            for chunk in self._convert(self.path):
                _append(file, chunk)
                yield chunk
        self._file = file

    def open(self) -> IO[bytes]:
        """The file from which `read` reads."""
        if self._file is None and self._convert is not None:
            collections.deque(self.scan(), maxlen=0)
        self._file = self._file or self._start()
        return self._file

    def read(self, start: int, stop: int) -> bytes:
        file = self._file or self.open()
        if hasattr(os, "pread"):
            data = os.pread(file.fileno(), stop - start, start)
        else:  # Windows, which has no fork either
            with _SEEKING:
                file.seek(start)
                data = file.read(stop - start)
        if len(data) != stop - start:
            raise self._changed()
        return data


def _append(file: IO[bytes], chunk: bytes) -> None:
    try:
        file.write(chunk)
        file.flush()
    except OSError as error:
        raise DataError(
            f"its unpacked copy cannot be written to {tempfile.gettempdir()} ({error.strerror}). "
            "Set TMPDIR to a folder with more room"
        ) from None
