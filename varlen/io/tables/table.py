"""CSV, TSV and other delimited tables."""

from __future__ import annotations

import collections
import contextlib
import copy
import csv
from collections.abc import Sequence

from varlen.errors import DataError
from varlen.io.files import File, decode, encode
from varlen.io.tables.cells import CellReader, infer_reader, readers_for
from varlen.io.tables.dialect import find_layout
from varlen.io.tables.rows import ReadOptions, Row
from varlen.io.tables.storage import Scratch, TextRows
from varlen.recipe.schema import Recipe

_SAMPLE = 500  # rows, spread over all the files, from which the columns' types are told


class TableRows(TextRows):
    """`infer_columns` gives each column a reader, and `for_recipe` those that a recipe needs."""

    inferred: dict[str, CellReader]
    readers: dict[str, CellReader]

    def __init__(self, file: File, scratch: Scratch, delimiters: str, options: ReadOptions) -> None:
        self.dialect, header = find_layout(file, delimiters, options)
        self._header, self.names = header, list(header.cells if header and not options.columns else options.columns)
        if header and "\0" in decode(encode(header.text), header.line):
            raise DataError("this is not text in UTF-8 or UTF-16. Save the table as CSV UTF-8", header.line)
        if twice := [name for name, count in collections.Counter(self.names).items() if name and count > 1]:
            raise DataError(
                f"the header has two columns named {twice[0]!r}. Rename one; or, if this row is data, "
                "name the columns with columns= (--columns)",
                self.dialect.above,
            )
        super().__init__(file, scratch, self.dialect.rows)

    def for_recipe(self, recipe: Recipe) -> TableRows:
        typed = copy.copy(self)
        typed.readers = readers_for(recipe, self.inferred)
        return typed

    def cells(self, text: str, line: int) -> list[str]:
        dialect, width = self.dialect, len(self.names)
        try:
            is_plain = '"' not in text and not dialect.spaced
            cells = text.rstrip("\r\n").split(dialect.delimiter) if is_plain else next(dialect.reader([text]))
        except csv.Error as error:
            remedy = 'Put the whole cell in quotes, and write a quote inside it as ""'
            raise DataError(f"the quotes of this row do not pair up ({error}). {remedy}", line) from None
        if self._header and len(cells) > 1 and cells == self._header.cells:
            remedy = "Remove the line, or pass the files as a list"
            raise DataError(f"this row repeats the header, as where files were joined. {remedy}", line)
        if any(map(str.strip, cells[width:])):
            named = f"the header on line {self._header.line} has" if self._header else "columns= names"
            remedy = f"Put quotes around a cell that holds {dialect.delimiter!r}"
            raise DataError(f"the row has {len(cells)} cells, but {named} {width}. {remedy}", line)
        return cells

    def parse(self, text: str, line: int) -> Row:
        row = Row()
        for name, cell in zip(self.names, self.cells(text, line)):
            try:
                if name:
                    row[name] = self.readers[name].read(cell)
            except DataError as error:
                raise DataError(f"column {name!r}: {error.cause}", line) from None
        return row


def infer_columns(tables: Sequence[TableRows]) -> None:
    """Tell each column's type from all the tables together, so that a cell means the same in every one."""
    step = sum(map(len, tables)) // _SAMPLE + 1
    cells: dict[str, list[str]] = {name: [] for table in tables for name in table.names}
    for table in tables:
        for record in table.raw(range(0, len(table), step)):
            with contextlib.suppress(DataError):  # it is reported when the row is read
                for name, cell in zip(table.names, table.cells(decode(record, 0), 0)):
                    cells[name].append(cell)
    readers = {
        delimiter: {name: infer_reader(column, delimiter) for name, column in cells.items()}
        for delimiter in {table.dialect.delimiter for table in tables}
    }
    for table in tables:
        table.readers = table.inferred = readers[table.dialect.delimiter]
