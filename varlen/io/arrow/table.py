"""An Arrow table as a data set whose rows are fetched a column at a time."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from operator import getitem, sub
from typing import TYPE_CHECKING, Protocol, overload

import numpy as np

from varlen.io.arrow.chunks import ListChunk, number_type, python_chunk
from varlen.io.ragged import Ragged

if TYPE_CHECKING:
    import pyarrow as pa

Sample = dict[str, object]
_Take = Callable[[np.ndarray], Sequence[object]]


class Numbers(enum.IntEnum):
    """The form in which a field wants a list of numbers."""

    STORED = enum.auto()  # a read-only view in the dtype of the file, for values that are only copied
    WIDE_INTEGERS = enum.auto()  # floats as they are stored, and integers widened
    WIDENED = enum.auto()  # an array in the dtype that a Python list would get, for values that are computed with
    PYTHON = enum.auto()  # as the data set gives it, for code of the user's


class _Chunk(Protocol):
    def __getitem__(self, row: int, /) -> object: ...


class _Chunks(dict[int, _Chunk]):
    """A column's chunks by number. Each is opened when it is first read, so that a large file opens at once."""

    def __init__(self, column: pa.ChunkedArray, opener: Callable[[pa.Array], _Chunk]) -> None:
        self._arrays = [chunk for chunk in column.chunks if len(chunk)]
        self._firsts = np.cumsum([0, *map(len, self._arrays)])
        self._ends, self._opener = self._firsts[1:], opener

    def __missing__(self, number: int) -> _Chunk:
        self[number] = chunk = self._opener(self._arrays[number])
        return chunk

    def locate(self, rows: np.ndarray) -> tuple[list[int], list[int]]:
        """Each row's chunk, and its row in that chunk."""
        if len(self._arrays) == 1:
            return [0] * len(rows), rows.tolist()
        numbers = self._ends.searchsorted(rows, "right")
        return numbers.tolist(), (rows - self._firsts[numbers]).tolist()

    def take(self, rows: np.ndarray) -> list[object]:
        return [self[number][row] for number, row in zip(*self.locate(rows))]


class _FlatLists:
    """Takes rows of a column of lists of numbers as a `Ragged`, in loops that all run in C."""

    def __init__(self, chunks: _Chunks, dtype: np.dtype) -> None:
        self._chunks, self._dtype = chunks, dtype
        # Of the chunks that are open and have no null, by number: where rows start, where they stop, and the numbers.
        self._starts: dict[int, memoryview] = {}
        self._stops: dict[int, memoryview] = {}
        self._steps: dict[int, memoryview] = {}

    def take(self, rows: np.ndarray) -> Sequence[object]:
        numbers, own = self._chunks.locate(rows)
        try:
            starts = list(map(getitem, map(self._starts.__getitem__, numbers), own))
        except KeyError:
            return self.take(rows) if all(map(self._open, set(numbers))) else self._chunks.take(rows)
        stops = list(map(getitem, map(self._stops.__getitem__, numbers), own))
        buffers = map(getitem, map(self._steps.__getitem__, numbers), map(slice, starts, stops))
        return Ragged(buffers, list(map(sub, stops, starts)), self._dtype)

    def _open(self, number: int) -> bool:
        chunk = self._chunks[number]
        if not isinstance(chunk, ListChunk) or chunk.steps is None:
            return False
        self._steps[number], self._stops[number] = chunk.steps.data, chunk.offsets[1:]
        self._starts[number] = chunk.offsets
        return True


