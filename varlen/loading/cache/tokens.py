"""Tokenizing a text once: `Recorder` keeps what measuring reads, and `TokenStore` serves it to the epochs.

A record is found by a digest of the value that it was read from, and not by the sample's index. So a value that has
changed finds nothing, and is tokenized.
"""

from __future__ import annotations

import contextlib
import struct
import warnings
import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from varlen.kinds import Kind
from varlen.layout.columns import Column
from varlen.layout.marks import UNMARKED, Marks
from varlen.loading.cache import records
from varlen.loading.cache.records import Layout, Record
from varlen.loading.cache.token_files import ENTRY, Records, TokenFile

_DIGEST = np.dtype([("key", "<u8"), ("seed", "<u4"), ("rest", "V8")])
_ARRAYS = frozenset({np.ndarray})
_NO_DIGEST = bytes(_DIGEST.itemsize)


def _digests(kind: Kind, values: Sequence[object]) -> list[bytes | None]:
    salt = f"{kind.field.name}\0".encode()
    # Ids that are split are held for a whole epoch: as a list they would fill the memory, and from a file they do not.
    ids_over = kind.field.length.max if kind.field.length.splits else None
    return [records.digest(value, salt, ids_over) for value in values]


class Recorder:
    """Reads as each field's kind does, and makes a record of each text in `fields`."""

    def __init__(self, fields: frozenset[str]) -> None:
        self.fields = fields
        self._records: dict[bytes, bytes] = {}
        self._layouts: set[str] = set()

    def read_column(self, kind: Kind, values: Sequence[object], types: set[type]) -> Column:
        column = kind.read_column(values, types)
        for at, digest in enumerate(() if types <= _ARRAYS and not kind.tokenizer else _digests(kind, values)):
            if (
                digest
                and at not in column.faults
                and (encoded := records.encode(column.values[at], column.marks_at(at)))
            ):
                self._layouts.add(encoded[0].text)
                self._records[digest] = encoded[1]
        return column

    def result(self) -> Records:
        entries, start = [], 0
        for digest, record in self._records.items():
            key, seed = struct.unpack_from("<QI", digest)
            entries.append((key, start, len(record), zlib.crc32(record, seed)))
            start += len(record)
        return Records(b"".join(self._records.values()), np.array(entries, ENTRY), frozenset(self._layouts))


class _Index:
    """The entries of several files, by key. A file that cannot be opened here is left out."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files: list[TokenFile] = []
        self.layouts: dict[bytes, Layout] = {}
        tables = [np.zeros(0, ENTRY)]
        for file in files:
            with contextlib.suppress(OSError, ValueError):
                entries, layouts = file.index()
                self.files.append(file)
                self.layouts.update((layout.tag, layout) for layout in layouts)
                tables.append(entries)
        entries = np.concatenate(tables)
        order = entries["key"].argsort()
        self.entries = entries[order]
        self.keys = np.ascontiguousarray(self.entries["key"])
        self.numbers = np.repeat(np.arange(len(self.files), dtype=np.int32), list(map(len, tables[1:])))[order]

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the keys are here, and their rows."""
        if not len(self.keys):
            return np.zeros(0, int), np.zeros(0, int)
        rows = self.keys.searchsorted(keys)
        (found,) = (self.keys.take(rows, mode="clip") == keys).nonzero()
        return found, rows[found]


class TokenStore:
    """Serves the records of some token files for `fields`. Whatever it does not have is read as usual."""

    def __init__(self, files: Sequence[TokenFile], fields: frozenset[str]) -> None:
        self.files, self.fields = tuple(files), fields
        self._warned = False

    def __reduce__(self) -> tuple[object, ...]:
        return TokenStore, (self.files, self.fields)

    @cached_property
    def _index(self) -> _Index:
        return _Index(self.files)

    def open(self) -> list[TokenFile]:
        """Open the files now, so that forked workers share them, and give those that could be."""
        return self._index.files

    def joined_with(self, others: Sequence[TokenStore]) -> TokenStore:
        return TokenStore([file for store in (self, *others) for file in store.files], self.fields)

    def agrees_with(self, fresh: Records, complete: bool) -> bool:
        """Whether texts that were just tokenized again have the same records here. Unless `complete`, or none."""
        found, rows = self._index.find(fresh.entries["key"])
        same = np.array_equal(self._index.entries["check"][rows], fresh.entries["check"][found])
        return same and (len(found) == len(fresh.entries) or not complete)

    def read_column(self, kind: Kind, values: Sequence[object], types: set[type]) -> Column:
        served = self._look_up(_digests(kind, values))
        if len(served) == 1:
            [(tag, found)] = served.items()
            if len(found) == len(values) and len(self._index.files) == 1:  # all of them, and in order
                ids, marks = self._index.layouts[tag].decode(list(found.values()))
                return Column(ids, list(map(len, ids)), marks)
        return self._merged(kind, values, served) if served else kind.read_column(values, types)

    def _merged(self, kind: Kind, values: Sequence[object], served: dict[bytes, dict[int, Record]]) -> Column:
        """A column of the records that were found, with the other values read now."""
        missing = sorted(set(range(len(values))).difference(*served.values()))
        rest = [values[at] for at in missing]
        column = kind.read_column(rest, set(map(type, rest))) if rest else Column([], [])
        column = column.spread(missing, len(values), {})
        ids_by_place = list(column.values)
        marks: list[Marks] = column.marks or [UNMARKED] * len(values)
        for tag, found in served.items():
            for at, ids, own in zip(found, *self._index.layouts[tag].decode(list(found.values()))):
                ids_by_place[at], column.lengths[at], marks[at] = ids, len(ids), own
        return Column(ids_by_place, column.lengths, marks, column.faults)

    def _look_up(self, digests: list[bytes | None]) -> dict[bytes, dict[int, Record]]:
        """The sound records of these digests: by the tag of their layout, and then by their place in the list."""
        index = self._index
        wanted = np.frombuffer(b"".join([digest or _NO_DIGEST for digest in digests]), _DIGEST)
        found, rows = index.find(wanted["key"])
        served: dict[bytes, dict[int, Record]] = {}
        numbers = index.numbers[rows]
        for number in set(numbers.tolist()):
            file, own = index.files[number], numbers == number
            _, starts, sizes, checks = zip(*index.entries[rows[own]].tolist())
            places = found[own]
            for at, record, seed, check in zip(
                places.tolist(), file.read(starts, sizes), wanted["seed"][places].tolist(), checks
            ):
                tag = bytes(record[:8])
                if zlib.crc32(record, seed) == check and tag in index.layouts:
                    served.setdefault(tag, {})[at] = record
                else:
                    self._report_damage(file)
        return served

    def _report_damage(self, file: TokenFile) -> None:
        if self._warned:
            return
        self._warned = True
        warnings.warn(f"the token cache {file.path} is damaged; its texts are tokenized again", stacklevel=2)
        if not file.temporary:
            with contextlib.suppress(OSError):
                file.path.unlink()  # so that the next run writes it again
