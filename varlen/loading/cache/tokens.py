"""Tokenizing a text once: `Recorder` keeps what measuring reads, and `TokenStore` serves it to the epochs.

A record is found by a digest of the value that it was read from, and not by the sample's index. So a value that has
changed finds nothing, and is tokenized.
"""

from __future__ import annotations

import contextlib
import struct
import warnings
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress

import numpy as np

from varlen.io.arrow import ArrowTable, RowBatch
from varlen.io.ragged import Ragged
from varlen.kinds import Kind
from varlen.layout.columns import Column
from varlen.loading.cache import records
from varlen.loading.cache.token_files import ENTRY, Records, TokenFile, TokenIndex

# A digest's first bytes are the key. The next ones seed the record's checksum, which so tells equal keys apart.
_DIGEST = np.dtype([("key", "<u8"), ("seed", "<u4"), ("rest", "V8")])
_NO_DIGEST = bytes(_DIGEST.itemsize)


def _digests(kind: Kind, values: Sequence[object]) -> list[bytes | None]:
    salt = f"{kind.field.name}\0".encode()
    return [] if isinstance(values, Ragged) else [records.digest(value, salt) for value in values]


class Recorder:
    """Reads as each field's kind does, and makes a record of each text in `fields`."""

    def __init__(self, fields: frozenset[str]) -> None:
        self.fields = fields
        self._data, self._entries, self._layouts = bytearray(), dict[bytes, tuple[int, ...]](), set[str]()

    def read_rows(self, field: str, rows: RowBatch, read: Callable[[], Column]) -> Column:
        return read()

    def read_column(self, kind: Kind, values: Sequence[object], types: set[type]) -> Column:
        column = kind.read_column(values, types)
        for at, digest in enumerate(_digests(kind, values)):
            is_new = digest and digest not in self._entries and at not in column.faults
            if digest and is_new and (encoded := records.encode(column.values[at], column.text_marks_at(at))):
                (record, layout), (key, seed) = encoded, struct.unpack_from("<QI", digest)
                ids, tag = column.lengths[at], zlib.crc32(layout.encode())
                check = zlib.crc32(record, seed ^ ids ^ tag)
                self._entries[digest] = key, len(self._data), len(record), ids, tag, check
                self._data += record
                self._layouts.add(layout)
        return column

    def result(self) -> Records:
        return Records(bytes(self._data), np.array(list(self._entries.values()), ENTRY), self._layouts)


class TokenStore:
    """Serves the records of some token files for `fields`. Whatever it does not have is read as usual."""

    def __init__(self, files: Sequence[TokenFile], fields: frozenset[str]) -> None:
        self.files, self.fields = tuple(files), fields
        self._warned = False
        self._latest: tuple[Column, np.ndarray, np.ndarray] | None = None  # `_column`'s result and its arguments
        # By table and field: for each row that was served, 1 + its record's row in the index, and the record's seed.
        self._served: weakref.WeakKeyDictionary[ArrowTable, dict[str, np.ndarray]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[object, ...]:
        return TokenStore, (self.files, self.fields)

    @cached_property
    def index(self) -> TokenIndex:
        return TokenIndex(self.files)

    def agrees_with(self, fresh: Records) -> bool:
        """Whether those of the texts that were just tokenized, and that are here, have the same records."""
        found, rows = self.index.find(fresh.entries["key"])
        return np.array_equal(self.index.entries["check"][rows], fresh.entries["check"][found])

    def read_rows(self, field: str, rows: RowBatch, read: Callable[[], Column]) -> Column:
        """The second time that a table's rows are asked for, their texts are neither fetched nor hashed."""
        by_field = self._served.get(rows.table) or self._served.setdefault(rows.table, {})
        if field not in by_field:
            by_field[field] = np.zeros((2, rows.table.size), np.uint32)
        known, seeds = by_field[field].take(rows.rows, axis=1)
        is_known = 0 < len(known) == np.count_nonzero(known)
        column = (is_known and self._column(known - 1, seeds, checked=not self.index.loaded)) or read()
        if not is_known and (latest := self._latest) and latest[0] is column:
            by_field[field][:, rows.rows] = latest[1] + 1, latest[2]
        return column

    def read_column(self, kind: Kind, values: Sequence[object], types: set[type]) -> Column:
        digests = np.frombuffer(b"".join([digest or _NO_DIGEST for digest in _digests(kind, values)]), _DIGEST)
        found, rows = self.index.find(digests["key"])
        column = self._column(rows, digests["seed"][found]) if len(found) else None
        if column is None or len(found) == len(values):
            return column or kind.read_column(values, types)
        missing = np.setdiff1d(np.arange(len(values)), found).tolist()
        rest = [values[at] for at in missing]
        both = Column.concatenate([column, kind.read_column(rest, set(map(type, rest)))])
        return both.scatter([*found.tolist(), *missing], len(values), {})

    def _column(self, rows: np.ndarray, seeds: np.ndarray, checked: bool = True) -> Column | None:
        """The records in these rows of the index. None if one is damaged."""
        index = self.index
        stored = index.records(entries := index.entries.take(rows))
        if checked:
            checks = list(map(zlib.crc32, stored, (seeds ^ entries["ids"] ^ entries["layout"]).tolist()))
            if checks != entries["check"].tolist():
                self._report_damage(index.files[index.file_at(entries["start"][entries["check"] != checks][0])])
                return None
        tags, lengths, size = entries["layout"].tolist(), entries["ids"].tolist(), records.IDS.itemsize
        marks = {tag: index.decoders[tag](list(compress(stored, map(tag.__eq__, tags)))) for tag in set(tags)}
        ids = Ragged([record[: size * count] for record, count in zip(stored, lengths)], lengths, records.IDS)
        column = Column(ids, lengths, list(map(next, map(marks.__getitem__, tags))))
        self._latest = column, rows, seeds
        return column

    def _report_damage(self, file: TokenFile) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"the token cache {file.path} is damaged; its texts are tokenized again", stacklevel=2)
            if not file.temporary:
                with contextlib.suppress(OSError):
                    file.path.unlink()  # so that the next run writes it again