class ArrowTable:
    """A table whose rows are dicts of Python values. A data set that gives them in another form has a subclass.

    `order` holds the table's row for each index, where the data set is shuffled or filtered.
    """

    def __init__(self, table: pa.Table, order: np.ndarray | None = None) -> None:
        self.table, self._order = table, order
        self.names: list[str] = table.column_names
        self._readers: dict[tuple[str, Numbers], _Take | None] = {}

    def fetch(self, indices: Sequence[int]) -> RowBatch:
        rows = (
            np.arange(indices.start, indices.stop, indices.step) if type(indices) is range else np.array(indices, int)
        )
        return RowBatch(self, indices, rows if self._order is None else self._order[rows].astype(int))

    def name_of(self, key: str) -> str | None:
        """The column that answers to `key`."""
        return key if key in self.names else None

    def is_plain(self, name: str, numbers: Numbers) -> bool:
        """Whether the data set gives this column's values as they are stored."""
        return True

    def widest_float(self, name: str) -> type[np.floating]:
        """The dtype of the floats in this column, once the data set has given them."""
        return np.float64

    def samples(self, rows: RowBatch, names: Sequence[str]) -> list[Sample]:
        """These columns of the rows, as the data set gives them."""
        columns = {name: rows.column(name, Numbers.PYTHON) or () for name in names}
        return [{name: values[at] for name, values in columns.items()} for at in range(len(rows))]

    def reader(self, key: str, numbers: Numbers) -> _Take | None:
        """What takes rows from the column or the struct's member at `key`. None if it takes whole samples to tell."""
        if (key, numbers) not in self._readers:
            self._readers[key, numbers] = self._find(key, numbers)
        return self._readers[key, numbers]

    def _find(self, key: str, numbers: Numbers) -> _Take | None:
        name, members = self.name_of(key), []
        if name is None:
            first, *members = key.split(".")
            name = self.name_of(first)
        if name is None or not self.is_plain(name, numbers):
            return None
        column = self.table.column(len(self.names) - 1 - self.names[::-1].index(name))  # as in a dict, the last wins
        for member in members:
            at = column.type.get_field_index(member) if hasattr(column.type, "get_field_index") else -1
            if at < 0 or column.null_count:
                return None
            column = column.flatten()[at]
        return self._open(name, column, numbers)

    def _open(self, name: str, column: pa.ChunkedArray, numbers: Numbers) -> _Take:
        dtype, depth = number_type(column.type) or (None, 0)
        if dtype is None or not depth or numbers is Numbers.PYTHON:
            return _Chunks(column, python_chunk).take
        chunks = _Chunks(column, partial(ListChunk, bits=dtype.kind == "b"))
        if numbers is Numbers.STORED and depth == 1:
            return _FlatLists(chunks, dtype).take
        take = chunks.take
        wide = np.dtype(self.widest_float(name) if dtype.kind == "f" else np.int64)
        as_stored = {Numbers.STORED: "iufb", Numbers.WIDE_INTEGERS: "fb", Numbers.WIDENED: "b"}[numbers]
        if dtype.kind in as_stored or dtype == np.uint64:
            return take
        return lambda rows: [each.astype(wide, copy=False) if type(each) is np.ndarray else each for each in take(rows)]


class RowBatch(Sequence[Sample]):
    """Some rows of a table. The collator asks for a column at a time, and no row is built unless someone indexes it.

    Attributes:
        indices: the rows' indices in the data set, and `rows` their places in `table`, which never changes.
    """

    def __init__(self, table: ArrowTable, indices: Sequence[int], rows: np.ndarray) -> None:
        self.table, self.indices, self.rows = table, indices, rows

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, at: int) -> Sample: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Sample]: ...
    def __getitem__(self, at: int | slice) -> Sample | Sequence[Sample]:
        if isinstance(at, slice):
            return RowBatch(self.table, self.indices[at], self.rows[at])
        return self.table.samples(self.select([at]), self.table.names)[0]

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._samples)

    @cached_property
    def _samples(self) -> list[Sample]:
        return self.table.samples(self, self.table.names)

    def select(self, places: Sequence[int]) -> RowBatch:
        return RowBatch(self.table, [self.indices[at] for at in places], self.rows[list(places)])

    def column(self, key: object, numbers: Numbers) -> Sequence[object] | None:
        """Each row's value at `key`, or None if it must be looked up in `holding(key)`."""
        read = self.table.reader(key, numbers) if isinstance(key, str) else None
        return None if read is None else read(self.rows)

    def holding(self, key: object) -> list[Sample]:
        """The rows with only the columns in which `key`, or a path that starts with it, can be found."""
        words = str(key).split(".")
        names = (self.table.name_of(".".join(words[:count])) for count in range(1, len(words) + 1))
        return self.table.samples(self, [name for name in names if name is not None])
