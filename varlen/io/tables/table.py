"""CSV, TSV and other delimited tables."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from varlen.errors import DataError
from varlen.io.tables.cells import CellReader, infer_reader
from varlen.io.tables.header import find_layout
from varlen.io.tables.needs import Need
from varlen.io.tables.rows import ReadOptions, Row, fold
from varlen.io.tables.storage import Storage
from varlen.io.tables.text import RowSpan, TextRows, decode

_FENCE = b"```"  # around a table that was copied from Markdown
_SAMPLE = 500  # rows, spread over all the files, from which the columns' types are told


class TableRows(TextRows):
    """Its cells are text until `infer_columns` has given each column a reader."""

    def __init__(self, storage: Storage, head: bytes, delimiters: str, options: ReadOptions) -> None:
        self.dialect, self._header_line = find_layout(head, delimiters, options)
        self._named = options.columns is not None
        self.names = list(options.columns or ())
        self._readers: dict[str, CellReader] = {}
        self._inferred: dict[str, CellReader] = {}
        super().__init__(storage, self._scan(storage))

    def _scan(self, storage: Storage) -> Iterator[RowSpan]:
        dialect, header, is_fenced = self.dialect, None, False
        blank = b' \t\r\n"' + dialect.delimiter.encode()
        evidence: set[bool | None] = set()
        for offset, line, record in dialect.records(storage.scan()):
            if line < self._header_line:
                is_fenced = is_fenced or record.startswith(_FENCE)
                continue
            if is_fenced and record.rstrip() == _FENCE:
                continue
            if dialect.may_lack_quoting and b'"' in record and True not in evidence:
                evidence.add(line == self._header_line or dialect.quoting_evidence(record))
            if line == self._header_line:
                self.names = self.names or self._read_names(decode(record, line), line)
                header = record.rstrip() if len(self.names) > 1 else None
            # The header comes again where files were joined.
            elif (record.strip(blank) or self._is_quoted_text(record)) and record.rstrip() != header:
                yield RowSpan(offset, offset + len(record), line)
        if False in evidence and True not in evidence:
            self.dialect = dataclasses.replace(dialect, quoting=False)

    def _is_quoted_text(self, record: bytes) -> bool:
        """Whether a record of quotes alone is a row. Writers quote the empty cell of a table with one column."""
        return b'"""' in record or (len(self.names) == 1 and record.strip() == b'""')

    def _read_names(self, record: str, line: int) -> list[str]:
        if "\0" in record:
            raise DataError("this is not text in UTF-8 or UTF-16. Save the table as CSV UTF-8", line)
        names = [name.strip() for name in self._split(record, line)]
        for name, count in collections.Counter(filter(None, names)).items():
            if count > 1:
                raise DataError(
                    f"the header has two columns named {name!r}. Rename one; or, if this row is data, "
                    "name the columns with columns= (--columns)",
                    line,
                )
        return names

    def sample(self, step: int) -> Iterator[list[str]]:
        """The cells of every `step`-th row that can be split."""
        for record in self.raw(range(0, len(self), step)):
            try:
                yield self.dialect.split(decode(record, 0))
            except DataError:
                continue  # it is reported when the row is read

    def use_readers(self, readers: Mapping[str, CellReader]) -> None:
        """Read each column with the reader under its name."""
        self._readers = self._inferred = {name: readers[name] for name in self.names if name}

    def typed_by(self, needs: Mapping[str, Need]) -> TableRows:
        typed = copy.copy(self)
        typed._readers = {name: reader.meeting(needs.get(fold(name))) for name, reader in self._inferred.items()}
        return typed

    def _split(self, record: str, line: int) -> list[str]:
        try:
            return self.dialect.split(record)
        except DataError as error:
            raise DataError(error.cause, line) from None

    def parse(self, text: str, line: int) -> Row:
        values, width = self._split(text, line), len(self.names)
        if len(values) > width and any(map(str.strip, values[width:])):
            named = "columns= names" if self._named else f"the header on line {self._header_line} has"
            raise DataError(
                f"the row has {len(values)} cells, but {named} {width}. "
                f"Put quotes around a cell that holds {self.dialect.delimiter!r}",
                line,
            )
        row = Row()
        for name, cell in zip(self.names, values):
            try:
                if name:
                    row[name] = self._readers[name].read(cell)
            except DataError as error:
                raise DataError(f"column {name!r}: {error.cause}", line) from None
        return row


def infer_columns(tables: Sequence[TableRows]) -> None:
    """Tell each column's type from all the tables together, so that a cell means the same in every one."""
    step = sum(map(len, tables)) // _SAMPLE + 1
    cells: dict[str, list[str]] = {name: [] for table in tables for name in table.names}
    for table in tables:
        for row in table.sample(step):
            for name, cell in zip(table.names, row):
                cells[name].append(cell)
    readers = {
        delimiter: {name: infer_reader(column, delimiter) for name, column in cells.items()}
        for delimiter in {table.dialect.delimiter for table in tables}
    }
    for table in tables:
        table.use_readers(readers[table.dialect.delimiter])
