"""Text files as UTF-8 lines, whatever their byte-order mark, line ends or compression."""

from __future__ import annotations

import codecs
import itertools
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from varlen._util import limits
from varlen.errors import DataError
from varlen.io.tables.rows import Row
from varlen.io.tables.storage import Scratch, StampedFile, Storage, UnpackedStorage, is_gzipped, unzipped

_UTF8 = ("utf-8", "utf-8-sig")


class RowSpan(NamedTuple):
    """A row's first byte, the byte after its last, and its first line."""

    start: int
    stop: int
    line: int


def as_utf8(path: Path) -> Iterator[bytes]:
    """The file's text in UTF-8 chunks. Bytes that are not UTF-8 pass, to be reported with their row."""
    encoding = _encoding(path)
    if encoding in _UTF8:
        yield from unzipped(path)
        return
    try:
        for text in codecs.iterdecode(unzipped(path), encoding, "surrogatepass"):
            yield text.encode(errors="surrogatepass")
    except UnicodeError as error:
        raise DataError(f"the file starts as {encoding.upper()}, but is not ({error}). Save it as UTF-8") from None


def _encoding(path: Path) -> str:
    return json.detect_encoding(next(unzipped(path, 4), b""))


def open_text(file: StampedFile, scratch: Scratch) -> Storage:
    """UTF-8 is read in place; anything else through a temporary copy."""
    in_place = not is_gzipped(file.path) and _encoding(file.path) in _UTF8
    return Storage(file) if in_place else UnpackedStorage(file, as_utf8, scratch)


def decode(data: bytes, line: int) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise DataError(
            f"unknown encoding: byte 0x{data[error.start]:02x} is not valid UTF-8. "
            'Save the file as UTF-8 (in a spreadsheet, "CSV UTF-8")',
            line + data.count(b"\n", 0, error.start),
        ) from None


def numbered_lines(chunks: Iterable[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """Each line's offset, number and bytes. LF, CRLF and CR end a line; none is held past the limit."""
    limit = limits.LINE_BYTES.value
    offset, number = 0, 1
    pending = bytearray()
    for chunk in itertools.chain(chunks, [None]):
        if chunk is not None:
            pending += chunk
            if len(pending) <= limit and b"\n" not in chunk and b"\r" not in chunk:
                continue
        lines = bytes(pending).splitlines(keepends=True)
        # The last line may go on in the next chunk, if only with the LF of a CRLF.
        goes_on = chunk is not None and len(lines[-1]) <= limit + 2
        pending = bytearray(lines.pop() if goes_on else b"")
        for line in lines:
            if len(line) > limit and len(line.rstrip(b"\r\n")) > limit:
                raise DataError(limits.LINE_BYTES.refusal("the line"), number)
            mark = 3 if line[:3] == codecs.BOM_UTF8 else 0  # on later lines too, where files were joined
            yield offset + mark, number, line[mark:]
            offset += len(line)
            number += 1


def line_spans(chunks: Iterable[bytes]) -> Iterator[RowSpan]:
    """A row for each line that is not blank."""
    for offset, number, line in numbered_lines(chunks):
        if line.strip():
            yield RowSpan(offset, offset + len(line), number)


class TextRows:
    """Rows that are stretches of a text file, of which only the spans are held: 24 bytes a row.

    As it stands, each row is `{"text": ...}`; the formats with a syntax replace `parse`.
    """

    def __init__(self, storage: Storage, spans: Iterable[RowSpan]) -> None:
        self.file = storage.file
        self._storage = storage
        self._spans = array("q", itertools.chain.from_iterable(spans))

    def __len__(self) -> int:
        return len(self._spans) // 3

    def line(self, index: int) -> int:
        return self._spans[3 * index + 2]

    def raw(self, indices: Iterable[int]) -> list[bytes]:
        spans = self._spans
        return self._storage.read([(spans[3 * index], spans[3 * index + 1]) for index in indices])

    def text(self, index: int) -> str:
        return decode(self.raw([index])[0], self.line(index))

    def rows(self, indices: Sequence[int]) -> list[object]:
        rows: list[object] = []
        for index, data in zip(indices, self.raw(indices)):
            line = self._spans[3 * index + 2]
            try:
                rows.append(self.parse(decode(data, line), line))
            except DataError as error:
                rows.append(error)
        return rows

    def parse(self, text: str, line: int) -> object:
        return Row(text=text.rstrip("\r\n"))
