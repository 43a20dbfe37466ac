"""An Arrow table as a data set whose rows are fetched a column at a time."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from varlen.io.arrow.chunks import Take, all_flat, as_arrays, as_python, number_type, row_by_row

if TYPE_CHECKING:
    import pyarrow as pa

Sample = dict[str, object]


class Numbers(enum.IntEnum):
    """The form in which a field wants a list of numbers."""

    STORED = enum.auto()  # a read-only view in the dtype of the file, for values that are only copied
    WIDE_INTEGERS = enum.auto()  # floats as they are stored, and integers widened
    WIDENED = enum.auto()  # an array in the dtype that a Python list would get, for values that are computed with
    PICTURES = enum.auto()  # as `STORED`, and a picture or video as its file, which the field opens itself
    PYTHON = enum.auto()  # as the data set gives it, for code of the user's


class ArrowTable:
    """A table whose rows are dicts of Python values. A data set that gives them in another form has a subclass."""

    _order: np.ndarray | None = None  # the table's row for each index, where the data set is shuffled or filtered
    can_change = False  # its values lie in a user's file, which is checked as they are fetched

    def __init__(self, table: pa.Table | pa.RecordBatch, order: np.ndarray | None = None) -> None:
        self.table, self._order, self.size = table, order, len(table)
        self.names: list[str] = table.schema.names

    def fetch(self, indices: Sequence[int]) -> RowBatch:
        if type(indices) is range:
            rows = np.arange(indices.start, indices.stop, indices.step)
        else:
            rows = np.fromiter(indices, np.int64, len(indices))
        return RowBatch(self, indices, rows if self._order is None else self._order[rows])

    def undecoded(self) -> ArrowTable:
        """The same rows with their values as they are stored, such as the path of a clip and not its sound."""
        return self

    def name_of(self, key: str) -> str | None:
        """The column that answers to `key`."""
        return key if key in self.names else None

    def samples(self, rows: RowBatch, names: Sequence[str]) -> list[Sample]:
        """These columns of the rows, as the data set gives them."""
        columns = {name: rows.column(name, Numbers.PYTHON) or () for name in names}
        return [{name: values[at] for name, values in columns.items()} for at in range(len(rows))]

    def reader(self, key: str, numbers: Numbers) -> Take | None:
        """What takes rows from the column or the struct's member at `key`. None if it takes whole samples to tell."""
        if (key, numbers) not in self._readers:
            self._readers[key, numbers] = self._find(key, numbers)
        return self._readers[key, numbers]

    @cached_property
    def _readers(self) -> dict[tuple[str, Numbers], Take | None]:
        return {}

    def _column(self, name: str, numbers: Numbers) -> pa.ChunkedArray | pa.Array | None:
        """None if the data set gives other values than it stores. Of equal names the last wins, as in a dict."""
        return self.table.column(self.table.schema.get_all_field_indices(name)[-1])

    def _find(self, key: str, numbers: Numbers) -> Take | None:
        first, *members = [key] if self.name_of(key) is not None else key.split(".")
        if (name := self.name_of(first)) is None or (column := self._column(name, numbers)) is None:
            return None
        for member in members:
            at = column.type.get_field_index(member) if hasattr(column.type, "get_field_index") else -1
            if at < 0 or column.null_count:
                return None
            column = column.flatten()[at]
        chunks, (dtype, depth) = list(filter(len, getattr(column, "chunks", [column]))), number_type(column.type)
        if dtype is None or not depth or numbers is Numbers.PYTHON:
            return row_by_row(chunks, as_python)
        take = row_by_row(chunks, as_arrays)
        if numbers is Numbers.STORED and depth == 1 and dtype.kind != "b":
            return all_flat(chunks, dtype, take)
        widened = {Numbers.WIDE_INTEGERS: "iu", Numbers.WIDENED: "iuf"}.get(numbers, "")
        if dtype.kind not in widened or dtype == np.uint64:
            return take
        wide = self._widest_float(name) if dtype.kind == "f" else np.int64
        return lambda rows: [each.astype(wide, copy=False) if type(each) is np.ndarray else each for each in take(rows)]

    def _widest_float(self, name: str) -> type[np.floating]:
        """The dtype of the floats in this column, once the data set has given them."""
        return np.float64


class JoinedTables(ArrowTable):
    """Tables end to end. Each reads its own rows, so a column that one of them lacks is missing there alone."""

    def __init__(self, parts: Sequence[ArrowTable], firsts: np.ndarray) -> None:
        self._parts, self._firsts, self.size = parts, firsts, int(firsts[-1])
        self.names = list(dict.fromkeys(name for part in parts for name in part.names))
        self.can_change = any(part.can_change for part in parts)

    def undecoded(self) -> ArrowTable:
        return JoinedTables([part.undecoded() for part in self._parts], self._firsts)

    def name_of(self, key: str) -> str | None:
        return key if any(part.name_of(key) is not None for part in self._parts) else None

    def samples(self, rows: RowBatch, names: Sequence[str]) -> list[Sample]:
        def of_part(part: ArrowTable, own: list[int]) -> list[Sample]:
            return part.samples(part.fetch(own), [name for name in map(part.name_of, names) if name is not None])

        return gather(self._parts, self._firsts, rows.rows, of_part)

    def _find(self, key: str, numbers: Numbers) -> Take | None:
        if not all(part.reader(key, numbers) for part in self._parts):
            return None
        return partial(gather, self._parts, self._firsts, take=lambda part, own: part.fetch(own).column(key, numbers))


def gather(parts: Sequence[Any], firsts: np.ndarray, rows: np.ndarray, take: Callable[[Any, list[int]], Any]) -> list:
    """Rows of parts that lie end to end, and start at `firsts`. `take(part, indices)` is asked once for each part."""
    numbers = firsts[1:].searchsorted(rows, "right")
    owners, within = numbers.tolist(), rows - firsts[numbers]
    found = {number: iter(take(parts[number], within[numbers == number].tolist())) for number in dict.fromkeys(owners)}
    return [next(found[number]) for number in owners]


class RowBatch(Sequence[Sample]):
    """Some rows of a table. The collator asks for a column at a time, and no row is built unless someone indexes it.

    Attributes:
        indices: the rows' indices in the data set, and `rows` their places in `table`, which never changes.
    """

    def __init__(self, table: ArrowTable, indices: Sequence[int], rows: np.ndarray) -> None:
        self.table, self.indices, self.rows = table, indices, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, at: Any) -> Any:
        return self.select(range(len(self))[at]) if isinstance(at, slice) else self.select([at])._samples[0]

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
