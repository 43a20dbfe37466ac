"""JSON Lines, and JSON documents that hold a list of rows."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from varlen._util import limits
from varlen.errors import DataError, brief, nearest
from varlen.io.files import File, Stretch, decode, encode
from varlen.io.tables.rows import ReadOptions, Row, fold, required_columns
from varlen.io.tables.storage import Scratch, TextRows
from varlen.recipe.schema import Recipe

_WRAPPERS = ("data", "rows", "records", "samples", "items", "examples")
_EVERY_VALUE = "*"
_WHOLE_OBJECT = "."
_LOOK = 8  # items of a nested list whose keys are looked at
_DEPTH = 4  # objects within objects that are searched for rows
_CHUNK = 1 << 20  # characters of a document that are read at a time
_ROWS_IN_AN_OBJECT = 32  # an object that wraps the rows is parsed whole, and may be this many times a row's limit
_BETWEEN = re.compile(r"[ \t\n,\ufeff]*")
_MARGIN = 64  # longer than any literal, so a value that ends this far from the end of the text is whole

KeyPath = tuple[str, ...]


class JsonRows(TextRows):
    """Rows that are JSON values. `path` leads to them from the file's outermost values."""

    def __init__(self, file: File, scratch: Scratch, is_lines: bool, options: ReadOptions) -> None:
        self.path: KeyPath = () if options.rows in (None, _WHOLE_OBJECT) else tuple(str(options.rows).split("."))
        if not (is_lines or options.rows):
            self.path = _wrapper_of(file, options.keys)
        if is_lines and not self.path:
            super().__init__(file, scratch)
        else:
            super().__init__(file, scratch, partial(_rows_along, self.path, is_lines), rewritten=True)
        if not options.rows and (path := self._path_to(options.keys)):
            self.path = path
            super().__init__(file, scratch, partial(_rows_along, path, is_lines), rewritten=True)

    def parse(self, text: str, line: int) -> object:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise _invalid(error, line) from None
        return Row(value) if type(value) is dict else value

    def for_recipe(self, recipe: Recipe) -> JsonRows:
        if path := self._path_to(required_columns(recipe)):
            cause = f"the recipe's keys are in lists inside the rows. Open it with rows={'.'.join(path)!r}"
            raise DataError(cause, path=self.file.name)
        return self

    def inner_paths(self) -> list[str]:
        """Each value of `rows=` that leads to a list of objects inside the first row, outermost first."""
        paths = {path for path, _ in _nested_lists(self.rows([0])[0], self.path)} if len(self) else set()
        return [".".join(path) for path in sorted(paths, key=lambda path: (len(path), path))]

    def _path_to(self, keys: frozenset[str]) -> KeyPath:
        """Where the recipe's keys are, if the rows have none of them and one nested list gives them all."""
        first = self.rows([0])[0] if keys and len(self) else None
        if not isinstance(first, dict) or keys & set(map(fold, first)):
            return ()
        paths = {path for path, found in _nested_lists(first, self.path) if keys <= set(map(fold, found))}
        outermost = [path for path in paths if len(path) == min(map(len, paths))]
        return outermost[0] if len(outermost) == 1 else ()


def holds_lines(head: str, named_lines: bool) -> bool:
    """The content decides between lines and a document where it can, and else the file's name."""
    if named_lines and not re.match(r'\[\s*\{|\{\s*\n\s+"', head):
        return True
    first, _, rest = head.partition("\n")
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return False
    return bool(rest.strip())


def _invalid(error: Exception, line: int) -> DataError:
    if not isinstance(error, json.JSONDecodeError):
        return DataError("the JSON is nested too deeply or has a number too long. Remove the row", line)
    near = error.doc[error.pos : error.pos + 20].rstrip()
    where = f"at {near!r}" if near else "at the end"
    return DataError(
        f"this is not valid JSON ({error.msg.removesuffix(' at')} {where}). Fix or remove the row; "
        "JSON has double quotes, no comments and no comma after a last item",
        line,
    )


def _outer_values(file: File) -> Iterator[tuple[object, bool, int, str]]:
    """The values that follow each other in the file, one at a time. A list gives its items, so it may exceed memory.

    With each come whether it is such an item, its line and its text.
    """
    text, at, line, in_list, has_more = "", 0, 1, False, True
    parse, row_limit = json.JSONDecoder().raw_decode, limits.LINE_BYTES.value
    with file.text() as source:
        while has_more or at < len(text) or in_list:
            start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
            line, at, fault = line + text.count("\n", at, start), start, None
            if text[at : at + 1] == ("]" if in_list else "["):
                at, in_list = at + 1, not in_list
                continue
            try:
                value, end = parse(text, at)
            except json.JSONDecodeError as error:
                fault, end = error, len(text) if "Unterminated" in error.msg else error.pos
            except (ValueError, RecursionError) as error:
                raise _invalid(error, line) from None
            limit = row_limit if in_list else _ROWS_IN_AN_OBJECT * row_limit
            if end - at > limit:
                what = "the row" if in_list else f"the object, even at {_ROWS_IN_AN_OBJECT} times a row's size,"
                raise DataError(limits.LINE_BYTES.refusal(what), line)
            if has_more and end + _MARGIN > len(text):  # doubling the text keeps a long value's parsing linear
                more = source.read(max(_CHUNK, min(len(text) - at, limit - len(text) + at)))
                text, at, has_more = text[at:] + more, 0, bool(more)
            elif fault is None:
                yield value, in_list, line, text[at:end]
                line, at = line + text.count("\n", at, end), end
            elif at < len(text) or in_list:
                raise _invalid(fault, line + text.count("\n", at, end))


