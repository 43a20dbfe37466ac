"""Chooses the reader for one file, by its name and its first bytes. A new format is added here."""

from __future__ import annotations

import codecs
from pathlib import Path

from varlen.errors import DataError
from varlen.io.tables import conll
from varlen.io.tables.arrow import ARROW_FILE_START, PARQUET_START, ArrowRows
from varlen.io.tables.json_rows import open_json
from varlen.io.tables.rows import ReadOptions, Rows
from varlen.io.tables.storage import Scratch, StampedFile, unzipped
from varlen.io.tables.table import TableRows
from varlen.io.tables.text import TextRows, as_utf8, line_spans, open_text

_PARQUET = (".parquet", ".pq")
_ARROW = (".arrow", ".feather", ".ipc")
_JSON_LINES = (".jsonl", ".ndjson")
_ANY_DELIMITER = "\t|;,"
_DELIMITERS = {".csv": ",\t;|", ".tsv": "\t;,|", ".tab": "\t", ".psv": "|"}
SUFFIXES = (*_PARQUET, *_ARROW, *_JSON_LINES, ".json", *_DELIMITERS, *conll.SUFFIXES, ".txt")
_HEAD = 1 << 18  # bytes from which a file's layout is told


def suffix_of(path: Path) -> str:
    """`.csv` for `Train.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_rows(file: StampedFile, scratch: Scratch, options: ReadOptions) -> Rows:
    if not file.path.is_file():
        raise DataError("this is a pipe or a device. Save its content as a file")
    suffix, start = suffix_of(file.path), next(unzipped(file.path, 8), b"")
    parquet = suffix in _PARQUET or start.startswith(PARQUET_START + b"\x15")
    if parquet or suffix in _ARROW or start.startswith(ARROW_FILE_START + b"\0"):
        _refuse_unused(options, "Parquet" if parquet else "Arrow")
        return ArrowRows(file, scratch, parquet)
    return _open_text_rows(file, scratch, options, suffix)


def _open_text_rows(file: StampedFile, scratch: Scratch, options: ReadOptions, suffix: str) -> Rows:
    head = next(as_utf8(file.path), b"")[:_HEAD]
    start = head.removeprefix(codecs.BOM_UTF8).lstrip()
    storage = open_text(file, scratch)
    if not start and len(head) < _HEAD:
        return TextRows(storage, ())
    if suffix in conll.SUFFIXES:
        _refuse_unused(options, "CoNLL", takes="columns")
        return conll.ConllRows(storage, options.columns)
    if suffix in (".json", *_JSON_LINES) or (suffix not in SUFFIXES and start.startswith((b"{", b"["))):
        _refuse_unused(options, "JSON", takes="rows")
        return open_json(storage, start or b" ", suffix in _JSON_LINES, options)
    conll.refuse_under_another_name(start)
    # Spreadsheets save "Unicode text" as a .txt with tabs. A tab that only indents makes no table.
    lines = [line.rstrip(b" ") for line in start.splitlines() if line.strip()][:2]
    tabbed = suffix == ".txt" and all(b"\t" in line.lstrip() for line in lines)
    if suffix in _DELIMITERS or options.columns or tabbed:
        _refuse_unused(options, "a table", takes="columns")
        return TableRows(storage, head, _DELIMITERS.get(suffix, _ANY_DELIMITER if options.columns else "\t"), options)
    if suffix == ".txt":
        _refuse_unused(options, "plain text")
        return TextRows(storage, line_spans(storage.scan()))
    raise DataError(
        "the name does not tell the format. Save the data as .jsonl, .json, .csv, .tsv, .parquet, .arrow, "
        ".conll or .txt, gzipped or not"
    )


def _refuse_unused(options: ReadOptions, form: str, takes: str = "") -> None:
    if options.columns and takes != "columns":
        raise DataError(f"columns= (--columns) is for a table without a header, and this is {form}. Leave it out")
    if options.rows and takes != "rows":
        raise DataError(f"rows= (--rows) is for a JSON file, and this is {form}. Leave it out")
