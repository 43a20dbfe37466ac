"""CSV and TSV."""

from __future__ import annotations

import copy
from collections.abc import Iterator

from varlen.io.tables import cells
from varlen.io.tables.header import find_header
from varlen.io.tables.rows import DataError, Row, fold
from varlen.io.tables.storage import Storage
from varlen.io.tables.text import Span, TextRows, decode
from varlen.recipe.schema import Recipe

_SAMPLE = 500  # rows, spread over the whole file, from which the columns' types are told


class TableRows(TextRows):
    def __init__(self, storage: Storage, head: bytes, delimiters: str, recipe: Recipe | None) -> None:
        fields = recipe.fields.values() if recipe else ()
        keys = {fold(str(key)) for field in fields for key in cells.keys_of(field)}
        self._dialect, self.header_line = find_header(head, delimiters, keys)
        self._names: list[str] = []
        super().__init__(storage, self._scan(storage))
        sample = list(self._sample())
        self._columns = {
            name: (i, cells.infer([row[i] for row in sample if i < len(row)], self._dialect.delimiter))
            for i, name in enumerate(self._names)
            if name
        }

    def _scan(self, storage: Storage) -> Iterator[Span]:
        blank = b' \t\r\n"' + self._dialect.delimiter.encode()
        for offset, line, record in self._dialect.records(storage.scan()):
            if line == self.header_line:
                self._names = self._read_names(decode(record, line), line)
            elif line > self.header_line and (record.strip(blank) or b'"""' in record):
                yield offset, offset + len(record), line

    def _read_names(self, record: str, line: int) -> list[str]:
        if "\0" in record:
            raise DataError("this is not text in UTF-8 or UTF-16. Save the table as CSV UTF-8", line)
        names = [name.strip() for name in self._split(record, line)]
        seen = set()
        for name in filter(None, names):
            if name in seen:
                raise DataError(f"the header has two columns named {name!r}. Rename one", line)
            seen.add(name)
        return names

    def _sample(self) -> Iterator[list[str]]:
        for index in range(0, len(self), len(self) // _SAMPLE + 1):
            try:
                yield self._dialect.split(self.text(index))
            except DataError:
                continue  # it is reported when the row is read

    def _split(self, record: str, line: int) -> list[str]:
        try:
            return self._dialect.split(record)
        except DataError as error:
            raise DataError(error.cause, line) from None

    def typed_by(self, recipe: Recipe) -> TableRows:
        typed = copy.copy(self)
        typed._columns = {
            name: (i, cells.typed_by(recipe, name, column)) for name, (i, column) in self._columns.items()
        }
        return typed

    def parse(self, text: str, line: int) -> Row:
        values = self._split(text, line)
        if len(values) > len(self._names) and any(map(str.strip, values[len(self._names) :])):
            raise DataError(
                f"the row has {len(values)} cells, but the header on line {self.header_line} has "
                f"{len(self._names)}. Put quotes around a cell that holds {self._dialect.delimiter!r}",
                line,
            )
        row = Row()
        for name, (i, column) in self._columns.items():
            if i < len(values):
                try:
                    row[name] = column.read(values[i])
                except DataError as error:
                    raise DataError(f"column {name!r}: {error.cause}", line) from None
        return row
