"""Finding a table's records, its delimiter and its header."""

from __future__ import annotations

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from varlen._util import limits
from varlen.io.tables.cells import number
from varlen.io.tables.rows import DataError, fold
from varlen.io.tables.text import numbered_lines

_LOOK = 60  # records that are enough to tell the layout


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    spaced: bool = False  # a space follows each delimiter

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.spaced, strict=True)

    def split(self, record: str) -> list[str]:
        if '"' in record or self.spaced:
            if len(record) > csv.field_size_limit():
                csv.field_size_limit(len(record))
            try:
                return next(self.reader([record]))
            except csv.Error as error:
                if self.delimiter != "\t":  # many tab-separated files know no quoting: their quotes are text
                    raise DataError(
                        f"the quotes of this row do not pair up ({error}). "
                        'Put the whole cell in quotes, and write a quote inside it as ""'
                    ) from None
        return record.rstrip("\r\n").split(self.delimiter)

    def records(self, chunks: Iterable[bytes]) -> Iterator[tuple[int, int, bytes]]:
        """Each record's offset, first line and bytes. A quoted cell may span lines.

        A line whose quotes lead to no proper record is a record by itself, so it spoils no other.
        """
        gap, delimiter = b" *" * self.spaced, re.escape(self.delimiter.encode())
        inside = rb'[^"]*(?:""[^"]*)*'
        cell = rb'%s(?:"%s"|[^"%s%s][^%s]*|)' % (gap, inside, delimiter, b" " * self.spaced, delimiter)
        last = rb'(?:%s%s)*%s"%s' % (cell, delimiter, gap, inside)
        opens = re.compile(last).fullmatch
        stays_open = re.compile(rb'%s(?:"%s%s)?' % (inside, delimiter, last)).fullmatch
        closes = re.compile(rb'%s"(?:%s%s)*[\r\n]*' % (inside, delimiter, cell)).fullmatch
        lines, again = numbered_lines(chunks), collections.deque[tuple[int, int, bytes]]()
        limit = limits.LINE_BYTES.value
        while first := again.popleft() if again else next(lines, None):
            taken, size = [first], len(first[2])
            is_open = b'"' in first[2] and opens(first[2])
            while is_open and (following := again.popleft() if again else next(lines, None)):
                taken.append(following)
                size += len(following[2]) + 100  # with what it costs to hold a line
                if size > limit:
                    raise DataError(limits.LINE_BYTES.refusal("the quoted cell that opens here"), first[1])
                is_open = stays_open(following[2])
            if len(taken) > 1 and not is_open and closes(taken[-1][2]):
                yield first[0], first[1], b"".join(line for _, _, line in taken)
            else:
                again.extendleft(reversed(taken[1:]))
                yield first


def find_header(head: bytes, delimiters: str, keys: set[str]) -> tuple[Dialect, int]:
    """The dialect, and the header's line. The delimiter is the one that gives most rows one width."""
    if told := re.match(rb'(?:\xef\xbb\xbf)?"?sep=([,;|\t])', head):
        delimiters = told[1].decode()
    tables = {delimiter: _first_rows(head, Dialect(delimiter)) for delimiter in delimiters}
    spaced = {delimiter: _first_rows(head, Dialect(delimiter, spaced=True)) for delimiter in delimiters}
    delimiter = max(delimiters, key=lambda d: max(_regularity(tables[d]), _regularity(spaced[d])))
    if not _regularity(spaced[delimiter])[0]:
        delimiter = delimiters[0]
    rows = {line: cells for line, cells in spaced[delimiter].items() if not (told and line == 1)}
    if not rows:
        raise DataError("the file has no header. Start it with a row of column names")
    line = _header_line(rows, keys)
    names = tables[delimiter].get(line, [])[1:]
    return Dialect(
        delimiter, bool(names) and all(name[:1] == " " for name in names) and _is_spaced(tables[delimiter], line)
    ), line


def _is_spaced(rows: dict[int, list[str]], header: int) -> bool:
    cells = [cell for line, row in rows.items() if line > header for cell in row[1:] if cell]
    return all(cell[0] == " " for cell in cells) or any(cell[:2] == ' "' for cell in cells)


def _first_rows(head: bytes, dialect: Dialect) -> dict[int, list[str]]:
    rows = {}
    for _, line, record in itertools.islice(dialect.records([head]), _LOOK):
        try:
            cells = dialect.split(record.decode(errors="replace"))
        except DataError:
            continue
        if any(cell.strip() for cell in cells):
            rows[line] = cells
    return rows


def _usual_width(rows: dict[int, list[str]]) -> int:
    widths = [len(cells) for cells in rows.values()]
    return max(set(widths), key=lambda width: (widths.count(width), width), default=1)


def _regularity(rows: dict[int, list[str]]) -> tuple[int, int]:
    """How many rows have the commonest width over 1, and that width; zeros if the table has one column."""
    wide = {line: cells for line, cells in rows.items() if len(cells) > 1}
    width = _usual_width(wide)
    ends = list(rows)[len(rows) // 2 :]
    if 2 * sum(line in wide for line in ends) <= len(ends) and next(iter(rows), None) not in wide:
        return 0, 0
    return sum(len(cells) == width for cells in wide.values()), width


def _header_line(rows: dict[int, list[str]], keys: set[str]) -> int:
    """The row that names most of the recipe's keys; failing that, the first that is not a title.

    Titles and export details fill a row from the left, and stop short of the table's last column.
    """
    named = max(rows, key=lambda line: len(keys & {fold(cell) for cell in rows[line]}))
    if keys & {fold(cell) for cell in rows[named]}:
        return named
    reach = {line: max(i for i, cell in enumerate(cells) if cell.strip()) for line, cells in rows.items()}
    width = _usual_width(dict(list(rows.items())[len(rows) // 2 :]))
    last = max(reach[line] for line, cells in rows.items() if len(cells) == width)
    for line, cells in rows.items():
        start = cells[0].strip()
        heading = last == 0 and " " in start and line + 1 not in rows
        if reach[line] >= last and not heading and not start.endswith(":") and not start.startswith("# "):
            if all(number(cell) is None for cell in cells):
                return line
            break
    # A row with numbers is data, so the header above it is short of names.
    return max((above for above in rows if above < line), key=reach.__getitem__, default=line)
