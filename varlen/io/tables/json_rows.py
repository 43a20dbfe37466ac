"""JSON Lines, and JSON documents that hold a list of rows."""

from __future__ import annotations

import bisect
import itertools
import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence

from varlen._util import limits
from varlen.errors import DataError, brief, nearest
from varlen.io.tables.json_cursor import DECODER, JsonCursor, invalid_json
from varlen.io.tables.rows import ReadOptions, Row, Rows, fold
from varlen.io.tables.storage import Storage
from varlen.io.tables.text import RowSpan, TextRows, line_spans

_WRAPPERS = ("data", "rows", "records", "samples", "items", "examples")
_EVERY_VALUE = "*"
_WHOLE_OBJECT = "."
_LOOK = 8  # items of a nested list whose keys are looked at
_DEPTH = 4  # objects within objects that are searched for rows


class JsonRows(TextRows):
    """Rows that are JSON values. `key` is where their list stands in the document, if it stands in an object."""

    def __init__(self, storage: Storage, document: _Document | None) -> None:
        super().__init__(storage, document.spans(storage.scan()) if document else line_spans(storage.scan()))
        self.key = document.key if document else None

    def inner_paths(self) -> list[str]:
        """Each value of `rows=` that leads to a list of objects inside the first row, outermost first."""
        paths = {path for path, _ in _nested_lists(self.rows([0])[0])} if len(self) else set()
        return list(map(self._spelt, sorted(paths, key=lambda path: (len(path), path))))

    def refuse_if_outer(self, keys: frozenset[str]) -> None:
        """Raise `DataError` if these rows only hold lists of the rows that have the `keys`."""
        if path := _path_to_keys(self, keys):
            raise DataError(f"the recipe's keys are in lists inside the rows. Open it with rows={self._spelt(path)!r}")

    def _spelt(self, path: tuple[str, ...]) -> str:
        return ".".join(filter(None, (self.key, *path)))

    def parse(self, text: str, line: int) -> object:
        try:
            value = DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            raise invalid_json(error, line) from None
        return Row(value) if type(value) is dict else value


def open_json(storage: Storage, head: bytes, named_lines: bool, options: ReadOptions) -> Rows:
    """The content decides between lines and a document where it can, and else the file's name."""
    first, *rest = head.splitlines()
    try:
        json.loads(first)
        lines = any(map(bytes.strip, rest))
    except (ValueError, RecursionError):
        lines = False
    lines = lines or (named_lines and not re.match(rb"\[\s*\{|\{\s*[\r\n]\s+\"", head))
    document = _Document(options)
    rows = JsonRows(storage, None if lines else document)
    inside = document.rest or (() if options.rows else _path_to_keys(rows, options.keys))
    return NestedRows(rows, inside) if inside else rows


class _Document:
    """Finds the outermost rows of a document: the items of a list, which may stand in an object.

    Attributes:
        rest: the part of the `rows=` path that leads on inside these rows.
        key: the key of the rows' list, as given or as found.
    """

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._path = () if options.rows in (None, _WHOLE_OBJECT) else tuple(str(options.rows).split("."))
        self.rest = self._path
        self.key = options.rows if self._path else None

    def spans(self, chunks: Iterable[bytes]) -> Iterator[RowSpan]:
        cursor, first = JsonCursor(chunks), True
        while symbol := cursor.peek():
            if symbol == "[":
                yield from (span for _, span in cursor.items())
            elif symbol == "{" and self._path:
                yield from self._along(cursor, self._path)
            elif symbol == "{" and first and not self._options.rows:
                yield from self._first_object(cursor)
            else:
                yield cursor.value()[1]
            first = False

    def _along(self, cursor: JsonCursor, path: tuple[str, ...]) -> Iterator[RowSpan]:
        line, keys, found = cursor.line, [], False
        for key in cursor.keys():  # noqa: SIM118
            keys.append(key)
            rest = () if key == ".".join(path) else path[1:] if path[0] in (key, _EVERY_VALUE) else None
            if rest is None:
                _skip(cursor)
                continue
            found = True
            if cursor.peek() == "[":
                self.rest = rest
                yield from (span for _, span in cursor.items())
            elif cursor.peek() == "{" and (rest or path[0] != _EVERY_VALUE):
                yield from self._along(cursor, rest or (_EVERY_VALUE,))
            elif cursor.peek() == "{":
                self.rest = ()
                yield cursor.value()[1]
            else:
                raise _no_list(key, cursor.value()[0], cursor.line)
        if not found:
            raise _no_key(path[0], keys, line)

    def _first_object(self, cursor: JsonCursor) -> Iterator[RowSpan]:
        """The object is a row if others follow it. Alone, it is a row only if it holds nothing like a list of rows."""
        start, line = cursor.offset(), cursor.line
        lists: dict[str, array[int]] = {}  # the spans of the items of each list that may be the rows
        deeper: list[str] = []  # the paths of such lists inside its objects
        keys, objects = [], 0
        for key in cursor.keys():  # noqa: SIM118
            keys.append(key)
            if cursor.peek() != "[":
                objects += cursor.peek() == "{"
                deeper += _lists_of_records(cursor.value()[0], key)
                continue
            spans, records = array("q"), True
            for value, span in cursor.items():
                records = records and _is_record(value)
                spans.extend(span)
            if key in _WRAPPERS or (records and spans):
                lists[key] = spans
        whole = RowSpan(start, cursor.offset(), line)
        wrapped = {key: spans for key, spans in lists.items() if key in _WRAPPERS}
        is_row = bool(cursor.peek()) or frozenset() < self._options.keys <= set(map(fold, keys))
        lists = {} if is_row else wrapped or lists
        if len(lists) > 1:
            raise DataError(
                f"the file has several lists that could be its rows: {brief(list(lists), 200)}. "
                f"Name one, as in rows={next(iter(lists))!r} (--rows {next(iter(lists))})"
            )
        if not is_row and not lists and objects == len(keys) > 1:
            raise DataError(
                f"the file is one object, with the keys {brief(keys)}. If each value is a row, say rows='*' "
                "(--rows '*'), and if the whole is one row, rows='.'. From pandas, save with orient='records'"
            )
        if not is_row and not lists and deeper:
            raise DataError(
                f"the file is one object, with lists of rows deeper inside: {brief(deeper, 200)}. Name one, as in "
                f"rows={deeper[0]!r} (--rows {deeper[0]}), or if the whole is one row, say rows='.'"
            )
        for key, spans in lists.items():
            self.key = key
            yield from map(RowSpan, spans[::3], spans[1::3], spans[2::3])
        if not lists:
            if whole.stop - whole.start > limits.LINE_BYTES.value:
                raise DataError(limits.LINE_BYTES.refusal("the row"), line)
            yield whole


