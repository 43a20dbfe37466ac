"""Walking through a JSON document that may be larger than memory."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable, Iterator

from varlen._util import limits
from varlen.errors import DataError
from varlen.io.tables.text import RowSpan

DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[ \t\r\n]*")
_MARGIN = 64  # longer than any literal, so a value that ends this far from the buffer's end is whole


def invalid_json(error: Exception, line: int) -> DataError:
    if not isinstance(error, json.JSONDecodeError):
        return DataError("the JSON is nested too deeply or has a number too long. Remove the row", line)
    near = error.doc[error.pos : error.pos + 20].rstrip()
    where = f"at {near!r}" if near else "at the end"
    return DataError(
        f"this is not valid JSON ({error.msg.removesuffix(' at')} {where}). Mend or remove the row; "
        "JSON has double quotes, no comments and no comma after a last item",
        line,
    )


class JsonCursor:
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
            raise invalid_json(json.JSONDecodeError(f"Expecting {wanted}", self._text, self._at), self.line)
        self._at += 1
        return symbol

    def value(self) -> tuple[object, RowSpan]:
        self.peek()
        while True:
            fault = None
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                fault, end = error, len(self._text) if "Unterminated" in error.msg else error.pos
            except (ValueError, RecursionError) as error:
                raise invalid_json(error, self.line) from None
            if end - self._at > self._limit:
                raise DataError(limits.LINE_BYTES.refusal("the row"), self.line)
            size = end - self._at
            if end + _MARGIN < len(self._text) or not self._extend():
                break
        if fault:
            raise invalid_json(fault, self.line + self._text.count("\n", self._at, self._at + size))
        span = RowSpan(self._base + self._at, self._base + self._at + size, self.line)
        self._move(self._at + size)
        return value, span

    def offset(self) -> int:
        return self._base + self._at

    def items(self) -> Iterator[tuple[object, RowSpan]]:
        """The items of the list that starts here."""
        self.take("[")
        while self.peek() != "]":
            yield self.value()
            if self.peek() != "]":
                self.take(",]")
        self.take("]")

    def keys(self) -> Iterator[str]:
        """The keys of the object that starts here. The caller passes each value before it asks for the next key."""
        self.take("{")
        while self.peek() != "}":
            span = self.value()[1]
            text = self._text[span.start - self._base : span.stop - self._base]
            self.take(":")
            yield str(json.loads(text.encode("latin-1").decode(errors="replace")))
            if self.peek() != "}":
                self.take(",}")
        self.take("}")
