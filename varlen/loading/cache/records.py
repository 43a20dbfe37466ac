"""One sample's ids and `Marks` as bytes, and the key under which they are found.

A record is a layout's number, a row of 64-bit integers and the bytes of its arrays. The layout says which attributes
of `Marks` the record has and of which types, so an attribute that is added to `Marks` needs no change here.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import marshal
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import repeat

import numpy as np

from varlen.layout.marks import Marks

Record = bytes | memoryview
_IDS = np.dtype("<i4")
_DEFAULTS = {attribute.name: getattr(Marks(), attribute.name) for attribute in dataclasses.fields(Marks)}


def has_text(value: object) -> bool:
    """Whether reading `value` takes a tokenizer: it is a text, words or messages, or a tuple of parts with one."""
    if isinstance(value, tuple):
        return any(map(has_text, value))
    if isinstance(value, list | np.ndarray):
        return getattr(value, "ndim", 1) == 1 and len(value) > 0 and isinstance(value[0], str | Mapping)
    return isinstance(value, str | Mapping)


def digest(value: object, salt: bytes, ids_over: int | None = None) -> bytes | None:
    """20 bytes that change with a text, or with a list of more than `ids_over` ids. None for any other value."""
    if type(value) is str or (type(value) is tuple and set(map(type, value)) == {str}):
        data = marshal.dumps(value, 2)  # several times as fast as JSON; from version 3, equal values can differ
    elif ids_over and type(value) is list and len(value) > ids_over and type(value[0]) is int:
        try:
            data = struct.pack(f"<{len(value)}i", *value)
        except struct.error:
            return None
    elif has_text(value):
        try:
            data = json.dumps(value, default=_plain).encode()
        except (TypeError, ValueError, RecursionError):
            return None
    else:
        return None
    return hashlib.sha1(salt + data, usedforsecurity=False).digest()


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(type(value))


class Layout:
    """The attributes of `Marks` that some records have: `[name, type]`, or for an array `[name, dtype, *shape]`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tag = struct.pack("<Q", zlib.crc32(text.encode()))
        self._attributes = [(name, kind, shape) for name, kind, *shape in json.loads(text)]
        if unknown := {name for name, _, _ in self._attributes} - _DEFAULTS.keys():
            raise ValueError(f"it has the unknown marks {sorted(unknown)}")
        numbers = 1 + sum(1 if kind in ("int", "bool") else 2 for _, kind, _ in self._attributes)
        self.header = struct.Struct(f"<8x{numbers}q")

    def decode(self, records: Sequence[Record]) -> tuple[list[np.ndarray], list[Marks]]:
        """Each record's ids and marks. Arrays are read-only views of it."""
        numbers = iter(zip(*map(self.header.unpack_from, records)))
        ids = list(map(np.frombuffer, records, repeat(_IDS), next(numbers), repeat(self.header.size)))
        found = {name: _values(kind, shape, records, numbers) for name, kind, shape in self._attributes}
        columns = [found.get(name) or repeat(default, len(records)) for name, default in _DEFAULTS.items()]
        return ids, list(map(Marks, *columns))


def _values(kind: str, shape: list[int], records: Sequence[Record], numbers: Iterator[Iterable[int]]) -> Iterable:
    if kind in ("int", "bool"):
        return next(numbers) if kind == "int" else map(bool, next(numbers))
    if kind == "range":
        return map(range, next(numbers), next(numbers))
    arrays = map(np.frombuffer, records, repeat(np.dtype(kind)), next(numbers), next(numbers))
    return (array.reshape(-1, *shape) for array in arrays) if shape else arrays


@cache
def _layout_of(attributes: tuple[tuple[object, ...], ...]) -> Layout:
    return Layout(json.dumps(attributes))


def encode(ids: object, marks: Marks) -> tuple[Layout, bytes] | None:
    """A sample's record and its layout. None if it has something that a record cannot hold, such as a picture."""
    try:
        items = ids.tolist() if isinstance(ids, np.ndarray) else ids
        arrays = [struct.pack(f"<{len(items)}i", *items)]  # type: ignore[arg-type, misc]
    except (struct.error, TypeError):
        return None
    attributes: list[tuple[object, ...]] = []
    numbers, offsets = [len(arrays[0]) // _IDS.itemsize], []
    for name, default in _DEFAULTS.items():
        value = getattr(marks, name)
        if value is default:
            continue
        if isinstance(value, int | np.integer | np.bool_):
            attributes.append((name, "bool" if isinstance(value, bool | np.bool_) else "int"))
            numbers.append(int(value))
        elif isinstance(value, range) and value.step == 1:
            attributes.append((name, "range"))
            numbers += (value.start, value.stop)
        elif isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
            attributes.append((name, value.dtype.str, *value.shape[1:]))
            arrays.append(bytes(-sum(map(len, arrays)) % 8))
            offsets.append(len(numbers) + 1)
            numbers += (value.size, sum(map(len, arrays)))
            arrays.append(value.tobytes())
        else:
            return None
    layout = _layout_of(tuple(attributes))
    for at in offsets:
        numbers[at] += layout.header.size
    padding = bytes(-sum(map(len, arrays)) % 8)
    return layout, b"".join([layout.tag, struct.pack(f"<{len(numbers)}q", *numbers), *arrays, padding])
