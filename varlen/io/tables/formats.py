"""Which files a path, a list, a glob or a folder names, and the reader for each. A new format is added here."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from varlen.errors import DataError, brief
from varlen.io.files import BLANK, File
from varlen.io.tables import conll
from varlen.io.tables.arrow import ARROW_FILE_START, PARQUET_START, ArrowRows
from varlen.io.tables.json_rows import JsonRows, holds_lines
from varlen.io.tables.rows import ReadOptions
from varlen.io.tables.storage import Rows, Scratch, TextRows
from varlen.io.tables.table import TableRows
from varlen.io.tables.tokens import TokenRows

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_TOKENS = (".bin", ".idx", ".npy")
_PARQUET = (".parquet", ".pq")
_ARROW = (".arrow", ".feather", ".ipc")
_JSON_LINES = (".jsonl", ".ndjson")
_CONLL = (".conll", ".conllu", ".conllx", ".iob", ".iob2", ".bio")
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t;,|", ".tab": "\t", ".psv": "|"}
_SUFFIXES = (*_PARQUET, *_ARROW, *_JSON_LINES, ".json", *_DELIMITERS, *_CONLL, ".txt")
_HEAD = 1 << 18  # characters from which a file's format is told
# What lies beside the data in a folder: hidden files, markers, notes, and the metadata and caches of `datasets`.
_BESIDE_DATA = re.compile(
    r"[._].*|(readme|licen[cs]e|notice)\b.*|(state|dataset_infos?|dataset_dict)\.json|cache-\w+\.arrow", re.IGNORECASE
).fullmatch


def list_files(paths: Paths) -> list[str]:
    """A list keeps its order. The files of a glob or a folder are sorted by name."""
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable) else list(paths)
    if not given:
        raise DataError("the list of data files is empty. Give at least one")
    names = [name for path in given for name in _expanded(path)]
    indices = {name.removesuffix(".bin") + ".idx" for name in names if name.endswith(".bin")}
    return [name for name in names if name not in indices]  # Megatron's two files are one


def is_glob(name: str) -> bool:
    """A file's real name wins over a pattern that is spelt the same."""
    return glob.escape(name) != name and not os.path.lexists(os.path.expanduser(name))


def _expanded(given: object) -> list[str]:
    if not isinstance(given, str | os.PathLike):
        raise DataError(f"{brief(given)} is not a path. Give a file, a folder, a glob, or a list of them")
    name, path = os.fspath(given), os.path.expanduser(given)
    if os.path.isdir(path):
        return _in_folder(name)
    if not os.path.lexists(path) and os.path.isfile(path + ".idx"):  # Megatron names its files by their prefix
        return [name + ".idx"]
    if found := sorted(filter(os.path.isfile, glob.glob(path, recursive=True))) if is_glob(name) else [name]:
        return found
    raise DataError("no file has this name or matches this pattern. Check the path", path=name)


def _in_folder(name: str) -> list[str]:
    files = [path for path in sorted(Path(name).expanduser().iterdir()) if not _BESIDE_DATA(path.name)]
    for suffixes in _SUFFIXES, _TOKENS:  # beside a manifest, .npy files are its media
        if found := [
            os.path.join(name, path.name) for path in files if _suffix(path) in suffixes and not path.is_dir()
        ]:
            return found
    raise DataError(
        "this folder holds no data file. Give a manifest of the media files, or for files in its "
        f"sub-folders a glob such as {os.path.join(name, '**', '*.parquet')!r}",
        path=name,
    )


def _suffix(path: Path) -> str:
    """`.csv` for `Train.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_rows(file: File, scratch: Scratch, options: ReadOptions) -> Rows:
    """The file's name tells its format, and where that is unknown its first bytes."""
    suffix = _suffix(file.path)
    if suffix in _TOKENS:
        options.allow_only("a token file", "dtype", "separator")
        return TokenRows(file, options)
    with file.unzipped() as binary:
        start = binary.read(8)
    parquet = suffix in _PARQUET or start.startswith(PARQUET_START + b"\x15")
    if parquet or suffix in _ARROW or start.startswith(ARROW_FILE_START + b"\0"):
        options.allow_only("Parquet" if parquet else "Arrow")
        return ArrowRows(file, scratch, parquet)
    with file.text() as text:
        head = text.read(_HEAD).lstrip(BLANK)
        if not head and not text.read(1):
            return TextRows(file, scratch)
    if suffix in _CONLL:
        options.allow_only("CoNLL", "columns")
        return conll.ConllRows(file, scratch, options.columns)
    if suffix in (".json", *_JSON_LINES) or (suffix not in _SUFFIXES and head.startswith(("{", "["))):
        options.allow_only("JSON", "rows")
        return JsonRows(file, scratch, holds_lines(head, suffix in _JSON_LINES), options)
    conll.refuse_under_another_name(head)
    # Spreadsheets save "Unicode text" as a .txt with tabs. A tab that only indents makes no table.
    lines = [line for line in head.splitlines() if line.strip()][:2]
    tabbed = suffix == ".txt" and all("\t" in line.lstrip() for line in lines)
    if suffix in _DELIMITERS or options.columns or tabbed:
        options.allow_only("a table", "columns", "quoted")
        return TableRows(file, scratch, _DELIMITERS.get(suffix, "\t|;," if options.columns else "\t"), options)
    if suffix == ".txt":
        options.allow_only("plain text")
        return TextRows(file, scratch)
    raise DataError(
        "the name does not tell the format. Save the data as .jsonl, .json, .csv, .tsv, .parquet, .arrow, "
        ".conll or .txt, gzipped or not, or as a token file: .bin, .idx or .npy"
    )
