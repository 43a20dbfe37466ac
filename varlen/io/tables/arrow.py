"""Parquet and Arrow files, as memory-mapped Arrow record batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import IO, TYPE_CHECKING, cast

from varlen._util.extras import require
from varlen.errors import DataError
from varlen.io.arrow import ArrowTable
from varlen.io.files import File
from varlen.io.tables.rows import Row
from varlen.io.tables.storage import Rows, Scratch

if TYPE_CHECKING:
    import pyarrow

PARQUET_START = b"PAR1"
ARROW_FILE_START = b"ARROW1"
_BATCH_BYTES = 4 << 20  # about what is held while Parquet is unpacked. Larger batches are slower, in fresh memory
_BATCH_ROWS = 8192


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
    """An uncompressed Arrow file is mapped in place.

    Parquet must decode a whole row group to give one row, so it is unpacked once into an Arrow file.
    So is an Arrow file that is compressed.
    """

    def __init__(self, file: File, scratch: Scratch, parquet: bool) -> None:
        self.file, self._table = file, cast("ArrowTable | None", None)
        with _decoding("Arrow"):
            self._scratch = scratch if parquet or file.is_gzipped or _is_compressed(file) else None
            if self._scratch:
                self._size = scratch.add(file, _unpack_parquet if parquet else _unpack_arrow)
            else:
                self.opened().table.validate(full=True)
                self._size = self.opened().size

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_table": None}

    def opened(self) -> ArrowTable:
        if self._scratch is None:
            self.file.check()  # a map of a file that was cut short would crash the process
        if self._table is None:
            data = self._scratch.view(self.file) if self._scratch else _contents(self.file)
            self._table = ArrowTable(_ipc_reader(data).read_all())
        return self._table

    def __len__(self) -> int:
        return self._size

    def rows(self, indices: Sequence[int]) -> list[object]:
        with _decoding("Arrow or Parquet"):
            return list(map(Row, self.opened().fetch(indices)))


def joined_table(files: Iterable[ArrowRows]) -> pyarrow.Table | None:
    """The files as one table, without a copy. None if their columns or types differ."""
    tables = [file.opened().table for file in files]
    return _arrow().concat_tables(tables) if all(each.schema.equals(tables[0].schema) for each in tables) else None


def _contents(stored: File) -> pyarrow.Buffer:
    """The file's map, which stays valid after it is closed; or what a gzipped one holds."""
    with (
        _arrow().input_stream(str(stored.path), "gzip")
        if stored.is_gzipped
        else _arrow().memory_map(str(stored.path)) as file
    ):
        return file.read_buffer()


def _ipc_reader(data: pyarrow.Buffer | memoryview) -> pyarrow.RecordBatchReader:
    """Reads Arrow's file format, and its stream format, in which `datasets` saves."""
    arrow = _arrow()
    if bytes(data[: len(ARROW_FILE_START)]) != ARROW_FILE_START:
        return arrow.ipc.open_stream(arrow.py_buffer(data))
    reader = arrow.ipc.open_file(arrow.py_buffer(data))
    return arrow.RecordBatchReader.from_batches(reader.schema, map(reader.get_batch, range(reader.num_record_batches)))


def _is_compressed(stored: File) -> bool:
    """Whether reading the first batch gives buffers outside the map, as Feather's default compression does."""
    whole = _contents(stored)
    first = next((batch for batch in _ipc_reader(whole) if len(batch)), None)
    buffers = [buffer for column in (first.columns if first else ()) for buffer in column.buffers() if buffer]
    return any(not 0 <= buffer.address - whole.address < whole.size for buffer in buffers)


def _unpack_parquet(stored: File, copy: IO[bytes]) -> int:
    arrow, parquet = _arrow(), _arrow("pyarrow.parquet")
    with (
        _decoding("Parquet"),
        arrow.BufferReader(_contents(stored)) if stored.is_gzipped else arrow.OSFile(str(stored.path)) as file,
    ):
        source = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        groups = list(map(source.metadata.row_group, range(source.num_row_groups)))
        chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
        size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
        rows = min(max(_BATCH_BYTES * source.metadata.num_rows // max(size, 1), 1), _BATCH_ROWS)
        return _write(_narrowed(source.schema_arrow, chunks), source.iter_batches(rows), copy)


def _narrowed(schema: pyarrow.Schema, chunks: Iterable[pyarrow.parquet.ColumnChunkMetaData]) -> pyarrow.Schema:
    """Lists of int64 become lists of int32 where the file's statistics allow, which halves the copy of token ids."""
    arrow, wide = _arrow(), set()
    for chunk in chunks:
        known = chunk.statistics if chunk.physical_type == "INT64" else None
        fits = known and known.has_min_max and known.min_raw >= -(2**31) and known.max_raw < 2**31
        if not (fits or (known and not known.num_values)):
            wide.add(chunk.path_in_schema.rsplit(".", 2)[0])
    for at, field in enumerate(schema):
        if field.type == arrow.list_(arrow.int64()) and field.name not in wide:
            schema = schema.set(at, field.with_type(arrow.list_(arrow.int32())))
    return schema


def _unpack_arrow(stored: File, copy: IO[bytes]) -> int:
    with _decoding("Arrow"):
        reader = _ipc_reader(_contents(stored))
        return _write(reader.schema, reader, copy)


def _write(schema: pyarrow.Schema, batches: Iterable[pyarrow.RecordBatch], copy: IO[bytes]) -> int:
    """Write the batches in Arrow's stream format, and return the number of rows."""
    rows = 0
    with _arrow().ipc.new_stream(copy, schema) as writer:
        for batch in batches:
            batch.validate(full=True)
            writer.write_batch(batch if batch.schema == schema else batch.cast(schema))
            rows += len(batch)
    return rows
