"""How a table is written: its delimiter, its quoting and its header. The `csv` module splits it."""

from __future__ import annotations

import collections
import contextlib
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import Literal, NamedTuple

from varlen._util import limits
from varlen.errors import DataError, brief
from varlen.io.files import BLANK, BOM, File, Stretch
from varlen.io.tables.cells import MISSING, number
from varlen.io.tables.rows import ReadOptions, fold

_FENCE = "```"  # around a table that was copied from Markdown
_LINE_OVERHEAD = 100  # bytes that it costs to hold a line
_MAY_LACK_QUOTING = "\t|"  # many programs that separate by these write a text's quotes as they are
_LOOK = 60  # records that are enough to tell the layout
_ABOVE = 10  # the most rows that may stand above a header that is found by its names
_MANY = 10  # so many values below a word make it a name, and not a slip in the first row
# A list, a file's name, a code such as AB-001, or the mark of a missing number.
_VALUE = re.compile(r"\[.*\]|\{.*\}|.*[^\s.]\.(?:[a-z]{2,4}|mp3|m4a)|\S*[0-9]{3}\S*|#?n/a", re.IGNORECASE | re.DOTALL)
_SENTENCE = re.compile(r"(\S+\s+){3}\S|\s.*[.!?]$|[,;]\s|[。，！？]")


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True  # whether quotes around a cell are syntax, and not part of its text
    spaced: bool = False  # a space follows each delimiter
    above: int = 0  # the rows start below this line

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), min(limits.LINE_BYTES.value, 2**31 - 1)))
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.spaced, strict=True)

    def records(self, file: File) -> Iterator[tuple[Stretch, list[str] | None]]:
        """Each record that is not empty, with its cells. A line whose quotes lead to no record has None for them."""
        taken, again, limit = list[Stretch](), collections.deque[Stretch](), limits.LINE_BYTES.value
        lines = file.lines()
        is_fenced = any([text.lstrip(BLANK).startswith(_FENCE) for _, _, text in islice(lines, self.above)])  # noqa: C419

        def feed() -> Iterator[str]:
            while line := again.popleft() if again else next(lines, None):
                if taken and line[0] - taken[0][0] + _LINE_OVERHEAD * len(taken) > limit:
                    raise DataError(limits.LINE_BYTES.refusal("the quoted cell that opens here"), taken[0][1])
                taken.append(line)
                yield line[2] if len(taken) > 1 else line[2].removeprefix(BOM)

        while True:
            try:
                for cells in self.reader(feed()):
                    text = "".join(line[2] for line in taken) if len(taken) > 1 else taken[0][2]
                    # Writers quote the empty cell of a table with one column.
                    is_filled = "".join(cells).strip(BLANK) or (len(cells) == 1 and '"' in text)
                    if is_filled and not (is_fenced and text.rstrip() == _FENCE):
                        yield (*taken[0][:2], text), cells
                    taken.clear()
                return
            except csv.Error:  # the lines behind the first are read again, so that it spoils no other
                yield taken[0], None
                again.extendleft(reversed(taken[1:]))
                taken.clear()

    def rows(self, file: File) -> Iterator[Stretch]:
        return (record for record, _ in self.records(file))


class TableRow(NamedTuple):
    line: int
    text: str
    cells: list[str]  # without the spaces around them
    is_set_off: bool  # an empty row, a comment or a fence stands just above it

    def has_key(self, keys: frozenset[str]) -> bool:
        return not keys.isdisjoint(map(fold, self.cells))

    def is_spaced(self, delimiter: str) -> bool:
        return 0 < self.text.count(delimiter) == self.text.count(delimiter + " ")


