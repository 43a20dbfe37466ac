"""A data file as it was when it was opened, and its bytes, text and lines."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from varlen._util import limits
from varlen.errors import DataError

BOM = "\ufeff"  # it opens later lines too, where files were joined
BLANK = " \t\r\n\v\f" + BOM

Stretch = tuple[int, int, str]
"""One or more lines: the offset in UTF-8, the number of the first, and the text."""


def stamp(path: Path) -> str:
    """A text that changes when the file is written."""
    status = os.stat(path)
    return f"{status.st_size}-{status.st_mtime_ns}"


def encode(text: str) -> bytes:
    """The bytes of a file's text, with those that were not UTF-8."""
    return text.encode(errors="surrogateescape")


def decode(data: bytes, line: int) -> str:
    try:
        return data.decode().removeprefix(BOM)
    except UnicodeDecodeError as error:
        raise DataError(
            f"unknown encoding: byte 0x{data[error.start]:02x} is not valid UTF-8. "
            'Save the file as UTF-8 (in a spreadsheet, "CSV UTF-8")',
            line + data.count(b"\n", 0, error.start),
        ) from None


class File:
    """`name` is the path as the user wrote it. The file is never kept open."""

    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(os.path.abspath(os.path.expanduser(name)))
        with self.naming_errors():
            self.stamp = stamp(self.path)
            if not self.path.is_file():
                raise DataError("this is a pipe or a device. Save its content as a file")
            with self.path.open("rb") as file:
                self.is_gzipped = file.read(2) == b"\x1f\x8b"  # whatever its name says

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise DataError(error.cause, error.line, error.path or self.name) from None
        except OSError as error:
            raise DataError(f"the file cannot be read ({error.strerror}). Check its path", path=self.name) from None

    def check(self) -> None:
        """Raise `DataError` if the file has been written or removed since it was opened."""
        try:
            if stamp(self.path) != self.stamp:
                raise DataError("the file has changed since it was opened. Open it again", path=self.name)
        except OSError:
            with self.naming_errors():  # entered only now, since every batch is checked
                raise

    @contextlib.contextmanager
    def unzipped(self) -> Iterator[Any]:
        try:
            with gzip.open(self.path) if self.is_gzipped else self.path.open("rb") as file:
                yield file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"the gzip stream is cut short or damaged ({error}). Copy the file again") from None

    @cached_property
    def encoding(self) -> str:
        with self.unzipped() as file:
            return json.detect_encoding(file.read(4)).removesuffix("-sig")

    @contextlib.contextmanager
    def text(self, newline: str | None = None) -> Iterator[IO[str]]:
        """Bytes that are not UTF-8 pass, to be reported with their row."""
        try:
            with self.unzipped() as file, io.TextIOWrapper(file, self.encoding, "surrogateescape", newline) as text:
                yield text
        except UnicodeError as error:
            cause = f"the file starts as {self.encoding.upper()}, but is not ({error}). Save it as UTF-8"
            raise DataError(cause) from None

    def lines(self) -> Iterator[Stretch]:
        """Every line. LF, CRLF and CR end one, and none is held past the limit."""
        limit, offset = limits.LINE_BYTES.value, 0
        with self.text(newline="") as file:
            for number, line in enumerate(iter(partial(file.readline, limit + 3), ""), 1):
                size = len(line) if line.isascii() else len(encode(line))
                if size > limit and len(encode(line.rstrip("\r\n"))) > limit:
                    raise DataError(limits.LINE_BYTES.refusal("the line"), number)
                yield offset, number, line
                offset += size

    def filled_lines(self) -> Iterator[Stretch]:
        return (line for line in self.lines() if line[2].lstrip(BLANK))
