"""Taking rows from an Arrow column's chunks, without going through Arrow's own scalars where they hold numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from varlen.io.ragged import Ragged

if TYPE_CHECKING:
    import pyarrow as pa

Take = Callable[[np.ndarray], Sequence[object]]
RowAt = Callable[[int], object]


def row_by_row(chunks: Sequence[pa.Array], opener: Callable[[pa.Array], RowAt]) -> Take:
    """Each chunk is opened when it is first read, so that a large file opens at once."""
    firsts = np.cumsum([0, *map(len, chunks)])
    opened = cache(lambda number: opener(_without_extension(chunks[number])))

    def take(rows: np.ndarray) -> list[object]:
        numbers = firsts[1:].searchsorted(rows, "right")
        return [opened(number)(row) for number, row in zip(numbers.tolist(), (rows - firsts[numbers]).tolist())]

    return take


def as_python(values: pa.Array) -> RowAt:
    """Values of any type, as Arrow turns them into Python objects."""
    if not values.null_count and str(values.type).startswith(("int", "uint", "float", "double")):
        return values.to_numpy().data.__getitem__
    return lambda row: values[row].as_py()


def as_arrays(lists: pa.Array) -> RowAt:
    """Lists of numbers, or of frames, as views of the chunk's one buffer. What has no shape is given as a list."""
    offsets, items = _unnest(lists)
    # Arrow packs booleans into bits, so they have no view, and a copy of a whole chunk would stay in memory.
    steps, bounds = None if lists.null_count or number_type(lists.type)[0] == "bool" else _stacked(items), offsets.data

    def row_at(row: int) -> object:
        start, stop = bounds[row], bounds[row + 1]
        if steps is not None and start < stop:  # an empty row is `[]`, which tells neither dtype nor shape
            return steps[start:stop]
        own = _stacked(items.slice(start, stop - start)) if lists[row].is_valid and start < stop else None
        return lists[row].as_py() if own is None else own

    return row_at


def all_flat(chunks: Sequence[pa.Array], dtype: np.dtype, otherwise: Take) -> Take:
    """Lists of numbers as a `Ragged`, unless one of those taken is or holds a null. This copies the offsets."""
    unnested = [_unnest(_without_extension(chunk)) for chunk in chunks]
    ends, buffers = np.cumsum(list(map(len, chunks))), [_numbers(items) for _, items in unnested]
    # Each chunk has one more offset than rows, so a row's is at its number plus that of its chunk.
    offsets = np.concatenate([*(own for own, _ in unnested), np.zeros(1, np.int32)])
    next_offsets, has_null = offsets[1:], None
    if any(chunk.null_count or items.null_count for chunk, (_, items) in zip(chunks, unnested)):
        has_null = np.concatenate([_has_null(chunk, *own) for chunk, own in zip(chunks, unnested)])

    def take(rows: np.ndarray) -> Sequence[object]:
        if has_null is not None and has_null[rows].any():
            return otherwise(rows)
        numbers = ends.searchsorted(rows, "right")
        starts, stops = offsets[at := rows + numbers], next_offsets[at]
        return Ragged(buffers, (stops - starts).tolist(), dtype, spans=np.array([numbers, starts, stops]))

    return take


def _numbers(items: pa.Array) -> memoryview:
    """A view of the numbers, with any value where one is null."""
    return items.from_buffers(items.type, len(items), [None, items.buffers()[1]], offset=items.offset).to_numpy().data


def _has_null(lists: pa.Array, offsets: np.ndarray, items: pa.Array) -> np.ndarray:
    """True for each list that is null or holds a null."""
    found = np.array(lists.is_null())
    if items.null_count:
        found[offsets.searchsorted(np.flatnonzero(items.is_null()), "right") - 1] = True
    return found


def number_type(kind: pa.DataType) -> tuple[np.dtype | None, int]:
    """The dtype of a number or of nested lists of numbers, or else None; and how deep the lists go."""
    from pyarrow import types

    depth = len(kind.shape) - 1 if _is_tensor(kind) else 0
    kind = kind.storage_type if _is_array_feature(kind) or _is_tensor(kind) else kind
    while _is_list(kind):
        kind, depth = kind.value_type, depth + 1
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return np.dtype(kind.to_pandas_dtype()) if is_number else None, depth


def _is_tensor(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor"


def _is_array_feature(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", "").startswith("datasets.features.features.Array")


def _is_list(kind: pa.DataType) -> bool:
    return str(kind).startswith(("list<", "large_list<", "fixed_size_list<"))


def _without_extension(array: pa.Array) -> pa.Array:
    """The nested lists behind a tensor column, or behind `Array2D` and its relatives in `datasets`."""
    import pyarrow as pa

    if not _is_tensor(array.type):
        return array.storage if _is_array_feature(array.type) else array
    # Arrow stores each tensor flat, in the order of its `shape`. A `permutation` gives the axes that are meant.
    shape, order, (_, lists) = array.type.shape, array.type.permutation, _unnest(array.storage)
    if order:
        places = np.arange(len(lists)).reshape(len(array), *shape).transpose(0, *(axis + 1 for axis in order))
        shape, lists = places.shape[1:], lists.take(places.ravel())
    for size in reversed(shape[1:]):
        lists = pa.FixedSizeListArray.from_arrays(lists, size)
    return pa.FixedSizeListArray.from_arrays(lists, shape[0], mask=array.is_null() if array.null_count else None)


def _unnest(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Where each list starts and the last one ends, from 0, and the items that the lists cover."""
    size = getattr(lists.type, "list_size", None)
    # `values` is the whole buffer, also where the array is a slice of a longer one.
    offsets = lists.offsets.to_numpy() if size is None else (lists.offset + np.arange(len(lists) + 1)) * size
    first, last = int(offsets[0]), int(offsets[-1])
    return offsets - first if first else offsets, lists.values.slice(first, last - first)


def _stacked(items: pa.Array) -> np.ndarray | None:
    """Numbers, or nested lists that all have one shape, as one array. None if shapes differ or anything is null."""
    if items.null_count or not len(items):
        return None
    if not _is_list(items.type):
        return items.to_numpy(zero_copy_only=False)
    offsets, inner = _unnest(items)
    stacked = _stacked(inner) if (np.diff(offsets) == offsets[1]).all() else None
    return None if stacked is None else stacked.reshape(len(items), -1, *stacked.shape[1:])