def _rows_along(path: KeyPath, is_lines: bool, file: File) -> Iterator[Stretch]:
    for value, in_list, line, text in _outer_values(file):
        if path:
            decode(encode(text), line)  # the rows are written anew, which would hide a wrong encoding
            yield from ((0, line, json.dumps(row)) for row in _inside(value, path, in_list or is_lines, line))
        else:
            yield 0, line, text


def _inside(value: object, path: KeyPath, is_row: bool, line: int) -> Iterator[object]:
    """The items at the end of the path. Each also gets the other keys of the rows around it, but not a wrapper's."""
    if not path:
        yield value
        return
    members = value if isinstance(value, dict) else {}
    path = (".".join(path),) if ".".join(path) in members else path
    if path[0] not in members and (path[0] != _EVERY_VALUE or not members):
        keys = list(members)
        raise DataError(
            f"rows= (--rows) names {path[0]!r}, and the keys here are {brief(keys, 200)}.{nearest(path[0], keys)}", line
        )
    around = {key: item for key, item in members.items() if key != path[0]} if is_row and path[0] in members else {}
    for key in [path[0]] if path[0] in members else members:
        inner, rest = members[key], path[1:]
        if not isinstance(inner, list | dict):
            raise DataError(f"rows= (--rows) names {key!r}, which holds {brief(inner)}. Name a list of rows", line)
        if isinstance(inner, dict) and not is_row and not rest and path[0] != _EVERY_VALUE:
            rest = (_EVERY_VALUE,)
        for item in inner if isinstance(inner, list) else [inner]:
            row = _within(around, key, item) if isinstance(item, dict) else item
            yield from _inside(row, rest, is_row or isinstance(inner, list), line)


def _within(outer: dict[str, Any], key: str, item: dict[str, Any]) -> dict[str, Any]:
    """The item with the keys around it. Lhotse counts a supervision's start from its cut's, which it replaces."""
    starts = [each["start"] for each in (outer, item) if isinstance(each.get("start"), int | float)]
    is_in_cut = key == "supervisions" and "recording" in outer and len(starts) == 2
    return {**outer, **item, "start": round(sum(starts), 8)} if is_in_cut else outer | item


def _wrapper_of(file: File, keys: frozenset[str]) -> KeyPath:
    """The key of the rows, if the file is one object that is not itself a row."""
    match list(itertools.islice(_outer_values(file), 2)):
        case [(dict(whole), False, _, _)] if not frozenset() < keys <= set(map(fold, whole)):
            found = [key for key in whole if key in _WRAPPERS and isinstance(whole[key], list)]
        case _:
            return ()
    found = found or [key for key in whole if _are_records(whole[key])]
    if len(found) == 1:
        return (found[0],)
    by_id = len(whole) > 1 and all(isinstance(value, dict) for value in whole.values())
    if paths := found or ([_EVERY_VALUE] if by_id else list(_lists_of_records(whole, ()))):
        raise DataError(
            f"the file is one object, with several lists or objects that could be its rows: "
            f"{brief(found or list(whole), 200)}. Pass their path, such as rows={paths[0]!r} (--rows {paths[0]!r}), "
            "or rows='.' if the whole is one row"
        )
    return ()


def _are_records(value: object) -> bool:
    """Whether the value is a list whose items may be rows. A chat's messages are none."""
    items = value if isinstance(value, list) else []
    return bool(items) and all(isinstance(item, dict) and not {"role", "from"} & item.keys() for item in items)


def _lists_of_records(value: Any, path: KeyPath) -> Iterator[str]:
    """The path of each list of several records in `value`, which stands at `path`, or in the objects inside it."""
    if _are_records(value) and len(value) > 1:
        yield ".".join(path)
    for key, inner in value.items() if isinstance(value, dict) and len(path) <= _DEPTH else ():
        yield from _lists_of_records(inner, (*path, key))


def _nested_lists(row: Any, path: KeyPath) -> Iterator[tuple[KeyPath, set[str]]]:
    """Each path from `path` on through the row's lists of objects, with the keys that a row there would have."""
    for key, value in row.items() if isinstance(row, dict) else ():
        for item in value[:_LOOK] if isinstance(value, list) else ():
            if isinstance(item, dict):
                inner = dict.fromkeys(row.keys() - {key}) | item
                yield (*path, key), set(inner)
                yield from _nested_lists(inner, (*path, key))