def _is_record(value: object) -> bool:
    """Whether an item of a list may be a row. A chat's message is none."""
    return isinstance(value, dict) and not {"role", "from"} & value.keys()


def _lists_of_records(value: object, path: str) -> Iterator[str]:
    """The path of each list of several records in `value`, which stands at `path`, or in the objects inside it."""
    if isinstance(value, list) and len(value) > 1 and all(map(_is_record, value)):
        yield path
    for key, inner in value.items() if isinstance(value, dict) and path.count(".") < _DEPTH else ():
        yield from _lists_of_records(inner, f"{path}.{key}")


def _skip(cursor: JsonCursor) -> None:
    """Pass a value. A list may be larger than the limit for one row."""
    for _ in cursor.items() if cursor.peek() == "[" else [cursor.value()]:
        pass


def _no_key(key: str, keys: Sequence[str], line: int) -> DataError:
    return DataError(
        f"rows= (--rows) names {key!r}, and the keys here are {brief(keys, 200)}.{nearest(key, keys)}", line
    )


def _no_list(key: str, value: object, line: int) -> DataError:
    return DataError(f"rows= (--rows) names {key!r}, which holds {brief(value)}. Name a list of rows", line)


def _nested_lists(row: object) -> Iterator[tuple[tuple[str, ...], set[str]]]:
    """Each path through the row's lists of objects, with the keys that a row there would have."""
    for key, value in row.items() if isinstance(row, dict) else ():
        for item in value[:_LOOK] if isinstance(value, list) else ():
            if isinstance(item, dict):
                outer = set(row) - {key}  # type: ignore[call-overload]
                yield (key,), outer | set(item)
                for path, keys in _nested_lists(item):
                    yield (key, *path), outer | keys


def _path_to_keys(rows: JsonRows, keys: frozenset[str]) -> tuple[str, ...]:
    """Where the recipe's keys are, if the rows have none of them and one nested list gives them all."""
    first = rows.rows([0])[0] if keys and len(rows) else None
    if not isinstance(first, dict) or keys & set(map(fold, first)):
        return ()
    paths = {path for path, found in _nested_lists(first) if keys <= set(map(fold, found))}
    outermost = [path for path in paths if len(path) == min(map(len, paths))]
    return outermost[0] if len(outermost) == 1 else ()


class NestedRows:
    """The items of lists inside each outer row. An item also gets the other keys of the objects around it."""

    def __init__(self, outer: JsonRows, path: tuple[str, ...]) -> None:
        self.file = outer.file
        self._outer, self._path = outer, path
        counts = (len(self._items(index)) for index in range(len(outer)))
        self._starts = array("q", itertools.accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def line(self, index: int) -> int:
        return self._outer.line(bisect.bisect_right(self._starts, index) - 1)

    def rows(self, indices: Sequence[int]) -> list[object]:
        owners = [bisect.bisect_right(self._starts, index) - 1 for index in indices]
        items = {owner: self._items(owner) for owner in set(owners)}
        return [items[owner][index - self._starts[owner]] for owner, index in zip(owners, indices)]

    def _items(self, index: int) -> list[object]:
        [row] = self._outer.rows([index])
        if isinstance(row, DataError):
            raise row  # it is not known how many rows it hides
        return list(_flattened(row, self._path, self._outer.line(index)))


def _flattened(value: object, path: tuple[str, ...], line: int) -> Iterator[object]:
    if not path:
        yield Row(value) if isinstance(value, dict) else value
        return
    if not isinstance(value, dict) or path[0] not in value:
        raise _no_key(path[0], list(value) if isinstance(value, dict) else [], line)
    inner = value[path[0]]
    if not isinstance(inner, list | dict):
        raise _no_list(path[0], inner, line)
    around = {key: item for key, item in value.items() if key != path[0]}
    for item in inner if isinstance(inner, list) else [inner]:
        yield from _flattened({**around, **item} if isinstance(item, dict) else item, path[1:], line)
