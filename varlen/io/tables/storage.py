"""Random access to the rows of many files, from any thread or process, without keeping the files open."""

from __future__ import annotations

import contextlib
import mmap
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import IO, TypeVar

from varlen.errors import DataError
from varlen.io.files import File, Stretch, decode, encode
from varlen.io.tables.rows import Row
from varlen.recipe.schema import Recipe

_ALIGNMENT = 64  # of each copy's start, as Arrow's buffers need

Result = TypeVar("Result")
Unpack = Callable[[File, IO[bytes]], Result]
"""Writes a file's content in a form that allows random access."""
FindRows = Callable[[File], Iterable[Stretch]]


class Scratch:
    """One temporary file that holds all the unpacked copies of a data set.

    It has no name, so even a killed process leaves nothing behind. Forked workers share it. A spawned
    worker writes its own when it first reads.
    """

    def __init__(self, sources: dict[File, Unpack] | None = None) -> None:
        self._sources = sources or {}
        self._places: dict[File, slice] = {}
        self._file: IO[bytes] | None = None
        self._mapped = memoryview(b"")
        self.decoded_bytes = 0  # of the data set's Parquet files so far, which need no copy while they are small

    def __reduce__(self) -> tuple[type[Scratch], tuple[dict[File, Unpack]]]:
        return Scratch, (self._sources,)

    def add(self, source: File, unpack: Unpack[Result]) -> Result:
        """Write the file's copy, and return what `unpack` returns."""
        self._sources[source] = unpack
        source.check()
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, _discard, self._file)
            # Never 0 bytes, since an empty file cannot be mapped.
            self._file.write(bytes(_ALIGNMENT - self._file.tell() % _ALIGNMENT))
            start = self._file.tell()
            result = unpack(source, self._file)
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"its unpacked copy cannot be written to the temporary folder {tempfile.tempdir} "
                f"({error.strerror or error}). Set TMPDIR to a folder that exists and has room"
            ) from None
        self._places[source] = slice(start, self._file.tell())
        return result

    def view(self, source: File) -> memoryview:
        """The file's copy, memory-mapped."""
        if source not in self._places:
            for each, unpack in self._sources.items():
                self.add(each, unpack)
        if len(self._mapped) < self._places[source].stop:
            assert self._file is not None
            self._mapped = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        return self._mapped[self._places[source]]


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # closing flushes, and a full disk has been reported already
        file.close()


class Rows:
    """One format's view of one file."""

    file: File

    def __len__(self) -> int:
        raise NotImplementedError

    def rows(self, indices: Sequence[int]) -> list[object]:
        """The rows, with a `DataError` in the place of each that cannot be parsed."""
        raise NotImplementedError

    def line(self, index: int) -> int | None:
        """The line on which a row starts, where the format has lines."""
        return None

    def for_recipe(self, recipe: Recipe) -> Rows:
        """The same rows, as the recipe needs them."""
        return self


class TextRows(Rows):
    """The rows that `find` gives, of which only the places are held: 24 bytes a row.

    Plain UTF-8 is read in place, unless `rewritten` says that the rows are not the file's own text. As it stands,
    each row is `{"text": ...}`; the formats with a syntax replace `parse`.
    """

    def __init__(
        self, file: File, scratch: Scratch, find: FindRows = File.filled_lines, rewritten: bool = False
    ) -> None:
        in_place = not rewritten and not file.is_gzipped and file.encoding == "utf-8"
        self.file, self._scratch = file, None if in_place else scratch
        self._spans = _spans(find, file) if in_place else scratch.add(file, partial(_spans, find))

    def __len__(self) -> int:
        return len(self._spans) // 3

    def line(self, index: int) -> int:
        return self._spans[3 * index + 2]

    def raw(self, indices: Iterable[int]) -> list[bytes]:
        spans = [self._spans[3 * index : 3 * index + 2] for index in indices]
        if self._scratch:
            copy = self._scratch.view(self.file)
            return [bytes(copy[start : start + size]) for start, size in spans]
        pieces = []
        with open(self.file.path, "rb", buffering=0) as source:
            for start, size in spans:
                source.seek(start)
                pieces.append(source.read(size))
        self.file.check()
        return pieces

    def rows(self, indices: Sequence[int]) -> list[object]:
        rows: list[object] = []
        for line, data in zip(map(self.line, indices), self.raw(indices)):
            try:
                rows.append(self.parse(decode(data, line), line))
            except DataError as error:
                rows.append(error)
        return rows

    def parse(self, text: str, line: int) -> object:
        return Row(text=text.rstrip("\r\n"))


def _spans(find: FindRows, file: File, copy: IO[bytes] | None = None) -> array[int]:
    """Each row's first byte, its size and its line. With a `copy`, the rows are written there and found there."""
    spans, written = array("q"), 0
    for offset, line, text in find(file):
        data = encode(text)
        spans.extend((written if copy else offset, len(data), line))
        if copy:
            written += copy.write(data)
    return spans
