"""One text's ids and `TextMarks` as bytes, and the digest under which they are found.

A record is the ids, the bytes of the arrays among the marks, and a row of 64-bit integers. Its *layout* is JSON that
says which marks it has, each as `[name, type]` or `[name, dtype, *shape]`, so a new mark needs no change here. Marks
that are only numbers, as those of a plain text are, take no room: their layout is a mapping that holds the numbers.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import marshal
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np

from varlen.layout.marks import TextMarks

Record = bytes | memoryview
Decoder = Callable[[Sequence[Record]], Iterator[TextMarks]]
IDS = np.dtype("<i4")
_NUMBERS = "int", "bool"
_DEFAULTS = {mark.name: getattr(TextMarks(), mark.name) for mark in dataclasses.fields(TextMarks)}


def digest(value: object, salt: bytes) -> bytes | None:
    """20 bytes that change with a text. None for any other value."""
    if type(value) is str or (type(value) is tuple and set(map(type, value)) == {str}):
        data = marshal.dumps(value, 2)  # several times as fast as JSON; from version 3, equal values can differ
    elif not _has_text(value):
        return None
    else:
        try:
            data = json.dumps(value, default=_plain).encode()
        except (TypeError, ValueError, RecursionError):
            return None
    return hashlib.sha1(salt + data, usedforsecurity=False).digest()


def _has_text(value: object) -> bool:
    """Whether reading `value` takes a tokenizer: it is a text, words or messages, or a tuple of parts with one."""
    if isinstance(value, tuple):
        return any(map(_has_text, value))
    if isinstance(value, list | np.ndarray):
        return getattr(value, "ndim", 1) == 1 and len(value) > 0 and isinstance(value[0], str | Mapping)
    return isinstance(value, str | Mapping)


def _plain(value: object) -> object:
    if not isinstance(value, np.ndarray | np.generic | Mapping):
        raise TypeError(type(value))
    return dict(value) if isinstance(value, Mapping) else value.tolist()


def encode(ids: Any, marks: TextMarks) -> tuple[bytes, str] | None:
    """A text's record and its layout. None if it has something that a record cannot hold, such as a picture."""
    try:
        record = _aligned(struct.pack(f"<{len(ids)}i", *(ids.tolist() if isinstance(ids, np.ndarray) else ids)))
    except (struct.error, TypeError):
        return None
    given = [(name, value) for name, default in _DEFAULTS.items() if (value := getattr(marks, name)) is not default]
    if all(type(value) is int for _, value in given):
        return record, _as_json(dict, *given)
    layout: list[tuple[object, ...]] = []
    numbers = []
    for name, value in given:
        if isinstance(value, int | np.integer):
            layout.append((name, "int"))
            numbers.append(value)
        elif isinstance(value, range) and value.step == 1:
            layout.append((name, "range"))
            numbers += (value.start, value.stop)
        elif isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
            layout.append((name, value.dtype.str, *value.shape[1:]))
            numbers += (value.size, len(record))
            record += _aligned(value.tobytes())
        else:
            return None
    return record + struct.pack(f"<{len(numbers)}q", *numbers), _as_json(list, *layout)


@lru_cache(maxsize=1024)
def _as_json(container: type, *items: tuple[object, ...]) -> str:
    return json.dumps(container(items))


def _aligned(data: bytes) -> bytes:
    """So that every array starts at a multiple of 8 bytes."""
    return data + bytes(-len(data) % 8)


def decoder(layout: str) -> Decoder:
    """What gives the marks of records with this layout. Their arrays are read-only views of the records."""
    if isinstance(stored := json.loads(layout), dict):
        marks = TextMarks(**stored)
        return lambda records: repeat(marks)
    if unknown := {name for name, *_ in stored} - _DEFAULTS.keys():
        raise ValueError(f"it has the unknown marks {sorted(unknown)}")
    row = struct.Struct(f"<{sum(1 if kind in _NUMBERS else 2 for _, kind, *_ in stored)}q")

    def decode(records: Sequence[Record]) -> Iterator[TextMarks]:
        numbers = zip(*map(row.unpack_from, records, repeat(-row.size)))
        found = {name: _values(kind, shape, records, numbers) for name, kind, *shape in stored}
        return map(TextMarks, *[found.get(name) or repeat(default) for name, default in _DEFAULTS.items()])

    return decode


def _values(kind: str, shape: list[int], records: Sequence[Record], numbers: Iterator[Iterable[int]]) -> Iterable:
    if kind in _NUMBERS:
        return next(numbers)
    if kind == "range":
        return map(range, next(numbers), next(numbers))
    arrays = map(np.frombuffer, records, repeat(np.dtype(kind)), next(numbers), next(numbers))
    return (array.reshape(-1, *shape) for array in arrays) if shape else arrays
