"""A flat column: sequences of numbers that lie in other buffers, of which only the lengths are known so far."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, repeat
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

Buffer = bytes | memoryview
_Item = TypeVar("_Item")


class _Padding(dict[int, bytes]):
    """The bytes of runs of one number, by their length. Only short runs are remembered."""

    def __init__(self, one: bytes) -> None:
        self._one = one

    def __missing__(self, count: int) -> bytes:
        return self.setdefault(count, self._one * count) if count < 256 else self._one * count


@lru_cache(maxsize=16, typed=True)
def _padding(dtype: np.dtype, pad: float) -> _Padding | None:
    with np.errstate(all="ignore"):
        one = np.array(pad).astype(dtype)
    return _Padding(one.tobytes()) if one.item() == pad else None


def picked(items: Sequence[_Item], places: Sequence[int]) -> list[_Item]:
    if type(places) is range and places.step == 1 and type(items) is list:
        return items[places.start : places.stop]
    return list(map(items.__getitem__, places))


class Ragged(Sequence[np.ndarray]):
    """One-dimensional arrays of one dtype. Measuring takes `lengths` and fill takes `flat`, so none is ever built.

    Args:
        buffers: each array's bytes. It is iterated once, when the first value is needed.
        rows: instead of those, the arrays as the rows of one.
        spans: `[3, arrays]`, if the arrays lie within the `buffers`: the number of each one's, its start and its stop.
    """

    def __init__(
        self,
        buffers: Iterable[Buffer],
        lengths: list[int],
        dtype: np.dtype,
        rows: np.ndarray | None = None,
        spans: np.ndarray | None = None,
    ) -> None:
        self._source: Any = buffers
        self.lengths, self.dtype, self._rows, self._spans = lengths, dtype, rows, spans

    @classmethod
    def of_rows(cls, rows: np.ndarray) -> Ragged:
        return cls((), [rows.shape[1]] * len(rows), rows.dtype, rows)

    @property
    def _buffers(self) -> list[Buffer]:
        source = self._source
        if self._spans is not None:
            self._source = [source[number][start:stop] for number, start, stop in zip(*self._spans.tolist())]
            self._spans = None
        elif not isinstance(source, list):
            self._source = list(source if self._rows is None else (row.data for row in self._rows))
        return self._source

    @property
    def _items_in_a_number(self) -> int:
        """The buffers all hold bytes, or all hold numbers."""
        return self.dtype.itemsize // memoryview(self._buffers[0]).itemsize if self else 1

    @staticmethod
    def join(parts: Sequence[Ragged]) -> Ragged | None:
        """The arrays of all parts, in order. None if the parts differ in their dtype or their buffers' type."""
        if len({(part.dtype, part._items_in_a_number) for part in parts if part}) != 1:
            return None
        buffers = [buffer for part in parts for buffer in part._buffers]
        return Ragged(buffers, [length for part in parts for length in part.lengths], next(filter(None, parts)).dtype)

    def take(self, rows: Sequence[int], lengths: list[int]) -> Ragged:
        """These arrays, which have these lengths."""
        if self._spans is not None and type(rows) is range and rows.step == 1:
            return Ragged(self._source, lengths, self.dtype, None, self._spans[:, rows.start : rows.stop])
        return Ragged(picked(self._buffers, rows), lengths, self.dtype)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, at: Any) -> Any:
        return list(self)[at] if isinstance(at, slice) else np.frombuffer(self._buffers[at], self.dtype)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(np.frombuffer, self._buffers, repeat(self.dtype))

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)

    def flat(self) -> np.ndarray:
        """All the numbers, end to end."""
        return np.frombuffer(b"".join(self._buffers), self.dtype)

    def filling(self, shape: tuple[int, int]) -> np.ndarray:
        """All the numbers, in a grid that they fill."""
        return (self.flat() if self._rows is None else self._rows).reshape(shape)

    def padded(self, gaps: Iterable[int], left: bool, pad: float) -> np.ndarray | None:
        """All the numbers, with so many of `pad` before or behind each array. None if the dtype cannot hold it."""
        if (padding := _padding(self.dtype, pad)) is None:
            return None
        pieces: list[Buffer] = [b""] * (2 * len(self.lengths))
        pieces[left::2] = self._buffers
        pieces[not left :: 2] = map(padding.__getitem__, gaps)
        return np.frombuffer(b"".join(pieces), self.dtype)

    def has_at_an_end(self, first: int | None, last: int | None) -> bool:
        """Whether any array starts with the number `first` or ends with `last`. The dtype must hold them."""
        ends = (first, slice(self._items_in_a_number)), (last, slice(-self._items_in_a_number, None))
        return any(
            np.array(number, self.dtype).tobytes() in map(bytes, map(itemgetter(end), self._buffers))
            for number, end in ends
            if number is not None
        )

    def shifted(self, by: int) -> Ragged:
        """Each array without its last number, or `by` one, without its first."""
        if self._rows is not None:
            return Ragged.of_rows(self._rows[:, 1:] if by else self._rows[:, :-1])
        one = self._items_in_a_number
        buffers = map(itemgetter(slice(one, None) if by else slice(-one)), self._buffers)
        return Ragged(buffers, [length and length - 1 for length in self.lengths], self.dtype)

    def regrouped(self, bounds: Sequence[int], lengths: list[int]) -> Ragged:
        """The same numbers as other arrays, which have these `lengths` and lie between these `bounds` of `flat()`."""
        if lengths and lengths.count(lengths[0]) == len(lengths):
            return Ragged.of_rows(self.filling((len(lengths), lengths[0])))
        flat = self.flat().data
        return Ragged([flat[start:stop] for start, stop in pairwise(bounds)], lengths, self.dtype)

    def between(self, head: Sequence[int], tail: Sequence[int]) -> Ragged | None:
        """These arrays with ids before and behind each. None if the dtype cannot hold those."""
        if self.dtype.kind not in "iu" or max((*head, *tail)) > np.iinfo(self.dtype).max or min((*head, *tail)) < 0:
            return None
        before, behind = (repeat(np.array(ids, self.dtype).tobytes()) for ids in (head, tail))
        lengths = [length + len(head) + len(tail) for length in self.lengths]
        return Ragged(map(b"".join, zip(before, self._buffers, behind)), lengths, self.dtype)
