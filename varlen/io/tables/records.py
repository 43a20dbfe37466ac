"""Splitting a delimited file into records, and a record into cells."""

from __future__ import annotations

import collections
import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from varlen._util import limits
from varlen.errors import DataError
from varlen.io.tables.text import numbered_lines

_DIGITS = re.compile(rb"\s*[-+]?[0-9.]+\s*").fullmatch


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    spaced: bool = False  # a space follows each delimiter
    width: int = 0  # the number of columns, once it is known
    quoting: bool = True  # whether quotes around a cell are syntax, and not part of its text

    @property
    def may_lack_quoting(self) -> bool:
        """Most programs that separate by tabs or bars write a text's quotes as they are."""
        return self.delimiter in "\t|"

    def split(self, record: str) -> list[str]:
        if ('"' in record and self.quoting) or self.spaced:
            if len(record) > csv.field_size_limit():
                csv.field_size_limit(len(record))
            try:
                return next(csv.reader([record], delimiter=self.delimiter, skipinitialspace=self.spaced, strict=True))
            except csv.Error as error:
                if not self.may_lack_quoting:
                    raise DataError(
                        f"the quotes of this row do not pair up ({error}). "
                        'Put the whole cell in quotes, and write a quote inside it as ""'
                    ) from None
        return record.rstrip("\r\n").split(self.delimiter)

    def quoting_evidence(self, record: bytes) -> bool | None:
        """True if only a writer that quotes cells makes this record, False if no such writer does, else None."""
        delimiter = re.escape(self.delimiter.encode())
        cell = rb'(?: *"[^"]*(?:""[^"]*)*"|[^"%s]*)' % delimiter
        record = record.rstrip(b"\r\n")
        if not re.fullmatch(rb"%s(?:%s%s)*" % (cell, delimiter, cell), record):
            return False
        needed = b'""' in record or b"\n" in record or record.count(self.delimiter.encode()) >= self.width
        return True if needed else None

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
                    if self._are_rows([line for _, _, line in taken]):
                        break
                    raise DataError(limits.LINE_BYTES.refusal("the quoted cell that opens here"), first[1])
                is_open = stays_open(following[2])
            if len(taken) > 1 and not is_open and closes(taken[-1][2]):
                texts = [line for _, _, line in taken]
                if not self._are_rows(texts):
                    yield first[0], first[1], b"".join(texts)
                    continue
            again.extendleft(reversed(taken[1:]))
            yield first

    def _are_rows(self, lines: list[bytes]) -> bool:
        """Whether lines between two quotes are rows of their own, and the quotes only part of their texts.

        The first, the last and most others must have all the columns. Commas and semicolons are common inside
        a text, so with those every line must, and there must also be a column of numbers.
        """
        every = [line.split(self.delimiter.encode()) for line in lines if line.strip()]
        rows = [cells for cells in every if len(cells) == self.width]
        if self.width < 2 or not len(every[0]) == len(every[-1]) == self.width or 2 * len(rows) <= len(every):
            return False
        if self.may_lack_quoting:
            return not rows[0][0] or any(cells[0] for cells in rows[1:])  # else it is code, indented by tabs
        return len(rows) == len(every) and any(all(map(_DIGITS, column)) for column in zip(*rows))