def find_layout(file: File, delimiters: str, options: ReadOptions) -> tuple[Dialect, TableRow | None]:
    """The delimiter that gives most rows one width, on a tie the earlier. With `columns=`, there may be no header."""
    told, columns = re.match(r'\ufeff?"?sep=([,;|\t])', next(file.lines())[2]), options.columns
    delimiters, above = (told[1], 1) if told else (delimiters, 0)
    dialects = [Dialect(each, options.quoted is not False, above=above) for each in delimiters]
    if options.quoted is None:
        dialects += [Dialect(each, False, above=above) for each in delimiters if each in _MAY_LACK_QUOTING]
    readings = {dialect: _first_rows(file, dialect) for dialect in dialects}

    def regularity(dialect: Dialect) -> tuple[float, bool]:
        rows = readings[dialect]
        width = len(columns) if columns else _width(rows)
        share = sum(len(row.cells) == width > 1 for row in rows) / max(len(rows), 1)
        return share, share > 0 and not all(row.is_spaced(dialect.delimiter) for row in rows)  # as in a sentence

    dialect, usual = max(dialects, key=regularity), readings[dialects[0]]
    rows = readings[dialect]
    if columns:
        if rows and len(columns) > 1 and not regularity(dialect)[0]:
            width = max(map(_width, readings.values()))
            raise DataError(f"columns= (--columns) has {len(columns)} names, and the rows have {width} cells")
        names = list(map(fold, columns))
        header = next((row for row in rows[:_ABOVE] if list(map(fold, row.cells)) == names), None)
        if header and header not in (rows[0], _below_titles(rows, dialect, frozenset(names))[0]):
            header = None  # data stands above it
    elif not (rows and usual):
        raise DataError("the file has no header. Start it with a row of column names")
    else:
        named = (at for at, row in enumerate(rows[:_ABOVE]) if options.keys <= set(map(fold, row.cells)))
        at = next(named, None) if options.keys else None
        first, table = usual[0], _below_titles(rows, dialect, options.keys) if at is None else rows[at:]
        if (
            len(first.cells) == 1
            and first.cells[0].isidentifier()
            and _names_texts(first, table, dialect, options.keys)
        ):
            dialect, table = dialects[0], usual
        elif _is_data(table, options.keys):
            raise _no_header(table[0])
        header = table[0]
    is_spaced = all(row.is_spaced(dialect.delimiter) for row in ([header] if header else rows))
    dialect = dialect._replace(spaced=is_spaced and dialect.delimiter != "\t", above=header.line if header else above)
    if options.quoted is None and dialect.delimiter in _MAY_LACK_QUOTING:
        dialect = dialect._replace(quoted=_is_quoted(file, dialect, len(header.cells if header else columns)))
    return dialect, header


def _first_rows(file: File, dialect: Dialect) -> list[TableRow]:
    rows, next_line = [], 0
    with contextlib.suppress(DataError):  # if this dialect is chosen, reading the rows reports it
        for (_, line, text), cells in islice(dialect._replace(spaced=dialect.delimiter != "\t").records(file), _LOOK):
            rows.append(TableRow(line, text, [cell.strip(BLANK) for cell in cells or [text]], line > next_line))
            next_line = 0 if text.startswith(("# ", _FENCE)) else line + len(text.splitlines())
    return rows


