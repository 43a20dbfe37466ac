"""Parquet and Arrow files, as memory-mapped Arrow record batches."""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import IO, TYPE_CHECKING, cast

from varlen._util.extras import require
from varlen.errors import DataError, MissingExtraError
from varlen.io.tables.rows import Row
from varlen.io.tables.storage import Scratch, StampedFile, UnpackedStorage, is_gzipped, unzipped

if TYPE_CHECKING:
    import pyarrow

PARQUET_START = b"PAR1"
ARROW_FILE_START = b"ARROW1"
_BATCH_BYTES = 8 << 20  # about what is held in memory while Parquet is unpacked
_BATCH_ROWS = 8192


def _arrow(module: str = "pyarrow") -> ModuleType:
    return require(module, "cli", "Reading Parquet or Arrow")


def _faults() -> tuple[type[Exception], ...]:
    return _arrow().ArrowException, OSError, ValueError, OverflowError, KeyError


@contextlib.contextmanager
def _decoding(form: str) -> Iterator[None]:
    faults = _faults()
    try:
        yield
    except (DataError, MissingExtraError):
        raise
    except faults as error:
        raise DataError(f"this is not a whole {form} file ({error}). Write or copy it again") from None


class ArrowRows:
    """An uncompressed Arrow file is mapped in place.

    Parquet must decode a whole row group to give one row, so it is unpacked once into an Arrow file.
    So is an Arrow file that is compressed.
    """

    def __init__(self, file: StampedFile, scratch: Scratch, parquet: bool) -> None:
        self.file = file
        self._copy: UnpackedStorage | None = None
        self._batches: list[pyarrow.RecordBatch] | None = None
        self._starts: list[int] = []
        with _decoding("Parquet" if parquet else "Arrow"):
            if parquet or is_gzipped(file.path) or _is_compressed(file.path):
                self._copy = UnpackedStorage(file, _unpack_parquet if parquet else _unpack_arrow, scratch)
                for _ in self._copy.scan():
                    pass
            else:
                for batch in self.batches():
                    batch.validate(full=True)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_batches": None}

    def batches(self) -> list[pyarrow.RecordBatch]:
        """The record batches: at least one, which may be empty."""
        if self._copy is None:
            self.file.check()  # a map of a file that was cut short would crash the process
        if self._batches is None:
            reader = _ipc_reader(_mapped(self.file.path) if self._copy is None else self._copy.view())
            batches = list(reader) or [_arrow().RecordBatch.from_pylist([], schema=reader.schema)]
            self._starts = [0, *itertools.accumulate(map(len, batches))]
            self._batches = batches
        return self._batches

    def __len__(self) -> int:
        if not self._starts:
            self.batches()
        return self._starts[-1]

    def line(self, index: int) -> None:
        return None

    def rows(self, indices: Sequence[int]) -> list[object]:
        """Neighbouring rows are converted together, which is several times as fast."""
        batches, rows = self.batches(), list[object]()
        while len(rows) < len(indices):
            at, first = len(rows), indices[len(rows)]
            number = bisect.bisect_right(self._starts, first) - 1
            most, count = min(len(indices) - at, self._starts[number + 1] - first), 1
            while count < most and indices[at + count] == first + count:
                count += 1
            rows += _converted(batches[number].slice(first - self._starts[number], count), first)
        return rows


def joined_table(files: Iterable[ArrowRows]) -> pyarrow.Table | None:
    """The files as one table, without a copy. None if their columns or types differ."""
    batches = [batch for file in files for batch in file.batches()]
    if any(not batch.schema.equals(batches[0].schema) for batch in batches):
        return None
    return _arrow().Table.from_batches(batches)


def _converted(batch: pyarrow.RecordBatch, first: int) -> list[object]:
    try:
        return list(map(Row, batch.to_pylist()))
    except _faults() as error:
        if len(batch) == 1:
            return [DataError(f"row {first + 1} cannot be read ({error}). Remove it")]
    return [row for at in range(len(batch)) for row in _converted(batch.slice(at, 1), first + at)]


def _mapped(path: Path) -> pyarrow.Buffer:
    """The buffer stays valid after the file is closed."""
    with _arrow().memory_map(str(path)) as file:
        return file.read_buffer()


def _ipc_reader(source: pyarrow.Buffer | memoryview | IO[bytes]) -> pyarrow.RecordBatchReader:
    """Reads Arrow's file format, and its stream format, in which `datasets` saves."""
    arrow = _arrow()
    is_buffer = isinstance(source, memoryview | arrow.Buffer)
    file = arrow.BufferReader(arrow.py_buffer(source)) if is_buffer else cast("IO[bytes]", source)
    start = file.read(len(ARROW_FILE_START))
    file.seek(0)
    if start != ARROW_FILE_START:
        return arrow.ipc.open_stream(file)
    reader = arrow.ipc.open_file(file)
    return arrow.RecordBatchReader.from_batches(reader.schema, map(reader.get_batch, range(reader.num_record_batches)))


def _is_compressed(path: Path) -> bool:
    """Whether reading the first batch gives buffers outside the map, as Feather's default compression does."""
    whole = _mapped(path)
    first = next((batch for batch in _ipc_reader(whole) if len(batch)), None)
    buffers = [buffer for column in (first.columns if first else ()) for buffer in column.buffers() if buffer]
    return any(not 0 <= buffer.address - whole.address < whole.size for buffer in buffers)


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    if not is_gzipped(path):
        with path.open("rb") as file:
            yield file
        return
    with tempfile.TemporaryFile() as copy:
        copy.writelines(unzipped(path))
        copy.seek(0)
        yield copy


def _unpack_parquet(path: Path) -> Iterator[bytes]:
    with _seekable(path) as file:
        source = _arrow("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        about = source.metadata
        size = sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
        rows = min(max(_BATCH_BYTES * about.num_rows // max(size, 1), 1), _BATCH_ROWS)
        yield from _as_arrow_file(source.schema_arrow, source.iter_batches(rows, use_threads=False))


def _unpack_arrow(path: Path) -> Iterator[bytes]:
    with _seekable(path) as file:
        reader = _ipc_reader(file)
        yield from _as_arrow_file(reader.schema, reader)


class _CollectingFile(io.RawIOBase):
    """A file that only collects what is written to it."""

    def __init__(self) -> None:
        self.written: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.written.append(data)
        return len(data)


def _as_arrow_file(schema: pyarrow.Schema, batches: Iterable[pyarrow.RecordBatch]) -> Iterator[bytes]:
    ipc, sink = _arrow().ipc, _CollectingFile()
    # Only the stream format lets each batch have a dictionary of its own.
    new_writer = ipc.new_stream if "dictionary<" in str(schema.types) else ipc.new_file
    with new_writer(sink, schema) as writer:
        for batch in batches:
            batch.validate(full=True)
            writer.write_batch(batch)
            yield from sink.written
            sink.written.clear()
    yield from sink.written
