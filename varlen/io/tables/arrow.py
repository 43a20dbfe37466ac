"""Parquet and Arrow files, as Arrow columns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from types import ModuleType
from typing import IO, TYPE_CHECKING, cast

import numpy as np

from varlen._util.extras import require
from varlen.errors import DataError
from varlen.io.arrow.table import ArrowTable, Numbers, RowBatch, Sample
from varlen.io.files import File
from varlen.io.tables.rows import Row
from varlen.io.tables.storage import Rows, Scratch

if TYPE_CHECKING:
    import pyarrow
    from pyarrow.parquet import ParquetFile

PARQUET_START = b"PAR1"
ARROW_FILE_START = b"ARROW1"
MOST_IN_MEMORY = 256 << 20  # bytes of a data set's decoded Parquet. Writing a copy takes longer than decoding does
_BATCH_BYTES = 4 << 20  # about how much Parquet is decoded at a time. Larger batches are slower, in fresh memory


def _arrow(module: str = "pyarrow") -> ModuleType:
    return require(module, "cli", "Reading Parquet or Arrow")


@contextlib.contextmanager
def _decoding(form: str) -> Iterator[None]:
    faults = _arrow().ArrowException, OSError, ValueError, OverflowError, KeyError
    try:
        yield
    except faults as error:
        if isinstance(error, DataError) or getattr(error, "errno", None):  # the system's fault, and not the file's
            raise
        raise DataError(f"this is not a whole {form} file ({error}). Write or copy it again") from None


class ArrowRows(Rows):
    """An uncompressed Arrow file is mapped in place, and any other is unpacked once into one.

    But while a data set's Parquet is small, only the columns that are read are decoded, and they stay in memory.
    """

    def __init__(self, file: File, scratch: Scratch, parquet: bool) -> None:
        self.file, self._columns = file, dict[str, "pyarrow.ChunkedArray"]()
        with _decoding("Arrow"):
            self.in_place = not (parquet or file.is_gzipped or _is_compressed(file))
            if parquet:
                with _parquet(file) as source:
                    self.schema, self._size = _narrowed(source), source.metadata.num_rows
                    scratch.decoded_bytes += (decoded := _decoded_bytes(source))
                self._batch_rows = min(max(_BATCH_BYTES * self._size // decoded, 1), 8192)
            self._scratch = None if self.in_place or (parquet and scratch.decoded_bytes < MOST_IN_MEMORY) else scratch
            if self._scratch:
                unpack = partial(_unpack_parquet, self._batch_rows) if parquet else _unpack_arrow
                self.schema, self._size = scratch.add(file, unpack)
            elif self.in_place:
                self._mapped.validate(full=True)
                self.schema, self._size = self._mapped.schema, len(self._mapped)

    def __getstate__(self) -> dict[str, object]:
        return {name: each for name, each in vars(self).items() if name not in ("_mapped", "_table")} | {"_columns": {}}

    def __len__(self) -> int:
        return self._size

    def rows(self, indices: Sequence[int]) -> list[object]:
        with _decoding("Arrow or Parquet"):
            return list(self._table.fetch(indices))

    def columns(self, names: Sequence[str]) -> dict[str, pyarrow.ChunkedArray]:
        """At least these columns. Of equal names the last wins, as in a dict."""
        if self.in_place or self._scratch:
            self._columns = self._columns or dict(zip(self.schema.names, self._mapped.columns))
        elif missing := [name for name in names if name not in self._columns]:
            with self.file.naming_errors(), _parquet(self.file) as source:
                self._columns |= self._decode(source, missing)
        return self._columns

    def _decode(self, source: ParquetFile, names: list[str]) -> dict[str, pyarrow.ChunkedArray]:
        types, chunks = dict(zip(self.schema.names, self.schema.types)), {name: list[object]() for name in names}
        for batch in source.iter_batches(self._batch_rows, columns=list(chunks), use_threads=False):
            batch.validate(full=True)
            found = dict(zip(batch.schema.names, batch.columns))
            for name, own in chunks.items():
                own.append(found[name].cast(types[name]))
        columns = {name: _arrow().chunked_array(own, types[name]) for name, own in chunks.items()}
        if (rows := len(columns[names[0]])) != self._size:
            raise ValueError(f"it has {rows:,} rows, and its footer says {self._size:,}")
        return columns

    @cached_property
    def _mapped(self) -> pyarrow.Table:
        return _ipc_reader(self._scratch.view(self.file) if self._scratch else _contents(self.file)).read_all()

    @cached_property
    def _table(self) -> FileTable:
        return FileTable([self])


class FileTable(ArrowTable):
    """Files with one schema as one table, whose columns also answer in another case or with spaces."""

    def __init__(self, files: Sequence[ArrowRows]) -> None:
        self._files, self._ends = files, np.cumsum(list(map(len, files)))
        self.size, self.names = int(self._ends[-1]), files[0].schema.names
        self._folded, self.can_change = Row(zip(self.names, self.names)), any(file.in_place for file in files)

    def fetch(self, indices: Sequence[int]) -> RowBatch:
        batch = super().fetch(indices)
        for number in set(self._ends.searchsorted(batch.rows, "right").tolist()) if self.can_change else ():
            self._files[number].file.check()  # a map of a file that was cut short would crash the process
        return batch

    def name_of(self, key: str) -> str | None:
        return cast("str | None", self._folded.get(key))

    def samples(self, rows: RowBatch, names: Sequence[str]) -> list[Sample]:
        for file in self._files if len(names) > len(self._readers) else ():  # many columns are decoded in one go
            file.columns(names)
        return list(map(Row, super().samples(rows, names)))

    def _column(self, name: str, numbers: Numbers) -> pyarrow.ChunkedArray:
        columns = [file.columns([name])[name] for file in self._files]
        return _arrow().chunked_array([chunk for column in columns for chunk in column.chunks], columns[0].type)


def _contents(file: File) -> pyarrow.Buffer:
    """The file's map, which stays valid after it is closed; or what a gzipped one holds."""
    file.check()
    path = str(file.path)
    with _arrow().input_stream(path, "gzip") if file.is_gzipped else _arrow().memory_map(path) as opened:
        return opened.read_buffer()