def _width(rows: Sequence[TableRow]) -> int:
    """The commonest number of cells in the later rows, which are below any title."""
    widths = collections.Counter(len(row.cells) for row in reversed(rows[len(rows) // 2 :]))
    return max(widths, key=widths.__getitem__, default=1)


def _is_quoted(file: File, dialect: Dialect, width: int) -> bool:
    """Among tabs or bars: the reading, with or without quotes, that gives rows of one width."""
    opens_cell = re.compile(rf'(?:^\ufeff?|\{dialect.delimiter}){" ?" if dialect.spaced else ""}"').search
    first = next((line for _, line, text in file.lines() if line >= dialect.above and opens_cell(text)), None)
    if first is None or first == dialect.above:  # the readings are equal, or the header itself is in quotes
        return first is not None

    def misfit(quoted: bool) -> int | None:
        records = dialect._replace(quoted=quoted).records(file)
        try:
            return next((line for (_, line, _), cells in records if cells is None or len(cells) != width), None)
        except DataError as error:
            return error.line

    with_quotes, without = misfit(True), misfit(False)
    if (with_quotes is None) != (without is None):
        return with_quotes is None
    which = "Both readings give" if without is None else f"Neither reading (see lines {with_quotes}, {without}) gives"
    raise DataError(
        f"a cell starts with a quote, which may be CSV quoting or part of the text. {which} rows of {width} cells. "
        "Pass quoted=True (--quoted yes) for a file from pandas, csv.writer or a spreadsheet, "
        "or quoted=False (--quoted no) to keep the quotes in the text",
        first,
    )


def _below_titles(rows: list[TableRow], dialect: Dialect, keys: frozenset[str]) -> list[TableRow]:
    """The rows from the header on: the first that is wide and no title."""
    # A spreadsheet pads a title to the table's width, and may add a column that is empty or holds a few remarks.
    width = _width(rows)
    filled = collections.Counter(at for row in rows if len(row.cells) == width for at in range(width) if row.cells[at])
    last = max((at for at, count in filled.items() if at == 1 or 2 * count > filled.most_common(1)[0][1]), default=0)
    wide = [row for row in rows if len(row.cells) > max(filled, default=0) and any(row.cells[last:])] or rows
    while wide[1:] and _is_title(wide[0], wide[1:], last, dialect, keys):
        del wide[0]
    return wide


def _no_header(row: TableRow) -> DataError:
    names = [f"column_{place + 1}" for place in range(len(row.cells))]
    return DataError(
        f"the first row, {brief(row.cells, 100)}, looks like data, so the table has no header. Name its "
        f"{len(names)} columns with columns={brief(names, 100)} (--columns {','.join(names[:8])}), or add a row of "
        "names. If that row is the header, pass its own names",
        row.line,
    )


def _is_title(row: TableRow, below: Sequence[TableRow], last: int, dialect: Dialect, keys: frozenset[str]) -> bool:
    """Whether a row as wide as the table stands above the header. Where that cannot be told, it is an error."""
    opening, delimiter = row.cells[0], dialect.delimiter
    is_sentence = row.is_spaced(delimiter) and not any(each.is_spaced(delimiter) for each in below)
    is_detail = opening.endswith(":") and not all(cell.endswith(":") for cell in row.cells)
    is_note = opening.startswith(("# ", _FENCE)) or (len(row.cells) > 1 and (is_sentence or is_detail))
    is_dated = below[0].is_set_off and any(map(_is_value, filter(None, row.cells[1:])))
    has_merged_cells = not all(row.cells[1:last]) if last else " " in row.text
    if row.has_key(keys) or not (is_note or is_dated or has_merged_cells):
        return False
    if _opens_table(below, keys, 1 if is_note or last else _MANY):
        return True
    if (is_note and not _is_data(below, keys)) or _opens_table(below, keys):
        raise _title_or_header(row, below[0])
    return False


def _names_texts(word: TableRow, table: Sequence[TableRow], dialect: Dialect, keys: frozenset[str]) -> bool:
    """Whether a lone word names one column of texts, which may hold any delimiter, and is not the `table`'s title."""
    if word.has_key(keys) or word.line == table[0].line:
        return True
    if _opens_table(table, keys):
        return False
    is_regular = table[0].line == word.line + 1 and len({len(row.cells) for row in table}) == 1 < len(table)
    if is_regular and not any(row.is_spaced(dialect.delimiter) for row in table):
        raise _title_or_header(word, table[0])
    return True


def _title_or_header(row: TableRow, below: TableRow) -> DataError:
    return DataError(
        f"{brief(row.text.strip())} may be the header, or a title above the header {brief(below.cells)}. Remove a "
        "title, or give the header's names with columns= (--columns)",
        row.line,
    )


def _opens_table(rows: Sequence[TableRow], keys: frozenset[str], least: int = 1) -> bool:
    """Whether the first row has a key, is set off, or is names above at `least` so many numbers or files."""
    names = list(filter(None, rows[0].cells))
    is_regular = len(rows) > least and len({len(row.cells) for row in rows}) == 1
    is_above_values = is_regular and _names_values(rows) and not any(map(_is_value, names))
    return rows[0].has_key(keys) or is_above_values or (rows[0].is_set_off and not _is_data(rows, keys))


def _columns(rows: Sequence[TableRow]) -> list[tuple[str, list[str]]]:
    """Each cell of the first row, with the cells below it that are not missing."""
    below = [row.cells for row in rows[1:] if row.cells != rows[0].cells]
    columns = zip_longest(rows[0].cells, *below, fillvalue="")
    return [(name, [cell for cell in cells if cell.lower() not in MISSING]) for name, *cells in columns if name]


def _is_value(cell: str) -> bool:
    return all(number(word) is not None for word in cell.split()) or bool(_VALUE.fullmatch(cell))


def _names_values(rows: Sequence[TableRow]) -> bool:
    return any(below and not _is_value(name) and all(map(_is_value, below)) for name, below in _columns(rows))


def _is_data(rows: Sequence[TableRow], keys: frozenset[str]) -> bool:
    """Whether the first row is like those below it. One with a key, or a word above numbers or files, is not."""
    numbers = [int(name) for name in rows[0].cells if name.isdecimal() and len(name) < 5]
    # pandas' default names, or years.
    counts = len(numbers) > 1 and numbers == list(range(numbers[0], numbers[-1] + 1)) and not 0 < numbers[0] < 1800
    if counts or rows[0].has_key(keys) or _names_values(rows):
        return False
    return any(
        (5 * below.count(name) > len(below) and len(rows[0].cells) > 1)
        or (_is_value(name) and (not below or any(map(_is_value, below))))
        or (_SENTENCE.search(name) and any(map(_SENTENCE.search, below)))
        for name, below in _columns(rows)
    )
