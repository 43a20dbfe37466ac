"""Token files as one table with the column `input_ids`, whose rows are views of the mapped files."""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from varlen.io.arrow.table import ArrowTable, Numbers, Take
from varlen.io.files import File
from varlen.io.ragged import Ragged

COLUMN = "input_ids"
_MOST_MAPS = os.sysconf("SC_OPEN_MAX") // 4 if hasattr(os, "sysconf") else 1024  # each holds a file descriptor


class TokenFile(NamedTuple):
    """Its `size` tokens start at byte `offset`."""

    file: File
    offset: int
    dtype: np.dtype
    size: int


class _Maps(dict[int, memoryview]):
    """Each file's tokens by its number, mapped when they are first read."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files, self._checked = files, time.monotonic()
        self._maps: dict[int, mmap.mmap] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return _Maps, (self.files,)

    def __missing__(self, number: int) -> memoryview:
        if len(self) >= _MOST_MAPS:
            self._maps.pop(self.popitem()[0], None)
        file, offset, dtype, size = self.files[number]
        file.check()
        if size:
            with file.path.open("rb") as opened:
                self._maps[number] = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        self[number] = tokens = np.frombuffer(memoryview(self._maps.get(number, b""))[offset:], dtype).data
        return tokens

    def check(self, numbers: Iterable[int]) -> None:
        """Reading the map of a file that was cut short would crash the process. Other changes show in a second."""
        if (now := time.monotonic()) > self._checked + 1:
            self._checked = now
            for number in self:
                self.files[number].file.check()
        for number in numbers:
            if (data := self._maps.get(number)) and data.size() < len(data):
                self.files[number].file.check()


class TokenTable(ArrowTable):
    """The documents of several files, end to end.

    Attributes:
        bounds: document `i` is the tokens from `bounds[i]` to `bounds[i + 1]`, counted through all the files.
    """

    can_change = True

    def __init__(self, files: Sequence[TokenFile], bounds: np.ndarray) -> None:
        self.files, self.bounds = files, bounds
        self._firsts = np.cumsum([0, *(file.size for file in files)])  # of each file's tokens
        dtypes = {file.dtype for file in files}
        self._maps, self._is_mixed = _Maps(files), len(dtypes) > 1
        self.dtype = np.result_type(*dtypes) if self._is_mixed else files[0].dtype
        self.size, self.names, self._order, self._readers = len(self.bounds) - 1, [COLUMN], None, {}

    @classmethod
    def joined(cls, tables: Sequence[TokenTable]) -> TokenTable:
        if len(tables) == 1:
            return tables[0]
        bounds, at = np.zeros(sum(table.size for table in tables) + 1, np.int64), 0
        for table in tables:
            np.add(table.bounds, bounds[at], out=bounds[at : at + table.size + 1])
            at += table.size
        return cls([file for table in tables for file in table.files], bounds)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_readers": {}}

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.bounds[1:][rows] - self.bounds[rows]

    def locate(self, rows: np.ndarray, starts: np.ndarray | int, stops: np.ndarray) -> np.ndarray:
        """For the tokens from each start to its stop in these documents: their file, and their start and stop there."""
        origins = self.bounds[rows]
        files = self._firsts[1:-1].searchsorted(origins, "right")
        origins -= self._firsts[files]
        return np.array([files, origins + starts, origins + stops])

    def read(self, spans: np.ndarray) -> Ragged:
        """What `locate` found."""
        maps, lengths = self._maps, (spans[2] - spans[1]).tolist()
        maps.check(set(spans[0].tolist()))
        if not self._is_mixed and len(maps.files) <= _MOST_MAPS:
            return Ragged(maps, lengths, self.dtype, spans=spans)  # type: ignore[arg-type]
        # Copies, since a view would keep its file open.
        parts = (np.array(maps[file][start:stop], self.dtype).data for file, start, stop in spans.T.tolist())
        return Ragged(parts, lengths, self.dtype)

    def documents(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        return self.read(self.locate(rows, 0, self.lengths(rows)))

    def _find(self, key: str, numbers: Numbers) -> Take | None:
        if key != COLUMN:
            return None
        if numbers in (Numbers.STORED, Numbers.PYTHON):
            return self.documents
        return lambda rows: [ids.astype(np.result_type(ids, np.int64)) for ids in self.documents(rows)]
