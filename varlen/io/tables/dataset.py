"""`DataFile`: the choice of format, and the data set's public face."""

from __future__ import annotations

import codecs
import copy
import operator
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from varlen.io.tables.json_rows import open_json
from varlen.io.tables.parquet import ParquetRows
from varlen.io.tables.rows import BadRow, DataError, Rows
from varlen.io.tables.storage import stamp
from varlen.io.tables.table import TableRows
from varlen.io.tables.text import TextRows, as_utf8, line_spans, open_text
from varlen.recipe.loading import load_recipe
from varlen.recipe.schema import Recipe

_DELIMITERS = {".csv": ",\t;|", ".tsv": "\t;,|", ".tab": "\t"}
_HEAD = 1 << 18


class DataFile:
    """A JSON Lines, JSON, CSV, TSV, Parquet or text file, gzipped or not, as a map-style data set.

    Opening reads the file once to find its rows, and keeps only where they are. A row is parsed when
    it is asked for: a dict, whose keys also answer in another case or with spaces. The data set
    pickles, and works in forked and spawned workers.

    Args:
        path: the file.
        recipe: a recipe in any form. Its kinds then say which columns of a CSV or TSV are text,
            numbers or lists; without it, what most of a column's cells look like decides.

    Attributes:
        path: the file's absolute path.
        root: the file's folder, where `build_loader` and `measure` look for relative media paths.
    """

    def __init__(self, path: str | os.PathLike[str], recipe: Any = None) -> None:
        recipe = None if recipe is None else load_recipe(recipe)
        self._name = os.fspath(path)
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.root = self.path.parent
        try:
            self._rows = _open(self.path, recipe)
            self._fingerprint = stamp(self.path)  # by which a cache of lengths knows that it is stale
        except (DataError, OSError) as error:
            raise self._named(error) from None
        if recipe is not None:
            self._rows = self._for_recipe(recipe)._rows

    def _named(self, error: DataError | OSError) -> DataError:
        if isinstance(error, DataError):
            return DataError(error.cause, error.line, self._name)
        return DataError(f"the file cannot be read ({error.strerror}). Check its path", None, self._name)

    def _for_recipe(self, recipe: Recipe) -> DataFile:
        """The same rows, with a table's columns typed by the recipe."""
        typed = copy.copy(self)
        if isinstance(self._rows, TableRows):
            typed._rows = self._rows.typed_by(recipe)
        return typed

    def __repr__(self) -> str:
        return f"DataFile({self._name!r}, {len(self):,} rows)"

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        """The row, or a `VarlenError` that names its line."""
        try:
            return self._rows.row(self._checked(index))
        except (DataError, OSError) as error:
            raise self._named(error) from None

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """Rows for a batch. A bad line fails in the collator, where `on_error: reject` can count it."""
        rows = []
        for index in indices:
            try:
                rows.append(self[index])
            except DataError as error:
                rows.append(BadRow(error))
        return rows

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def line(self, index: int) -> int | None:
        """The line, counted from 1, on which a row starts. Parquet has no lines, and gives None."""
        return self._rows.line(self._checked(index))

    def _checked(self, index: int) -> int:
        size = len(self._rows)
        if not -size <= operator.index(index) < size:
            raise IndexError(f"row {index} of a file with {size:,} rows")
        return index % size


def _open(path: Path, recipe: Recipe | None) -> Rows:
    if path.exists() and not path.is_file():
        raise DataError("this is a folder or a pipe. Give a data file, such as a manifest of the media files")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    head = next(as_utf8(path), b"")[:_HEAD]
    if suffix in (".parquet", ".pq") or head.startswith(b"PAR1\x15"):
        return ParquetRows(path)
    start = head.removeprefix(codecs.BOM_UTF8).lstrip()
    storage = open_text(path)
    if not start and len(head) < _HEAD:
        return TextRows(storage, ())
    if suffix in _DELIMITERS:
        return TableRows(storage, head, _DELIMITERS[suffix], recipe)
    if suffix == ".txt":
        if all(b"\t" in line for line in start.splitlines()[:2]):  # as spreadsheets save "Unicode text"
            return TableRows(storage, head, "\t", recipe)
        return TextRows(storage, line_spans(storage.scan()))
    if suffix in (".json", ".jsonl", ".ndjson") or start.startswith((b"{", b"[")):
        return open_json(storage, start or b" ", named_lines=suffix in (".jsonl", ".ndjson"))
    raise DataError(
        "the name does not tell the format. Save the data as .jsonl, .json, .csv, .tsv, .parquet or .txt, "
        "gzipped or not"
    )
