"""Finding a table's delimiter and its header, and noticing that it has none."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from varlen.errors import DataError, brief
from varlen.io.tables.cells import number
from varlen.io.tables.records import Dialect
from varlen.io.tables.rows import ReadOptions, fold

_LOOK = 60  # records that are enough to tell the layout
_FILE_NAME = re.compile(r".*[^\s.]\.(?:[a-z]{2,4}|mp3|m4a|nii\.gz)", re.IGNORECASE).fullmatch

Sample = dict[int, list[str]]
"""The cells of the first records that are not blank, by their line."""


class TableLayout(NamedTuple):
    dialect: Dialect
    header_line: int  # rows start below it; 0 where there is nothing above them


def find_layout(head: bytes, delimiters: str, options: ReadOptions) -> TableLayout:
    """The delimiter is the one that gives most rows one width."""
    if told := re.match(rb'(?:\xef\xbb\xbf)?"?sep=([,;|\t])', head):
        delimiters = told[1].decode()
    tables = {delimiter: _first_rows(head, Dialect(delimiter), bool(told)) for delimiter in delimiters}
    if options.columns:
        return _named_layout(tables, options.columns, int(bool(told)))
    spaced = {delimiter: _first_rows(head, Dialect(delimiter, spaced=True), bool(told)) for delimiter in delimiters}

    def rank(delimiter: str) -> tuple[int, bool, int]:
        count, width = max(_regularity(tables[delimiter]), _regularity(spaced[delimiter]))
        return count, not _is_punctuation(tables[delimiter]), width

    delimiter = max(delimiters, key=rank)
    if not _regularity(spaced[delimiter])[0] or (
        delimiter != delimiters[0] and _is_one_column(tables[delimiter], options.keys)
    ):
        delimiter = delimiters[0]
    rows = spaced[delimiter]
    if not rows:
        raise DataError("the file has no header. Start it with a row of column names")
    line = 1 if _heads_unquoted_texts(tables[delimiter], options.keys) else _header_line(rows, options.keys)
    if not options.keys & set(map(fold, rows[line])) and _is_header(rows, line) is False:
        raise _no_header(rows[line], line)
    names = tables[delimiter].get(line, [])[1:]
    is_spaced = bool(names) and all(name[:1] == " " for name in names) and _is_spaced(tables[delimiter], line)
    return TableLayout(Dialect(delimiter, is_spaced, len(rows[line])), line)


def _named_layout(tables: dict[str, Sample], columns: Sequence[str], above: int) -> TableLayout:
    """The layout of a table whose columns the caller has named. A first row of just these names is a header."""

    def rank(delimiter: str) -> tuple[int, bool]:
        rows = tables[delimiter]
        return sum(len(cells) == len(columns) for cells in rows.values()), not _is_punctuation(rows)

    delimiter = max(tables, key=rank)
    rows = tables[delimiter]
    if rows and not rank(delimiter)[0]:
        width = max((_regularity(each) for each in tables.values()), key=lambda found: found[0])[1] or 1
        raise DataError(f"columns= (--columns) has {len(columns)} names, and the rows have {width} cells. Name each")
    for line, cells in itertools.islice(rows.items(), 1):
        if list(map(fold, cells)) == list(map(fold, columns)):
            above = line
    dialect = Dialect(delimiter, width=len(columns))
    return TableLayout(dataclasses.replace(dialect, spaced=delimiter != "\t" and _is_punctuation(rows, 1.0)), above)


def _no_header(cells: list[str], line: int) -> DataError:
    names = [f"column_{at + 1}" for at in range(len(cells))]
    return DataError(
        f"the first row, {brief(cells, 100)}, looks like data, so the table has no header. Name its "
        f"{len(cells)} columns with columns={brief(names, 100)} (--columns {','.join(names[:8])}), "
        "or add a row of names. If that row is the header, give its own names",
        line,
    )


def _first_rows(head: bytes, dialect: Dialect, skip_first: bool) -> Sample:
    rows = {}
    for _, line, record in itertools.islice(dialect.records([head]), skip_first, _LOOK):
        try:
            cells = dialect.split(record.decode(errors="replace"))
        except DataError:
            continue
        if any(cell.strip() for cell in cells):
            rows[line] = cells
    return rows


def _is_punctuation(rows: Sample, share: float = 0.5) -> bool:
    """Whether a space follows the delimiter, as it does a comma in a sentence."""
    cells = [cell for row in rows.values() for cell in row[1:] if cell]
    return bool(cells) and sum(cell[0] == " " for cell in cells) >= share * len(cells)


def _is_spaced(rows: Sample, header: int) -> bool:
    cells = [cell for line, row in rows.items() if line > header for cell in row[1:] if cell]
    return sum(cell[0] == " " for cell in cells) >= len(cells) / 2 or any(cell[:2] == ' "' for cell in cells)


def _usual_width(rows: Sample) -> int:
    widths = [len(cells) for cells in rows.values()]
    return max(set(widths), key=lambda width: (widths.count(width), width), default=1)


def _regularity(rows: Sample) -> tuple[int, int]:
    """How many rows have the commonest width over 1, and that width; zeros if the table has one column."""
    wide = {line: cells for line, cells in rows.items() if len(cells) > 1}
    width = _usual_width(wide)
    ends = list(rows)[len(rows) // 2 :]
    if 2 * sum(line in wide for line in ends) <= len(ends) and next(iter(rows), None) not in wide:
        return 0, 0
    return sum(len(cells) == width for cells in wide.values()), width


def _is_one_column(rows: Sample, keys: frozenset[str]) -> bool:
    """Whether a lone name heads texts that hold the delimiter, rather than a title standing above a header."""
    wide = next((line for line, cells in rows.items() if len(cells) > 1), None)
    if wide is None or wide - 1 not in rows or keys & set(map(fold, rows[wide])):
        return False
    if keys & {fold(cells[0]) for line, cells in rows.items() if line < wide}:
        return True
    name = rows[wide - 1][0].strip()
    return not _is_header(rows, _header_line(rows, keys)) and (" " not in name or _is_punctuation(rows))


def _heads_unquoted_texts(rows: Sample, keys: frozenset[str]) -> bool:
    """Whether the first line is one word over texts with commas, so that no row below it is the header."""
    first = rows.get(1, [])
    return len(first) == 1 and first[0].strip().isidentifier() and _is_punctuation(rows) and _is_one_column(rows, keys)


def _header_line(rows: Sample, keys: frozenset[str]) -> int:
    """The row that names most of the recipe's keys; failing that, the first that is not a title.

    Titles and export details fill a row from the left, and stop short of the table's last column.
    """
    named = max(rows, key=lambda line: len(keys & {fold(cell) for cell in rows[line]}))
    # Below a row that is as wide, one cell that happens to equal a key is data.
    matches = len(keys & {fold(cell) for cell in rows[named]})
    above = [cells for line, cells in rows.items() if line < named]
    if matches > 1 or (matches and (len(above) < 6 or len(above[-1]) != len(rows[named]))):
        return named
    reach = {line: max(i for i, cell in enumerate(cells) if cell.strip()) for line, cells in rows.items()}
    width = _usual_width(dict(list(rows.items())[len(rows) // 2 :]))
    last = max(reach[line] for line, cells in rows.items() if len(cells) == width)
    for line, cells in rows.items():
        start = cells[0].strip()
        heading = last == 0 and " " in start and line + 1 not in rows
        if reach[line] >= last and not heading and not start.endswith(":") and not start.startswith("# "):
            if all(number(cell) is None for cell in cells):
                return line + _groups_the_next(rows, line)
            break
    # A row with numbers is data, so the header above it is short of names.
    return max((above for above in rows if above < line), key=reach.__getitem__, default=line)


def _groups_the_next(rows: Sample, line: int) -> bool:
    """Whether the row only names groups of columns, as merged cells do, and the header is below it."""
    gaps = not all(map(str.strip, rows[line][1:-1]))
    return gaps and line + 1 in rows and all(map(str.strip, rows[line + 1])) and bool(_is_header(rows, line + 1))


def _is_header(rows: Sample, line: int) -> bool | None:
    """Whether the row is a header, by the cell that tells it most surely. None if no cell tells."""
    first = [cell.strip() for cell in rows[line]]
    below = [cells for other, cells in rows.items() if other > line and cells != rows[line]]
    numbers = [int(cell) for cell in first if cell.isdecimal() and len(cell) < 5]
    if len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        counted = numbers[0] == 0 and len(numbers) >= len(first) - 1
        if counted or numbers[0] > 1800:  # pandas' default names, or years
            return True
    votes = [
        _stands_out(name, [cells[at].strip() for cells in below if at < len(cells) and cells[at].strip()])
        for at, name in enumerate(first)
        if name
    ]
    strongest = max(votes, key=abs, default=0)
    return strongest > 0 if strongest else None


def _look(cell: str) -> str:
    """What sets a value apart from a column's name. It is empty for a cell that could be either."""
    if number(cell) is not None:
        return "number"
    if cell[0] + cell[-1] in ("[]", "{}"):
        return "list"
    if _FILE_NAME(cell):
        return "file"
    words = cell.split()
    if len(words) > 3 or (len(words) > 1 and re.search(r"[,;]|[.!?]$", cell)) or re.search("[。，！？]", cell):
        return "sentence"
    if all(number(word) is not None for word in words):
        return "number"
    return "code" if re.search(r"[0-9]{3}", cell) and len(words) == 1 else ""


def _stands_out(name: str, cells: list[str]) -> int:
    """How surely a cell names the column below it (above 0), or is one of its values (below 0)."""
    look, looks = _look(name), list(map(_look, cells))
    if cells and look not in looks and not {"", "sentence"} & set(looks):
        return 4  # over numbers, files, codes or lists
    if name in cells or (look not in ("", "sentence") and (look in looks or not cells)):
        return -3
    if look == "" and " " not in name and cells and looks.count("") <= len(looks) // 10:
        return 2  # one word over sentences, which a short text is too
    return -1 if look and look in looks else 0
