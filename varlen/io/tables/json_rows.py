"""JSON Lines, and JSON documents that hold a list of rows."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from varlen._util import limits
from varlen.io.tables.rows import DataError, Row
from varlen.io.tables.storage import Storage
from varlen.io.tables.text import Span, TextRows, line_spans

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[ \t\r\n]*")
_WRAPPERS = ("data", "rows", "records", "samples", "items", "examples")
_MARGIN = 64  # longer than any literal, so a value that ends this far from the buffer's end is whole


class JsonRows(TextRows):
    def parse(self, text: str, line: int) -> Any:
        try:
            value = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            raise _invalid(error, line) from None
        return Row(value) if type(value) is dict else value


def _invalid(error: Exception, line: int) -> DataError:
    if not isinstance(error, json.JSONDecodeError):
        return DataError("the JSON is nested too deeply or has a number too long. Remove the row", line)
    near = error.doc[error.pos : error.pos + 20].rstrip()
    where = f"at {near!r}" if near else "at the end"
    return DataError(
        f"this is not valid JSON ({error.msg.removesuffix(' at')} {where}). Mend or remove the row; "
        "JSON has double quotes, no comments and no comma after a last item",
        line,
    )


def open_json(storage: Storage, head: bytes, named_lines: bool) -> JsonRows:
    """The content decides between lines and a document where it can, and else the file's name."""
    first, *rest = head.splitlines()
    try:
        json.loads(first)
        lines = any(map(bytes.strip, rest))
    except (ValueError, RecursionError):
        lines = False
    lines = lines or (named_lines and not re.match(rb"\[\s*\{|\{\s*[\r\n]\s+\"", head))
    return JsonRows(storage, line_spans(storage.scan()) if lines else _document_spans(storage.scan()))


class _Cursor:
    """Walks a document while holding about one value of it.

    The bytes are read as Latin-1, so that a position is an offset; JSON's syntax is all ASCII.
    """

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._text, self._at, self._base = "", 0, 0
        self._limit = limits.LINE_BYTES.value
        self.line = 1
        self._extend()
        self._at = 3 * self._text.startswith(codecs.BOM_UTF8.decode("latin-1"))

    def _extend(self) -> bool:
        """Drop what was passed and at least double the rest, so that a long value is parsed in linear time."""
        parts = [self._text[self._at :]]
        wanted = min(len(parts[0]), self._limit - len(parts[0]))
        for chunk in self._chunks:
            parts.append(chunk.decode("latin-1"))
            wanted -= len(chunk)
            if wanted < 0:
                break
        self._text, self._base, self._at = "".join(parts), self._base + self._at, 0
        return len(parts) > 1

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not a space; nothing at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, symbols: str) -> str:
        symbol = self.peek()
        if not symbol or symbol not in symbols:
            wanted = " or ".join(map(repr, symbols))
            raise _invalid(json.JSONDecodeError(f"Expecting {wanted}", self._text, self._at), self.line)
        self._at += 1
        return symbol

    def value(self) -> tuple[Any, Span]:
        self.peek()
        while True:
            fault = None
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                fault, end = error, len(self._text) if "Unterminated" in error.msg else error.pos
            except (ValueError, RecursionError) as error:
                raise _invalid(error, self.line) from None
            if end - self._at > self._limit:
                raise DataError(limits.LINE_BYTES.refusal("the row"), self.line)
            size = end - self._at
            if end + _MARGIN < len(self._text) or not self._extend():
                break
        if fault:
            raise _invalid(fault, self.line + self._text.count("\n", self._at, self._at + size))
        span = self._base + self._at, self._base + self._at + size, self.line
        self._move(self._at + size)
        return value, span

    def offset(self) -> int:
        return self._base + self._at


def _document_spans(chunks: Iterable[bytes]) -> Iterator[Span]:
    """The items of a list, also one under a key such as `data`; any other value is itself a row."""
    cursor = _Cursor(chunks)
    while symbol := cursor.peek():
        if symbol == "[":
            yield from _items(cursor)
        elif symbol == "{":
            yield from _object(cursor)
        else:
            yield cursor.value()[1]


def _items(cursor: _Cursor) -> Iterator[Span]:
    cursor.take("[")
    while cursor.peek() != "]":
        yield cursor.value()[1]
        if cursor.peek() != "]":
            cursor.take(",]")
    cursor.take("]")


def _object(cursor: _Cursor) -> Iterator[Span]:
    start, line, wraps = cursor.offset(), cursor.line, False
    cursor.take("{")
    while cursor.peek() != "}":
        key, _ = cursor.value()
        cursor.take(":")
        if key in _WRAPPERS and cursor.peek() == "[":
            wraps = True
            yield from _items(cursor)
        else:
            cursor.value()
        if cursor.peek() != "}":
            cursor.take(",}")
    cursor.take("}")
    if not wraps:
        if cursor.offset() - start > limits.LINE_BYTES.value:
            raise DataError(limits.LINE_BYTES.refusal("the row"), line)
        yield start, cursor.offset(), line
