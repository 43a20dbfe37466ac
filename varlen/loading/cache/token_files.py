"""A file of records: three arrays in NumPy's format, one after another, as `np.save` writes them to an open file.

They are the records' bytes, an index with an entry for each record, and a JSON header.
"""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import uuid
import weakref
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from varlen._util.files import write_atomically
from varlen.loading.cache.records import Decoder, Record, decoder

VERSION = 1
ENTRY = np.dtype(
    [("key", "<u8"), ("start", "<i8"), ("size", "<u4"), ("ids", "<u4"), ("layout", "<u4"), ("check", "<u4")]
)
"""A record's key, its place, its count of ids, its layout's CRC-32, and a CRC-32 of it and of the last two."""
_LOADED_UNDER = 32 << 20  # the bytes of records that are all kept in memory. More are read from their files each time


class Records(NamedTuple):
    """Records end to end, with an entry for each whose `start` counts from the first."""

    data: bytes
    entries: np.ndarray
    layouts: set[str]


class TokenFile:
    """`name` is written into the file, so that another file at the same path is not taken for it."""

    def __init__(self, path: Path | str, name: str, temporary: bool = False) -> None:
        self.path, self.name, self.temporary = Path(path), name, temporary


def write_tokens(chunks: Iterator[Records], path: Path | None) -> TokenFile | None:
    """Write records as they come: to `path`, whole or not at all, or to a temporary file. None if there are none."""
    if (first := next(chunks, None)) is None:
        return None
    made = TokenFile(path, path.name) if path else _temporary_file()
    index, layouts, size = [], set[str](), 0
    with write_atomically(path) if path else open(made.path, "wb") as file:
        _write_header(file, np.dtype(np.uint8), 0)
        for records in chain([first], chunks):
            records.entries["start"] += file.tell()
            size += file.write(records.data)
            index.append(records.entries)
            layouts |= records.layouts
        _write_header(file, ENTRY, sum(map(len, index)))
        file.writelines(entries.tobytes() for entries in index)
        header = {"version": VERSION, "name": made.name, "layouts": sorted(layouts)}
        np.save(file, np.frombuffer(json.dumps(header).encode(), np.uint8))
        file.seek(0)
        _write_header(file, np.dtype(np.uint8), size)  # NumPy has left room for the size to grow
    return made


def _write_header(file: IO[bytes], dtype: np.dtype, size: int) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": (size,)}
    np.lib.format.write_array_header_1_0(file, header)


def _temporary_file() -> TokenFile:
    """An empty file that lasts as long as the result.

    Under Linux it has no name, so not even a killed process leaves it behind. Others reach it through `/proc`.
    """
    descriptor, path = tempfile.mkstemp(prefix="varlen-tokens-")
    owner = os.getpid()
    if nameless := os.path.isdir(f"/proc/{owner}/fd"):
        os.unlink(path)

    def remove() -> None:
        os.close(descriptor)
        if not nameless and os.getpid() == owner:  # a forked worker leaves it to its parent
            with contextlib.suppress(OSError):
                os.unlink(path)

    made = TokenFile(f"/proc/{owner}/fd/{descriptor}" if nameless else path, uuid.uuid4().hex, temporary=True)
    weakref.finalize(made, remove)
    return made


class TokenIndex:
    """Several token files, open and end to end. One that is missing or damaged is left out of `files`.

    They stay open, so the entries stay true if one is replaced. None is mapped: a map of a file that is cut short kills
    the process.
    """

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files: list[TokenFile] = []
        self.decoders: dict[int, Decoder] = {}  # by their layout's CRC-32
        self._opened: list[IO[bytes]] = []
        self._firsts, tables = [0], [np.zeros(0, ENTRY)]
        for file in filter(lambda file: os.path.isfile(file.path), files):
            with contextlib.suppress(Exception):  # NumPy's parser has several errors of its own for a damaged header
                tables.append(self._add(file))
        self.entries = tables[1] if len(tables) == 2 else np.concatenate(tables)
        tables.clear()
        self._order = self.entries["key"].argsort()
        self._keys = self.entries["key"][self._order]
        self.loaded: memoryview | None = None
        if self._firsts[-1] < _LOADED_UNDER:
            self.loaded = memoryview(b"".join(map(self._read, self._firsts, np.diff(self._firsts).tolist())))

    def _add(self, file: TokenFile) -> np.ndarray:
        weakref.finalize(self, (opened := open(file.path, "rb")).close)  # noqa: SIM115
        np.lib.format.read_magic(opened)
        (size,), _, _ = np.lib.format.read_array_header_1_0(opened)
        end = opened.seek(size, os.SEEK_CUR)
        entries, header = np.load(opened), json.loads(np.load(opened).tobytes())
        decoders = {zlib.crc32(layout.encode()): decoder(layout) for layout in header["layouts"]}
        is_sound = (entries["start"] >= 0) & (entries["start"] + entries["size"] <= end)
        is_sound &= np.isin(entries["layout"], list(decoders))
        if (header["version"], header["name"], entries.dtype) != (VERSION, file.name, ENTRY) or not is_sound.all():
            raise ValueError("it is another file, or its index is damaged")
        entries["start"] += self._firsts[-1]
        self.files.append(file)
        self.decoders |= decoders
        self._opened.append(opened)
        self._firsts.append(self._firsts[-1] + end)
        return entries

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the keys are here, and their rows in `entries`."""
        rows = self._keys.searchsorted(keys)
        found = np.flatnonzero(rows < self._keys.searchsorted(keys, "right"))
        return found, self._order[rows[found]]

    def records(self, entries: np.ndarray) -> list[Record]:
        """They are short if their file now is."""
        starts, sizes = entries["start"].tolist(), entries["size"].tolist()
        if loaded := self.loaded:
            return [loaded[start : start + size] for start, size in zip(starts, sizes)]
        return list(map(self._read, starts, sizes))

    def file_at(self, start: int) -> int:
        """The number of the file that has this byte."""
        return bisect_right(self._firsts, start) - 1

    def _read(self, start: int, size: int) -> bytes:
        number = self.file_at(start)
        file, start = self._opened[number], start - self._firsts[number]
        if hasattr(os, "pread"):  # forked workers share the file's position
            return os.pread(file.fileno(), size, start)
        file.seek(start)
        return file.read(size)
