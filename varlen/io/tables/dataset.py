"""`DataFile`: one or more data files as a map-style data set."""

from __future__ import annotations

import bisect
import contextlib
import copy
import hashlib
import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from varlen.errors import DataError, SampleError
from varlen.io.arrow import ArrowTable
from varlen.io.files import File
from varlen.io.paths import resolve
from varlen.io.tables.arrow import ArrowRows, FileTable
from varlen.io.tables.formats import Paths, list_files, open_rows
from varlen.io.tables.json_rows import JsonRows
from varlen.io.tables.rows import BadRow, ReadOptions, fold, required_columns
from varlen.io.tables.storage import Rows, Scratch
from varlen.io.tables.table import TableRows, infer_columns
from varlen.io.tables.tokens import joined_tokens
from varlen.recipe.loading import Config, load_recipe
from varlen.recipe.schema import Recipe

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_CHUNK = 64  # rows that iteration reads at a time


class DataFile:
    """JSON Lines, JSON, CSV, TSV, Parquet, Arrow, CoNLL, text or token files as a map-style data set.

    Opening finds each file's rows, and keeps only where they are. A row is parsed when it is asked for: a dict,
    whose keys also answer in another case or with spaces. The data set works in forked and spawned workers.

    >>> _ = Path("reviews.csv").write_text("text,label\\ngood,1\\nbad,0\\n")
    >>> list(DataFile("reviews.csv"))
    [{'text': 'good', 'label': 1}, {'text': 'bad', 'label': 0}]

    Args:
        path: a file, a glob such as `"shards/*.parquet"`, a folder, or a list of these.
        recipe: a recipe in any form. Its kinds then say which columns of a CSV or TSV are text,
            numbers or lists; without it, what most of a column's cells look like decides.
        columns: the names of the columns, for a table without a header or a CoNLL file.
        quoted: whether quotes around a table's cells are CSV quoting, or part of the text.
        rows: where a JSON file's rows are: a key such as `"training"`, or a path through nested lists
            such as `"data.paragraphs.qas"`.
        dtype: the type of the tokens in a `.bin` file that has no header and no index, such as `"uint16"`.
        separator: the id that ends each document, in a token file that has no index.

    Attributes:
        paths: the files' absolute paths, in the order of their rows.
        path: the first of them.
        root: the files' folder, where `build_loader` and `measure` look for relative media paths.
    """

    def __init__(
        self,
        path: Paths,
        recipe: Config | None = None,
        *,
        columns: Sequence[str] | None = None,
        quoted: bool | None = None,
        rows: str | None = None,
        dtype: DTypeLike | None = None,
        separator: int | None = None,
    ) -> None:
        recipe = None if recipe is None else load_recipe(recipe)
        options = ReadOptions(required_columns(recipe), columns, quoted, rows, dtype, separator)
        files = list(map(File, list_files(path)))
        self.paths = tuple(file.path for file in files)
        self.path = self.paths[0]
        self.root = Path(os.path.commonpath([each.parent for each in self.paths]))
        scratch, self._files = Scratch(), list[Rows]()
        for file in files:
            with file.naming_errors():
                self._files.append(open_rows(file, scratch, options))
        infer_columns([file for file in self._files if isinstance(file, TableRows)])
        self._tokens = joined_tokens(self._files)
        self._file_keys: tuple[str, ...] = ()
        self._in_mix = False
        if recipe is not None:
            self._follow(recipe)
        self._starts = [0, *itertools.accumulate(map(len, self._files))]
        self._fingerprint = _fingerprint(self._files, options)  # by which a cache knows that it is stale
        if isinstance(path, str | os.PathLike) and len(self._files) > 1:
            self._refuse_strangers()

    def __repr__(self) -> str:
        more = f" and {len(self._files) - 1:,} more" if len(self._files) > 1 else ""
        return f"DataFile({self._files[0].file.name!r}{more}, {len(self):,} rows)"

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        """The row, or a `VarlenError` that names its line."""
        return _raised(self.__getitems__([index])[0])

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """Rows for a batch. A bad line fails in the collator, where `on_error: reject` can count it.

        A file that has changed or gone is no fault of one row, so that is raised here.
        """
        places = [self._locate(index) for index in indices]
        wanted: dict[int, list[int]] = {}
        for number, index in places:
            wanted.setdefault(number, []).append(index)
        found = {number: iter(self._read(number, within)) for number, within in wanted.items()}
        return [next(found[number]) for number, _ in places]

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _CHUNK):
            yield from map(_raised, self.__getitems__(range(start, min(start + _CHUNK, len(self)))))

    def line(self, index: int) -> int | None:
        """The line of its file, counted from 1, on which a row starts. Binary formats give None."""
        number, within = self._locate(index)
        return self._files[number].line(within)

    def _place(self, index: int) -> str:
        """`line 17`, with the row where rows share a line; else `row 17`. Of several files, it names the one."""
        number, within = self._locate(index)
        file = self._files[number]
        line = file.line(within)
        shared = any(file.line(other) == line for other in (within - 1, within + 1) if 0 <= other < len(file))
        parts = [file.file.name] if len(self._files) > 1 else []
        if line is not None:
            parts.append(f"line {line}")
        if line is None or shared:
            parts.append(f"row {within + 1}")
        return ", ".join(parts)

    def _for_recipe(self, recipe: Recipe) -> DataFile:
        """The same rows, with a table's columns typed by the recipe."""
        typed = copy.copy(self)
        typed._follow(recipe)
        return typed

    def _with_absolute_paths(self, recipe: Recipe) -> DataFile:
        """The same rows, for a mix with files of other folders, where no one root serves all."""
        rooted = copy.copy(self)
        rooted._file_keys, rooted._in_mix = _file_keys(recipe), True
        return rooted

    def _follow(self, recipe: Recipe) -> None:
        self._files = [file.for_recipe(recipe) for file in self._files]
        self._file_keys = _file_keys(recipe) if any(path.parent != self.root for path in self.paths) else ()

    def _is_table(self) -> bool:
        """Whether the files are delimited text, whose cells have no types of their own."""
        return isinstance(self._files[0], TableRows)

    def _inner_rows(self) -> Iterator[tuple[str, DataFile]]:
        """The same JSON files, opened with each `rows=` that leads further inside their rows."""
        for rows in self._files[0].inner_paths() if isinstance(self._files[0], JsonRows) else ():
            with contextlib.suppress(DataError):
                yield rows, DataFile([each.file.name for each in self._files], rows=rows)

    def _arrow_table(self) -> ArrowTable | None:
        """All rows as one table, if the files hold tokens, or are Parquet or Arrow with one schema."""
        files = [file for file in self._files if isinstance(file, ArrowRows)]
        if len(files) < len(self._files) or not all(file.schema.equals(files[0].schema) for file in files):
            return self._tokens
        # The paths of media files may differ from the stored ones.
        with_paths = {fold(name) for key in self._file_keys for name in (key, key.partition(".")[0])}
        return FileTable(files) if with_paths.isdisjoint(map(fold, files[0].schema.names)) else None

    def _check_unchanged(self) -> None:
        """Raise `DataError` if a file was written or removed since it was opened."""
        for each in self._files:
            each.file.check()

    def _locate(self, index: int) -> tuple[int, int]:
        """The number of a row's file, and the row's index in that file."""
        size, index = self._starts[-1], operator.index(index)
        if not -size <= index < size:
            raise IndexError(f"row {index} of a data set with {size:,} rows")
        number = bisect.bisect_right(self._starts, index % size) - 1
        return number, index % size - self._starts[number]

    def _read(self, number: int, indices: list[int]) -> list[object]:
        file = self._files[number].file
        with file.naming_errors():
            rows = self._files[number].rows(indices)
        name, folders = file.name, [file.path.parent]
        if self._in_mix:
            folders.append(self.root)
        for key in self._file_keys:
            rows = [_with_absolute_paths(row, key, folders, self._in_mix) for row in rows]
        return [BadRow(DataError(row.cause, row.line, name)) if isinstance(row, DataError) else row for row in rows]

    def _refuse_strangers(self) -> None:
        """A folder or a glob may catch a file that is no part of the data, such as a list of class names."""
        first: tuple[str, set[str]] | None = None
        for number, file in enumerate(self._files):
            if not len(file):
                continue
            row = dict.fromkeys(file.schema.names) if isinstance(file, ArrowRows) else self._read(number, [0])[0]
            if row is None or isinstance(row, BadRow):
                continue
            keys = set(map(fold, row)) if isinstance(row, dict) else {type(row).__name__}
            first = first or (file.file.name, keys)
            if not keys & first[1]:
                raise DataError(
                    f"its rows have no column in common with those of {first[0]}. "
                    "Give a list of the data's files, or a glob that matches only them",
                    path=file.file.name,
                )