def _ipc_reader(data: pyarrow.Buffer | memoryview) -> pyarrow.RecordBatchReader:
    """Reads Arrow's file format, and its stream format, in which `datasets` saves."""
    arrow = _arrow()
    if bytes(data[: len(ARROW_FILE_START)]) != ARROW_FILE_START:
        return arrow.ipc.open_stream(arrow.py_buffer(data))
    reader = arrow.ipc.open_file(arrow.py_buffer(data))
    return arrow.RecordBatchReader.from_batches(reader.schema, map(reader.get_batch, range(reader.num_record_batches)))


def _is_compressed(file: File) -> bool:
    """Whether reading the first batch gives buffers outside the map, as Feather's default compression does."""
    whole = _contents(file)
    first = next((batch for batch in _ipc_reader(whole) if len(batch)), None)
    buffers = [buffer for column in (first.columns if first else ()) for buffer in column.buffers() if buffer]
    return any(not 0 <= buffer.address - whole.address < whole.size for buffer in buffers)


@contextlib.contextmanager
def _parquet(file: File) -> Iterator[ParquetFile]:
    arrow = _arrow()
    file.check()
    with (
        _decoding("Parquet"),
        arrow.BufferReader(_contents(file)) if file.is_gzipped else arrow.OSFile(str(file.path)) as opened,
    ):
        yield _arrow("pyarrow.parquet").ParquetFile(
            opened, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )


def _column_chunks(source: ParquetFile) -> list[pyarrow.parquet.ColumnChunkMetaData]:
    groups = map(source.metadata.row_group, range(source.num_row_groups))
    return [group.column(at) for group in groups for at in range(group.num_columns)]


def _decoded_bytes(source: ParquetFile) -> int:
    """An estimate. The metadata counts a repeated text once, so the first rows are asked too."""
    first = next(source.iter_batches(16, use_threads=False), None)
    stated = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in _column_chunks(source))
    return max(stated, first.nbytes * source.metadata.num_rows // len(first) if first else 1)


def _narrowed(source: ParquetFile) -> pyarrow.Schema:
    """Lists of int64 become lists of int32 where the file's statistics allow, which halves the size of token ids."""
    arrow, schema, wide = _arrow(), source.schema_arrow, set()
    for chunk in _column_chunks(source):
        known = chunk.statistics if chunk.physical_type == "INT64" else None
        fits = known and known.has_min_max and known.min_raw >= -(2**31) and known.max_raw < 2**31
        if not (fits or (known and not known.num_values)):
            wide.add(chunk.path_in_schema.rsplit(".", 2)[0])
    for at, field in enumerate(schema):
        if field.type == arrow.list_(arrow.int64()) and field.name not in wide:
            schema = schema.set(at, field.with_type(arrow.list_(arrow.int32())))
    return schema


def _unpack_parquet(batch_rows: int, file: File, copy: IO[bytes]) -> tuple[pyarrow.Schema, int]:
    with _parquet(file) as source:
        return _write(_narrowed(source), source.iter_batches(batch_rows), copy)


def _unpack_arrow(file: File, copy: IO[bytes]) -> tuple[pyarrow.Schema, int]:
    with _decoding("Arrow"):
        reader = _ipc_reader(_contents(file))
        return _write(reader.schema, reader, copy)


def _write(
    schema: pyarrow.Schema, batches: Iterable[pyarrow.RecordBatch], copy: IO[bytes]
) -> tuple[pyarrow.Schema, int]:
    """Write the batches in Arrow's stream format, and give the schema and the number of rows."""
    rows = 0
    with _arrow().ipc.new_stream(copy, schema) as writer:
        for batch in batches:
            batch.validate(full=True)
            writer.write_batch(batch if batch.schema == schema else batch.cast(schema))
            rows += len(batch)
    return schema, rows
