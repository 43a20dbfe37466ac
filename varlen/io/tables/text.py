"""Text files as UTF-8 lines, whatever their byte-order mark, line ends or compression."""

from __future__ import annotations

import codecs
import itertools
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from varlen._util import limits
from varlen._util.encodings import encoding_of
from varlen.io.tables.rows import DataError, Row
from varlen.io.tables.storage import Storage, is_gzipped, unzipped

Span = tuple[int, int, int]
"""A row's first byte, the byte after its last, and its first line."""


def as_utf8(path: Path) -> Iterator[bytes]:
    """The file's text in UTF-8 chunks. Bytes that are not UTF-8 pass, to be named with their row."""
    chunks = unzipped(path)
    head = next(chunks, b"")
    encoding = encoding_of(head)
    if encoding == "utf-8":
        yield from itertools.chain([head], chunks)
        return
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    line = 1
    try:
        for chunk in itertools.chain([head], chunks, [b""]):
            text = decoder.decode(chunk, final=not chunk)
            line += text.count("\n")
            yield text.encode(errors="surrogatepass")
    except UnicodeError:
        cause = f"the file starts as {encoding.upper()}, but that encoding breaks here or below. Save it as UTF-8"
        raise DataError(cause, line) from None


def open_text(path: Path) -> Storage:
    """UTF-8 is read in place; anything else through a temporary copy."""
    in_place = not is_gzipped(path) and encoding_of(next(unzipped(path), b"")) == "utf-8"
    return Storage(path, None if in_place else as_utf8)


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


def line_spans(chunks: Iterable[bytes]) -> Iterator[Span]:
    """A row for each line that is not blank."""
    for offset, number, line in numbered_lines(chunks):
        if line.strip():
            yield offset, offset + len(line), number


class TextRows:
    """Rows that are stretches of a text file, of which only the spans are held: 24 bytes a row.

    As it stands, each row is `{"text": ...}`; the formats with a syntax replace `parse`.
    """

    def __init__(self, storage: Storage, spans: Iterable[Span]) -> None:
        self._storage = storage
        self._spans = array("q", itertools.chain.from_iterable(spans))

    def __len__(self) -> int:
        return len(self._spans) // 3

    def line(self, index: int) -> int:
        return self._spans[3 * index + 2]

    def text(self, index: int) -> str:
        start, stop, line = self._spans[3 * index : 3 * index + 3]
        return decode(self._storage.read(start, stop), line)

    def row(self, index: int) -> Any:
        return self.parse(self.text(index), self._spans[3 * index + 2])

    def parse(self, text: str, line: int) -> Any:
        return Row(text=text.rstrip("\r\n"))