def _raised(row: object) -> object:
    if isinstance(row, BadRow):
        raise row.error
    return row


def _file_keys(recipe: Recipe) -> tuple[str, ...]:
    """The keys whose values may be the paths of files."""
    return tuple(str(key) for field in recipe.fields.values() for key in field.path_keys)


def _with_absolute_paths(value: object, key: str, folders: Sequence[Path], always: bool) -> object:
    """The value, with each relative path under `key` made absolute, from the first of `folders` that has its file.

    Data files in different folders have no one root, and the same relative path may name a file in each. With `always`,
    a missing file's path starts at the last folder, so that no file elsewhere is taken for it.
    """
    again = partial(_with_absolute_paths, folders=folders, always=always)
    if isinstance(value, str):
        for folder in folders:
            with contextlib.suppress(SampleError):
                return str(resolve(value, folder))
        # A kind may take text that is no path.
        return str(folders[-1] / value) if always and os.path.splitext(value)[1][1:].isalnum() else value
    name, _, rest = key.partition(".") if not isinstance(value, dict) or key not in value else (key, "", "")
    if isinstance(value, list) and value and (name == "*" or (not key and isinstance(value[0], str))):
        return [again(item, rest) for item in value]
    if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
        value[int(name)] = again(value[int(name)], rest)
    elif isinstance(value, dict) and name in value:  # a table's row also finds a name in another spelling
        own = name if name in set(value) else next(each for each in value if fold(each) == fold(name))
        value[own] = again(value[own], rest)
    return value


def _fingerprint(files: list[Rows], options: ReadOptions) -> str:
    """For one file read as it is, this is the text that caches of version 1 hold."""
    others = [str(each) for each in (options.quoted, options.dtype, options.separator) if each is not None]
    if len(files) == 1 and not (options.columns or options.rows or others):
        return files[0].file.stamp
    facts = [(file.file.path.name, file.file.stamp) for file in files], options.columns, options.rows, *others
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
