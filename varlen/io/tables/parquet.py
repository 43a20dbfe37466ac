"""Parquet, through pyarrow."""

from __future__ import annotations

import bisect
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from varlen._util.extras import require
from varlen.io.tables.rows import DataError, Row
from varlen.io.tables.storage import Storage, is_gzipped, unzipped

_BLOCK = 64


def _arrow(module: str = "pyarrow") -> Any:
    return require(module, "cli", "Reading Parquet")


def _faults() -> tuple[type[Exception], ...]:
    return _arrow().ArrowException, OSError, ValueError, OverflowError, KeyError


def _blocks(path: Path) -> Iterator[bytes]:
    """The file as small Arrow streams. Parquet itself must decode a whole row group to give one row."""
    arrow, parquet = _arrow(), _arrow("pyarrow.parquet")
    storage = Storage(path, unzipped if is_gzipped(path) else None)
    file = storage.open()
    try:
        source = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for block in source.iter_batches(_BLOCK, use_threads=False):
            block.validate(full=True)
            sink = arrow.BufferOutputStream()
            with arrow.ipc.new_stream(sink, block.schema) as writer:
                writer.write_batch(block)
            yield sink.getvalue().to_pybytes()
    except _faults() as error:
        raise DataError(f"this is not a whole Parquet file ({error}). Write or copy it again") from None


def _open_block(data: bytes) -> Any:
    return _arrow().ipc.open_stream(data).read_next_batch()


class ParquetRows:
    def __init__(self, path: Path) -> None:
        self._storage = Storage(path, _blocks)
        self._offsets, self._firsts = array("q", [0]), array("q", [0])
        for data in self._storage.scan():
            self._offsets.append(self._offsets[-1] + len(data))
            self._firsts.append(self._firsts[-1] + len(_open_block(data)))
        self._last: tuple[int, list[Any] | None] = (-1, None)

    def __len__(self) -> int:
        return self._firsts[-1]

    def line(self, index: int) -> None:
        return None

    def row(self, index: int) -> Row:
        """A lone row is converted alone. A second from the same block means a pass in order: all are, once."""
        block = bisect.bisect_right(self._firsts, index) - 1
        within = index - self._firsts[block]
        last, rows = self._last
        if last != block or rows is None or rows[within] is None:
            data = _open_block(self._storage.read(*self._offsets[block : block + 2]))
            try:
                if last != block or rows is not None:
                    self._last = (block, None)
                    return Row(data.slice(within, 1).to_pylist()[0])
                rows = data.to_pylist()
            except _faults() as error:
                raise DataError(f"row {index + 1} or one near it cannot be read ({error}). Remove it") from None
            self._last = (block, rows)
        row, rows[within] = rows[within], None  # handed out once, so that no two callers share its lists
        return Row(row)
